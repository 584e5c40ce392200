"""A config, made ready to be run without any provider."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tidemill.common.formatting import some_of
from tidemill.config.providers import estimate_offers
from tidemill.config.settings import Config, PoolConfig
from tidemill.core.queries import JobRequirements
from tidemill.model.errors import InputError
from tidemill.model.jobs import Submission
from tidemill.model.nodes import HostState, NodeState
from tidemill.model.offers import Offer
from tidemill.model.policy import Policy, PoolPolicy
from tidemill.model.resources import MILLI, Resources
from tidemill.planner import OfferIndex
from tidemill.providers.base import provider_type
from tidemill.schema.views import NodeView
from tidemill.sim import market_offers
from tidemill.sim.jobs import TraceJob
from tidemill.sim.spot_market import SpotMarket

_USER = "trace"
_IN_SERVICE = (HostState.CONNECTING, NodeState.PREPARING, NodeState.READY)


@dataclass(frozen=True)
class Scenario:
    label: str
    policy: Policy
    offers: dict[str, list[Offer]]  # by pool
    market: SpotMarket | None = None

    @classmethod
    def of(
        cls,
        config: Config,
        label: str = "",
        note: Callable[[str], None] = lambda _: None,
        market: SpotMarket | None = None,
    ) -> Scenario:
        """`note` hears of what is looked up or assumed."""
        pools = {name: pool for name, pool in config.pools.items() if not pool.registered}
        offers = {name: _offers(config, pool, note) for name, pool in pools.items()}
        if market:
            offers = {
                name: market_offers.in_zones(pool, offers[name], market) for name, pool in pools.items()
            }
            market_offers.check_use(label, [x for each in offers.values() for x in each], market, note)
        return cls(label, replace(config, pools=pools).policy(), offers, market)

    def with_idle_timeout(self, idle_timeout_s: float, label: str) -> Scenario:
        pools = {
            name: replace(pool, idle_timeout_s=idle_timeout_s) for name, pool in self.policy.pools.items()
        }
        return replace(self, label=label, policy=replace(self.policy, pools=pools))

    def with_host_like(self, host: str, label: str) -> Scenario:
        """With one more host, of the same size and in the same pool."""
        hosts = {offer.host: (pool, offer) for pool, offers in self.offers.items() for offer in offers}
        if not host or host not in hosts:
            known = some_of([name for name in hosts if name]) or "none; `tidemill init ssh HOST` adds one"
            raise InputError(f"{self.label} has no host {host!r:.200} to copy. It has: {known}.")
        pool, model = hosts[host]
        name = next(name for number in itertools.count(2) if (name := f"{host} #{number}") not in hosts)
        offers = [*self.offers[pool], replace(model, host=name, instance_type=name)]
        pools = {**self.policy.pools, pool: replace(self.policy.pools[pool], max_nodes=len(offers))}
        return Scenario(label, replace(self.policy, pools=pools), {**self.offers, pool: offers}, self.market)

    def after_overflow(self) -> Scenario:
        """As if every job had waited its time."""
        pools = {name: replace(pool, overflow_after_s=0.0) for name, pool in self.policy.pools.items()}
        return replace(self, policy=replace(self.policy, pools=pools))

    def with_room_left(self, nodes: Iterable[NodeView]) -> Scenario:
        """Each host is cut down to what a new job could have of it, by a controller's list."""
        listed = {(node.pool, node.host): node for node in nodes if node.host}
        offers = {
            pool: [_room_left(x, node) if (node := listed.get((pool, x.host))) else x for x in offers]
            for pool, offers in self.offers.items()
        }
        return replace(self, offers=offers)

    def bare_offers(self, pool: str) -> list[Offer]:
        """At the machines' own prices, so that a plan can be checked against a price list."""
        return [replace(offer, disk_hourly_usd=0.0, address_hourly_usd=0.0) for offer in self.offers[pool]]

    def quoted_offers(self, pool: str, now: float) -> list[Offer]:
        offers, max_price = self.bare_offers(pool), self.policy.pools[pool].max_price
        return list(market_offers.quoted(offers, self.market, now, max_price)) if self.market else offers

    def full_offers(self) -> dict[tuple[str, str], Offer]:
        """By pool and type, for what its disk and address cost."""
        return {
            (pool, offer.instance_type): offer for pool, offers in self.offers.items() for offer in offers
        }

    def submissions(self, jobs: Iterable[TraceJob]) -> tuple[list[tuple[TraceJob, Submission]], list[int]]:
        """The jobs in their order, and apart the rows that a submit would refuse: no pool could hold them."""
        offer_indexes = {
            (pool, market): OfferIndex([offer for offer in offers if offer.market == market])
            for pool, offers in self.offers.items()
            if not self.policy.pools[pool].capabilities.has_hosts
            for market in {offer.market for offer in offers}
        }

        def could_hold(pool: PoolPolicy, requirements: JobRequirements) -> bool:
            if pool.capabilities.has_hosts:
                hosts = sum(offer.capacity.holds(requirements.need) for offer in self.offers[pool.name])
                return hosts >= requirements.nodes and not requirements.relaxed_for(self.policy).mismatch(
                    pool
                )
            indexes = (offer_indexes.get((pool.name, market)) for market in requirements.markets(pool))
            has_enough = pool.capabilities.ranks_share_nodes or requirements.nodes <= pool.max_nodes
            return has_enough and any(index and index.cheapest(requirements.need) for index in indexes)

        @functools.cache
        def could_run(requirements: JobRequirements) -> bool:
            return any(could_hold(pool, requirements) for pool in requirements.named_pools(self.policy))

        accepted: list[tuple[TraceJob, Submission]] = []
        refused = []
        for job in jobs:
            if could_run(JobRequirements.of(job.spec, _USER, False)):
                accepted.append((job, Submission(len(accepted) + 1, job.spec, _USER, False, job.submit_s)))
            else:
                refused.append(job.row)
        return accepted, sorted(refused)


def _offers(config: Config, pool: PoolConfig, note: Callable[[str], None]) -> list[Offer]:
    if pool.capabilities.has_hosts:
        return provider_type(pool.provider).planned_hosts(pool, note)
    return estimate_offers(config, pool)


def _room_left(offer: Offer, node: NodeView) -> Offer:
    if node.state not in _IN_SERVICE or node.drained_by:
        return replace(offer, capacity=Resources(0, 0))
    whole = offer.capacity
    room = whole._replace(
        millicpus=max(0, whole.millicpus - round(node.cpus_used * MILLI)),
        memory_bytes=max(0, whole.memory_bytes - node.memory_bytes_used),
        milligpus=max(0, whole.milligpus - MILLI * (math.ceil(node.gpus_used) + node.gpus_busy)),
    )
    return replace(offer, capacity=room)
