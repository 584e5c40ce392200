"""Performs the effects that call a provider, and posts each answer as an event."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tidemill.config.providers import pool_as_launched
from tidemill.config.settings import Config, PoolConfig, SiteConfig
from tidemill.controller.context import Context
from tidemill.controller.home import sites
from tidemill.controller.region_offers import RegionOffers
from tidemill.controller.threads import in_thread
from tidemill.core import effects, events
from tidemill.core.effects import START, STOP, TERMINATE
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.machines import Failure, Fault
from tidemill.model.offers import Offer
from tidemill.providers.base import ConsoleOutput, Owner, Provider, ProviderError, open_provider

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_CONSOLE_READS_AT_ONCE = 4
_MAX_OFFER_FETCHES = 5  # in a row, while the config keeps changing under them


def as_failure(error: Exception) -> Failure:
    if isinstance(error, ProviderError):
        return error.failure
    if not isinstance(error, TidemillError):
        log.error("A provider failed in a way that it should not.", exc_info=error)
    return Failure(
        Fault.INVALID if isinstance(error, InputError) else Fault.UNKNOWN, str(error) or repr(error)
    )


class ProviderCalls:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._owner = Owner(context.identity.home_id, context.home.path)
        self.used_sites = sites.used_sites(context.home)
        self._providers: dict[str, tuple[SiteConfig, Provider]] = {}
        self._opening = threading.Lock()
        self._fetches: dict[str, asyncio.Task[events.OffersFetched]] = {}
        self._region_offers = RegionOffers(lambda *both: context.spawn(self._offers_in_region(*both)))
        self._consoles = asyncio.Semaphore(MAX_CONSOLE_READS_AT_ONCE)
        self._renaming = asyncio.Lock()  # one at a time, as it must crowd out no other call
        self.launches: set[asyncio.Task[None]] = set()  # under way

    async def call(self, site_key: str, action: Callable[[Provider], T]) -> T:
        site = self._site(site_key)
        return await in_thread(lambda: action(self._provider(site)))

    def fetch_offers(self, pool: str) -> asyncio.Task[events.OffersFetched]:
        if pool not in self._fetches or self._fetches[pool].done():
            self._fetches[pool] = self._context.spawn(self._fetch_offers(pool))
        return self._fetches[pool]

    def launch(self, effect: effects.Launch) -> None:
        task = self._context.spawn(self._launch(effect))
        self.launches.add(task)
        task.add_done_callback(self.launches.discard)

    async def list_machines(self, effect: effects.ListMachines) -> None:
        try:
            machines = await self.call(effect.site, lambda provider: provider.machines(effect.expected_ids))
            self._context.post(events.Listed(effect.site, effect.asked_at, machines))
        except Exception as error:
            self._context.post(events.Listed(effect.site, effect.asked_at, failure=as_failure(error)))

    async def power(self, effect: effects.Power) -> None:
        def act(provider: Provider) -> None:
            calls = {STOP: provider.stop, START: provider.start, TERMINATE: provider.terminate}
            calls[effect.action](effect.instance_ids)

        failure = None
        try:
            await self.call(effect.site, act)
        except Exception as error:
            failure = as_failure(error)
        self._context.post(events.PowerAnswered(effect.site, effect.action, effect.instance_ids, failure))

    async def set_name(self, site_key: str, instance_id: str, name: str) -> None:
        try:
            async with self._renaming:
                await self.call(site_key, lambda provider: provider.set_name(instance_id, name))
        except Exception as error:
            log.info("Cannot name %s: %s", instance_id, as_failure(error).message)

    def mark_outdated(self, site_key: str, instance_id: str) -> None:
        """At once, so that the next launch finds it done."""
        self._provider(self._site(site_key)).mark_outdated(instance_id)

    async def console(self, site_key: str, instance_id: str) -> ConsoleOutput:
        """Empty if it cannot be read."""
        async with self._consoles:
            gap_s = self._context.queries.capabilities_of(site_key).pacing.console_read_gap_s
            pause = asyncio.ensure_future(asyncio.sleep(gap_s))
            try:
                return await self.call(site_key, lambda provider: provider.console(instance_id))
            except Exception as error:
                log.info("Cannot read the console of %s: %s", instance_id, as_failure(error).message)
                return ConsoleOutput()
            finally:
                await pause

    async def read_console(self, effect: effects.ReadConsole) -> None:
        console = await self.console(effect.site, effect.instance_id)
        self._context.post(events.ConsoleRead(effect.node_id, console.text))

    async def refresh_access(self, effect: effects.RefreshAccess) -> None:
        try:
            pools = self._pools_to_reach(effect.site)
            await self.call(effect.site, lambda provider: provider.refresh_access(pools))
            self._context.problems.pop(effect.site, None)
        except Exception as error:
            problem = f"Cannot renew this machine's access to {effect.site}: {as_failure(error).message}"
            self._context.problems[effect.site] = problem

    def _pools_to_reach(self, site_key: str) -> list[PoolConfig]:
        """A pool that has left the config is still among them while it has machines."""
        context = self._context
        parts = (pool.at_site(site_key) for pool in context.config.pools.values())
        pools = {part.name: part for part in parts if part}
        for node in context.queries.nodes.values():
            if node.site == site_key and node.instance_id and not {node.pool, node.cap_pool} & pools.keys():
                stored = context.store.node_settings(node.launch_id)
                pools[node.cap_pool] = pool_as_launched(node.cap_pool, stored)
        return list(pools.values())

    def _site(self, key: str) -> SiteConfig:
        """The config's, since keys that were given with a pool may have been renewed."""
        configured = (site for pool in self._context.config.pools.values() for site in pool.sites)
        site = next((site for site in configured if site.key == key), None) or self.used_sites.get(key)
        if site is None:
            raise ProviderError(Fault.SITE_REMOVED, f"{key} is no longer in the config.")
        return site

    def _provider(self, site: SiteConfig) -> Provider:
        """In a thread, as the first one imports its library."""
        with self._opening:
            if site.key not in self._providers or self._providers[site.key][0] != site:
                self._providers[site.key] = (site, open_provider(site, self._owner))
            return self._providers[site.key][1]

    async def _fetch_offers(self, name: str) -> events.OffersFetched:
        event = events.OffersFetched(name, failure=Failure(Fault.UNKNOWN, "the config keeps changing"))
        for _ in range(_MAX_OFFER_FETCHES):
            config = self._context.config
            if name not in config.pools:
                break
            fetched = await self._offers(config, config.pools[name])
            if config is self._context.config:
                event = fetched
                break
        self._context.post(event)
        return event

    async def _offers(self, config: Config, pool: PoolConfig) -> events.OffersFetched:
        status = self._context.queries.pool_status(pool.name)
        return await self._region_offers.fetch(config, pool, (status and status.offers) or ())

    async def _offers_in_region(self, config: Config, part: PoolConfig) -> list[Offer] | Failure:
        try:
            return await self.call(part.site.key, lambda provider: provider.offers(config, part))
        except Exception as error:
            return as_failure(error)

    async def _launch(self, effect: effects.Launch) -> None:
        launch_id, parameters = effect.order.launch_id, None
        try:
            parameters = self._context.store.launch_parameters(launch_id) or await self._prepare(effect)
            machines = await self.call(effect.site, lambda provider: provider.launch(parameters))
            self._context.post(events.Launched(launch_id, machines))
        except Exception as error:
            failure = as_failure(error)
            if parameters is None and failure.fault is Fault.UNKNOWN:
                # Nothing was sent, so the core may still call the launch off.
                failure = Failure(Fault.THROTTLED, failure.message)
            self._context.post(events.Launched(launch_id, failure=failure))

    async def _prepare(self, effect: effects.Launch) -> dict[str, Any]:
        """Writes down where and what, before anything is made or rented."""
        context, order = self._context, effect.order
        whole = context.config.pools.get(order.pool)
        pool = whole.at_site(effect.site) if whole else None
        if pool is None:
            raise ProviderError(
                Fault.CALLED_OFF, f"the pool {order.pool} changed before its launch was sent."
            )
        if self.used_sites.get(effect.site) != pool.site:
            sites.save_sites(context.home, {**self.used_sites, effect.site: pool.site})
            self.used_sites[effect.site] = pool.site
        parameters = await self.call(effect.site, lambda provider: provider.prepare(pool, order))
        is_wanted = not context.queries.is_going_down
        if not (is_wanted and context.store.fix_launch(order.launch_id, parameters, pool.stored_settings())):
            raise ProviderError(Fault.CALLED_OFF, "the launch was called off before it was sent.")
        return parameters
