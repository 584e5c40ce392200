"""Adds to a start the login that its image needs."""

from __future__ import annotations

from dataclasses import replace

from tidemill.controller.provider_calls import ProviderCalls, as_failure
from tidemill.protocol.messages import Start


async def with_registry_login(calls: ProviderCalls, site: str, start: Start) -> Start:
    """A failure is only passed on, since the node may have the image, or a login of its own."""
    try:
        login = await calls.call(site, lambda provider: provider.registry_login(start.image))
        return replace(start, registry_login=login)
    except Exception as error:
        return replace(start, registry_problem=as_failure(error).message)
