"""A config, made ready to be run without any provider."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tidemill.config.providers import estimate_offers
from tidemill.config.settings import Config
from tidemill.core.queries import JobRequirements
from tidemill.core.step import Core
from tidemill.core.timings import Timings
from tidemill.model.changes import DAY_S
from tidemill.model.jobs import Submission
from tidemill.model.offers import Offer
from tidemill.model.policy import Policy
from tidemill.model.spec import JobSpec
from tidemill.planner import OfferIndex
from tidemill.sim.jobs import TraceJob

_USER = "trace"
_NEVER_S = 1e12
# Decisions are made as they are live. Only the chores that guard against faults are left out.
TIMINGS = Timings(
    sweep_s=_NEVER_S,
    empty_sweep_s=_NEVER_S,
    offers_fresh_s=_NEVER_S,
    ledger_s=DAY_S,
    heartbeat_share=_NEVER_S,
)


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

    def new_core(self, now: float, timings: Timings = TIMINGS) -> Core:
        return Core(self.policy, now, seed=0, timings=timings)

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
        specs: dict[tuple[object, ...], JobSpec | None] = {}
        accepted: list[tuple[TraceJob, Submission]] = []
        refused = []
        for job in jobs:
            kind = (job.need, job.nodes, job.queue, job.priority, job.pool, job.market, job.instance_type)
            if kind not in specs:
                wanted = JobSpec(
                    ("true",),
                    need=job.need,
                    nodes=job.nodes,
                    queue=job.queue,
                    priority=job.priority,
                    pool=job.pool,
                    market=job.market,
                    instance_type=job.instance_type,
                )
                specs[kind] = (
                    wanted
                    if self._could_run(JobRequirements.of(wanted, _USER, False), offer_indexes)
                    else None
                )
            if spec := specs[kind]:
                accepted.append((job, Submission(len(accepted) + 1, spec, _USER, False, job.submit_s)))
            else:
                refused.append(job.row)
        return accepted, refused

    def _could_run(
        self, requirements: JobRequirements, offer_indexes: dict[tuple[str, str], OfferIndex]
    ) -> bool:
        return any(
            (offer_index := offer_indexes.get((pool.name, market)))
            and offer_index.cheapest(requirements.need)
            and (pool.capabilities.ranks_share_nodes or requirements.nodes <= pool.max_nodes)
            for pool in requirements.named_pools(self.policy)
            for market in requirements.markets(pool)
        )
