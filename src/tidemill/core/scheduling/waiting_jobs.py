"""Waiting work, in classes of jobs that are alike, so that a step costs by the shape and not by the job."""

from __future__ import annotations

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from sortedcontainers import SortedList

from tidemill.core.jobs.kinds import kind_of
from tidemill.model.jobs import JobRecord
from tidemill.model.offers import ON_DEMAND, SPOT, SPOT_FIRST, Offer
from tidemill.model.policy import Policy, PoolPolicy
from tidemill.model.reasons import Reason, Why
from tidemill.model.resources import Resources
from tidemill.model.spec import JobSpec

WHOLE_JOB = -1


class QueueEntry(NamedTuple):
    """A place in line. Entries sort by who goes first, and never tie."""

    negated_priority: int
    number: int
    member: int
    rank: int  # WHOLE_JOB, or one rank to add to a running job
    job: JobRecord

    @classmethod
    def of(cls, job: JobRecord, rank: int = WHOLE_JOB) -> QueueEntry:
        return cls(-job.spec.priority, job.submission.number, job.index, rank, job)

    @property
    def ranks(self) -> range:
        return range(self.job.spec.nodes) if self.rank == WHOLE_JOB else range(self.rank, self.rank + 1)


class TypeFilter(NamedTuple):
    """The instance types that a job may rent."""

    pattern: str = ""
    archs: tuple[str, ...] = ()

    def admits(self, offer: Offer) -> bool:
        return (not self.pattern or fnmatchcase(offer.instance_type, self.pattern)) and (
            not self.archs or offer.arch in self.archs
        )


class JobRequirements(NamedTuple):
    """All that decides where and how soon a job may run."""

    need: Resources
    nodes: int
    priority: int
    queue: str
    pool: str
    market: str
    instance_type: str
    exclusive: bool
    hold: str  # the name under which machines may be waiting for it
    in_place: bool
    user: str
    remote: bool
    archs: tuple[str, ...]
    is_batched: bool
    needs_its_type: bool

    @classmethod
    def of(cls, spec: JobSpec, user: str, remote: bool) -> JobRequirements:
        kind = kind_of(spec)
        return cls(
            spec.need,
            spec.nodes,
            spec.priority,
            spec.queue,
            spec.pool,
            spec.market,
            spec.instance_type,
            spec.exclusive or kind.keeps_machines,
            spec.hold,
            spec.in_place,
            user,
            remote,
            spec.archs,
            kind.is_batched,
            kind.needs_its_type,
        )

    @property
    def types(self) -> TypeFilter:
        return TypeFilter(self.instance_type, self.archs)

    @property
    def is_plain(self) -> bool:
        """The planner packs these; the rest get whole sets of nodes."""
        return self.nodes == 1 and not self.exclusive

    def markets(self, pool: PoolPolicy) -> tuple[str, ...]:
        """Those that both it and the pool allow, in order of preference."""
        allowed = (SPOT, ON_DEMAND) if pool.market == SPOT_FIRST else (pool.market,)
        return allowed if self.market in ("", SPOT_FIRST) else tuple(m for m in allowed if m == self.market)

    def accepts(self, offer: Offer, pool: PoolPolicy) -> bool:
        if pool.capabilities.has_fixed_size:
            return True
        return offer.market in self.markets(pool) and self.types.admits(offer)

    def objection(self, pool: PoolPolicy) -> Reason | None:
        """Why this pool is out of the question, whatever its machines."""
        if self.in_place and not (pool.capabilities.is_controller_host or pool.shares_files):
            return Why.NO_SHARED_FILES()
        if pool.capabilities.is_controller_host and self.remote and not pool.allow_remote:
            return Why.REMOTE_NOT_ALLOWED()
        if pool.capabilities.has_fixed_size and self.instance_type:
            return Why.LOCAL_LACKS_TYPE(instance_type=self.instance_type)
        if pool.capabilities.has_fixed_size and self.market == SPOT:
            return Why.LOCAL_LACKS_SPOT()
        if not pool.capabilities.has_fixed_size and not self.markets(pool):
            return Why.OTHER_MARKET(market=pool.market, wanted=self.market)
        return None

    def named_pools(self, policy: Policy) -> list[PoolPolicy]:
        names = (self.pool,) if self.pool else policy.queues.get(self.queue, ())
        return [policy.pools[name] for name in names if name in policy.pools]

    def fitted_to(self, policy: Policy) -> JobRequirements:
        if self.needs_its_type or not all(x.capabilities.has_fixed_size for x in self.named_pools(policy)):
            return self
        return self._replace(instance_type="", market="")

    def pools(self, policy: Policy) -> tuple[str, ...]:
        requirements = self.fitted_to(policy)
        return tuple(
            pool.name for pool in requirements.named_pools(policy) if not requirements.objection(pool)
        )


@dataclass(slots=True, eq=False)
class JobClass:
    requirements: JobRequirements
    pools: tuple[str, ...]
    entries: SortedList[QueueEntry] = field(default_factory=SortedList)
    stuck: bool = False  # no pool could serve it in the last pass
    # By pool: the last round in which it fitted no node. One round on, only freed nodes need a look.
    packed_in_round: dict[str, int] = field(default_factory=dict)
    # By (pool, market): the state of supply in which nothing could be bought for it.
    refused_at_supply: dict[tuple[str, str], int] = field(default_factory=dict)

    @property
    def head(self) -> QueueEntry:
        return self.entries[0]
