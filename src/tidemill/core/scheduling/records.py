"""The queue. Jobs that are alike wait in one class, so that a step costs by the shape and not by the job."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedList

from tidemill.core.scheduling.requirements import JobRequirements, TypeFilter
from tidemill.model.jobs import JobRecord
from tidemill.model.offers import Offer
from tidemill.model.policy import Policy
from tidemill.model.resources import Resources
from tidemill.planner import History

WHOLE_JOB = -1


class QueueEntry(NamedTuple):
    """Entries sort by who goes first, and never tie."""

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

    def goes_before(self, job: JobRecord) -> bool:
        return self[:3] < (-job.spec.priority, job.submission.number, job.index)


class OverflowWait(NamedTuple):
    """What keeps a class from the rest of its pools."""

    wait_s: float  # from when a job was queued
    awaited_pools: list[str]
    closed_pools: tuple[str, ...]


class Terms(NamedTuple):
    """Where a class with a deadline or a checkpoint rents, in one pool."""

    regions: dict[str, str]  # by market, in the order in which to try them
    places: Collection[tuple[str, str]] | None  # the markets and regions whose nodes it uses; None for all
    waits_until: float | None = None  # until then, it would rather wait than go on demand

    def allows(self, offer: Offer) -> bool:
        return self.places is None or (offer.market, offer.region) in self.places


@dataclass(slots=True, eq=False)
class JobClass:
    requirements: JobRequirements
    pools: tuple[str, ...]
    entries: SortedList[QueueEntry] = field(default_factory=SortedList)
    is_blocked: bool = False  # no pool could serve it in the last pass
    # By pool: the last round in which it fitted no node. One round on, only freed nodes need a look.
    packed_in_round: dict[str, int] = field(default_factory=dict)
    # By (pool, market): the state of supply in which nothing could be bought for it.
    refused_at_supply: dict[tuple[str, str], int] = field(default_factory=dict)
    overflow_wait: OverflowWait | None = None  # as of the last pass
    # By pool: the state of supply in which it was last asked whether the pool could ever hold it.
    could_hold: dict[str, tuple[int, bool]] = field(default_factory=dict)
    by_age: SortedList[tuple[float, QueueEntry]] | None = None  # made when it is first needed
    terms: dict[str, Terms] = field(default_factory=dict)  # by pool, as of the last pass

    @property
    def need(self) -> Resources:
        return self.requirements.need

    @property
    def head(self) -> QueueEntry:
        return self.entries[0]

    @property
    def oldest(self) -> QueueEntry:
        if self.by_age is None:
            self.by_age = SortedList((entry.job.queued_at, entry) for entry in self.entries)
        return self.by_age[0][1]

    def types_in(self, pool: str, market: str) -> TypeFilter:
        types, terms = self.requirements.types, self.terms.get(pool)
        return types._replace(region=terms.regions.get(market, "")) if terms else types

    def waits_for_spot(self, pool: str) -> bool:
        """By choice, since nothing that is on sale is worth its price."""
        terms = self.terms.get(pool)
        return terms is not None and terms.waits_until is not None and not terms.regions

    def may_try(self, pool: str) -> bool:
        return pool in self.pools and not (self.overflow_wait and pool in self.overflow_wait.closed_pools)


@dataclass(slots=True, eq=False)
class JobQueue:
    classes: dict[JobRequirements, JobClass] = field(default_factory=dict)  # none is empty
    startable: dict[str, JobRecord] = field(default_factory=dict)  # to look at before the step ends
    deferred: dict[str, JobRecord] = field(default_factory=dict)  # on nodes that serve, but may not start yet
    waited_s: dict[str, float] = field(default_factory=dict)  # of their classes, by job, where it is not 0
    last_arrival_at: float = -math.inf
    previous_arrival_at: float = -math.inf
    last_drain_at: float = -math.inf
    last_preemption_at: float = -math.inf  # when victims were last looked for
    plans_asked: int = 0

    def add(self, requirements: JobRequirements, entry: QueueEntry, policy: Policy, now: float) -> None:
        if (job_class := self.classes.get(requirements)) is None:
            job_class = self.classes[requirements] = JobClass(requirements, requirements.pools(policy))
        job_class.entries.add(entry)
        if job_class.by_age is not None:
            job_class.by_age.add((entry.job.queued_at, entry))
        if requirements.waited_s:
            self.waited_s[entry.job.id] = requirements.waited_s
        if self.last_arrival_at != now:
            self.previous_arrival_at, self.last_arrival_at = self.last_arrival_at, now

    def pop(self, job_class: JobClass, index: int = 0) -> QueueEntry:
        if len(job_class.entries) == 1:
            del self.classes[job_class.requirements]
        entry = job_class.entries.pop(index)
        if job_class.by_age is not None:
            job_class.by_age.remove((entry.job.queued_at, entry))
        if job_class.requirements.waited_s:
            del self.waited_s[entry.job.id]
        return entry


class PendingPlan(NamedTuple):
    """Purchases that are being planned in a thread."""

    request_id: int
    market: str
    job_classes: list[JobClass]
    supply: int


class Drain(NamedTuple):
    """Nodes that are given up, so that the limits let a blocked job rent what it needs."""

    job_class: JobClass
    entry: QueueEntry
    node_ids: frozenset[str]  # these take no later job
    pools: frozenset[str]  # where later jobs may not buy

    @property
    def is_needed(self) -> bool:
        return self.entry in self.job_class.entries


@dataclass(slots=True, eq=False)
class PoolSchedule:
    """What the scheduler remembers of one pool."""

    round: int = 0
    batch_opened_at: float | None = None
    last_ending_at: float = -math.inf
    upsize_checked_at: float = -math.inf
    repack_gap_s: float = 0.0  # from the next look for underused nodes to the one after
    plan: PendingPlan | None = None
    drain: Drain | None = None
    history: History = field(default_factory=History)
