"""A config, made ready to be run without any provider."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from tidemill.config.providers import estimate_offers
from tidemill.config.settings import Config
from tidemill.core.queries import JobRequirements
from tidemill.model.jobs import Submission
from tidemill.model.offers import Offer
from tidemill.model.policy import Policy
from tidemill.planner import OfferIndex
from tidemill.sim.jobs import TraceJob

_USER = "trace"


@dataclass(frozen=True)
class Scenario:
    label: str
    policy: Policy
    offers: dict[str, list[Offer]]  # by pool

    @classmethod
    def of(cls, config: Config, label: str = "") -> Scenario:
        pools = {name: pool for name, pool in config.pools.items() if not pool.registered}
        offers = {name: estimate_offers(config, pool) for name, pool in pools.items()}
        return cls(label, replace(config, pools=pools).policy(), offers)

    def with_idle_timeout(self, idle_timeout_s: float, label: str) -> Scenario:
        pools = {
            name: replace(pool, idle_timeout_s=idle_timeout_s) for name, pool in self.policy.pools.items()
        }
        return Scenario(label, replace(self.policy, pools=pools), self.offers)

    def bare_offers(self, pool: str) -> list[Offer]:
        """At the machines' own prices, so that a plan can be checked against a price list."""
        return [replace(offer, disk_hourly_usd=0.0, address_hourly_usd=0.0) for offer in self.offers[pool]]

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
            for market in {offer.market for offer in offers}
        }

        @functools.cache
        def could_run(requirements: JobRequirements) -> bool:
            return any(
                (offer_index := offer_indexes.get((pool.name, market)))
                and offer_index.cheapest(requirements.need)
                and (pool.capabilities.ranks_share_nodes or requirements.nodes <= pool.max_nodes)
                for pool in requirements.named_pools(self.policy)
                for market in requirements.markets(pool)
            )

        accepted: list[tuple[TraceJob, Submission]] = []
        refused = []
        for job in jobs:
            if could_run(JobRequirements.of(job.spec, _USER, False)):
                accepted.append((job, Submission(len(accepted) + 1, job.spec, _USER, False, job.submit_s)))
            else:
                refused.append(job.row)
        return accepted, sorted(refused)
