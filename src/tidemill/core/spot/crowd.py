"""Jobs that all waited until their last moment could not all have a machine then."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cached_property

from tidemill.core.cloud import limits
from tidemill.core.scheduling.records import JobClass
from tidemill.core.spot import history
from tidemill.core.state import Pool, State
from tidemill.model.offers import Offer
from tidemill.model.resources import MILLI

_MAX_JOBS_CHECKED = 100  # of a class, for others that come after them


class Crowd:
    """The classes that wait for one pool, at one moment."""

    def __init__(self, state: State, pool: Pool, job_classes: Sequence[JobClass]) -> None:
        self._state, self._pool, self._job_classes = state, pool, job_classes

    def delay_s(self, job_class: JobClass, on_demand: Sequence[Offer]) -> float:
        """How much earlier the class must stop waiting, for the sake of itself and of the jobs behind it.

        `on_demand` has its offer in each region, the best first.
        """
        state, job = self._state, job_class.head.job
        for entry in itertools.islice(job_class.entries, _MAX_JOBS_CHECKED if state.jobs.dependents else 0):
            if entry.job.id in state.jobs.dependents or entry.job.submission.id in state.jobs.dependents:
                return math.inf
        start_s = history.longest_boot_s(state, self._pool, on_demand[0])
        later_turns = math.ceil(
            len(state.jobs.submission_of(job).backlog or ()) / (job.spec.max_parallel or math.inf)
        )
        return later_turns * ((job.spec.duration_s or 0.0) + start_s) + self._queueing_s(
            job_class, on_demand, start_s
        )

    def _queueing_s(self, job_class: JobClass, on_demand: Sequence[Offer], start_s: float) -> float:
        """Graham's bound, as if each rank took a node: all the work, over the nodes that are certain."""
        left = limits.headroom(self._state, self._pool, job_class.requirements.user)
        timed_ranks, other_ranks, waiting_s = self._waiting
        within_quotas = sum(self._within_quota(offer, job_class.requirements.nodes) for offer in on_demand)
        allowed = min(left.hourly_usd / on_demand[0].total_hourly_usd, within_quotas)
        free = min(left.nodes, allowed) - other_ranks
        if timed_ranks <= free:
            return 0.0
        busy, running_s = self._running
        # Nodes are replaced one for one only where max_nodes is the limit. Other limits may allow fewer.
        is_cap_alone = allowed >= left.nodes + busy
        sets = math.floor(free + busy * is_cap_alone) // job_class.requirements.nodes
        if sets < 1:
            return math.inf
        return (waiting_s + running_s + timed_ranks * start_s) / (sets * job_class.requirements.nodes)

    def _within_quota(self, offer: Offer, gang_size: int) -> float:
        """How many more machines its region's quota allows, in whole gangs."""
        if offer.quota_vcpus is None:
            return math.inf
        used = self._state.site_of(self._pool, offer).used_millicpus[offer.quota_key]
        return max(0, offer.quota_vcpus * MILLI - used) // (gang_size * offer.capacity.millicpus) * gang_size

    @cached_property
    def _waiting(self) -> tuple[int, int, float]:
        """The ranks with a deadline, those without, and the seconds of work of the former."""
        timed_ranks, other_ranks, work_s = 0, 0, 0.0
        for each in self._job_classes:
            ranks, work = len(each.entries) * each.requirements.nodes, each.requirements.work
            if work and work.deadline_at < math.inf:
                timed_ranks, work_s = timed_ranks + ranks, work_s + ranks * work.left_s
            else:
                other_ranks += ranks
        return timed_ranks, other_ranks, work_s

    @cached_property
    def _running(self) -> tuple[int, float]:
        """The nodes that are sure to come free, and the most seconds that this takes them together."""
        nodes, work_s = 0, 0.0
        for node in self._pool.nodes.values():
            durations = [each.job.spec.duration_s or math.inf for each in node.slots.values()]
            if not node.held_by and (longest_s := max(durations, default=0.0)) < math.inf:
                nodes, work_s = nodes + 1, work_s + longest_s
        return nodes, work_s
