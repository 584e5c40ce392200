"""Adds to a start the login that its image needs."""

from __future__ import annotations

from dataclasses import replace

from tidemill.controller.provider_calls import ProviderCalls, as_failure
from tidemill.protocol.messages import Start
from tidemill.providers.base import Provider, RegistryProvider


async def with_registry_login(calls: ProviderCalls, site: str, start: Start) -> Start:
    """A failure is only passed on, since the node may have the image, or a login of its own."""

    def fetch(provider: Provider) -> str:
        return provider.registry_login(start.image) if isinstance(provider, RegistryProvider) else ""

    try:
        return replace(start, registry_login=await calls.call(site, fetch))
    except Exception as error:
        return replace(start, registry_problem=as_failure(error).message)
