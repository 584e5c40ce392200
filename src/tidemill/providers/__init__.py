"""Places that have machines. Each kind is imported only when it is opened."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tidemill.config.settings import Site
    from tidemill.providers.base import Owner, Provider


def open_provider(site: Site, owner: Owner) -> Provider:
    """Makes no remote call, and needs no credentials yet."""
    from tidemill.config.settings import LOCAL

    if site.provider == LOCAL:
        from tidemill.providers.local.provider import LocalProvider

        return LocalProvider(owner)

    from tidemill.providers.ec2.provider import Ec2Provider

    return Ec2Provider(site, owner)
