"""Stops preemptible jobs for one of higher priority that no pool can serve, and only if it then fits.

Nothing is promised to that job here. `backfill` keeps the room for it, as for any job that only later ones
are in the way of.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from tidemill.core.cloud import limits
from tidemill.core.moves import moves
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling import backfill, cached_inputs
from tidemill.core.scheduling.records import WHOLE_JOB, JobClass
from tidemill.core.scheduling.requirements import JobRequirements
from tidemill.core.state import Pool, State
from tidemill.model.jobs import JobRecord, Slot
from tidemill.model.reasons import Why
from tidemill.planner.fitting import copies_in, take_many

MAX_JOBS_SERVED = 256  # of one class at a time; the rest get their turn as these start
# It looks at every running job, which in a large fleet is too much for each step.
_GAP_PER_JOB_S, _LEAST_GAP_S = 1e-4, 0.01

Victims = list[JobRecord]


def make_way(state: State, blocked: Sequence[JobClass]) -> None:
    if (lowest := min(state.jobs.preemptible_priorities, default=None)) is None:
        return
    urgent = (each for each in blocked if each.entries and each.requirements.priority > lowest)
    first = heapq.nsmallest(backfill.MAX_PROTECTED_JOB_CLASSES, urgent, key=lambda each: each.head)
    if not first:
        return
    gap_s, since_s = _GAP_PER_JOB_S * state.jobs.running, state.now - state.queue.last_preemption_at
    if 0 <= since_s < gap_s:
        state.reschedule_at(state.now + max(gap_s - since_s, _LEAST_GAP_S))
        return
    state.queue.last_preemption_at = state.now
    outlooks: dict[LiveNode, _Outlook] = {}
    for job_class in first:
        if not _waits_for_own_nodes(state, job_class):
            _serve(state, job_class, outlooks)


class _Outlook:
    """A node as it will be once the jobs that are being stopped have gone."""

    def __init__(self, node: LiveNode) -> None:
        self.node, self.room, self.slots = node, node.room.copy(), dict(node.slots)
        self.is_promised = False

    def victims_for(self, state: State, wants: JobRequirements, ranks: int) -> Victims | None:
        """The fewest of the least urgent and the youngest; None if even all of them would not do."""
        self._drop_leavers()
        by_job: dict[JobRecord, list[Slot]] = defaultdict(list)
        for slot, (job, *_) in self.slots.items():
            if slot.attempt and job.spec.preemptible and job.spec.priority < wants.priority:
                by_job[job].append(slot)
        jobs = sorted((job for job in by_job if moves.can_stop(state, job)), key=_rank, reverse=True)
        if wants.takes_whole_node(self.node.capabilities):
            return jobs if len(jobs) == len(self.slots) and not self.is_promised else None
        room = self.room.copy()
        for slot in (slot for job in jobs for slot in by_job[job]):
            room.give_back(self.slots[slot].granted, slot.devices)
        if copies_in(room, wants.need) < ranks:
            return None
        victims = []
        for job in jobs:
            spared = room.copy()
            for slot in by_job[job]:
                spared.take(self.slots[slot].granted, slot.devices)
            if copies_in(spared, wants.need) >= ranks:
                room = spared
            else:
                victims.append(job)
        return victims

    def promise(self, wants: JobRequirements, ranks: int) -> None:
        self._drop_leavers()
        self.is_promised = True
        is_whole = wants.takes_whole_node(self.node.capabilities)
        take_many(self.room, self.node.capacity._replace(milligpus=0) if is_whole else wants.need, ranks)

    def _drop_leavers(self) -> None:
        for slot, (job, granted, _) in list(self.slots.items()):
            if slot.attempt and (slot.stop_asked or (job.move and job.move.is_stopping)):
                self.room.give_back(granted, slot.devices)
                del self.slots[slot]


def _serve(state: State, job_class: JobClass, outlooks: dict[LiveNode, _Outlook]) -> None:
    wants, names = job_class.requirements, filter(job_class.may_try, job_class.pools)
    pools = [pool for name in names if not limits.out_of_money(state, pool := state.pools[name], wants.user)]
    for node in (node for pool in pools for node in pool.nodes.values() if node not in outlooks):
        outlooks[node] = _Outlook(node)
    usable = [outlooks[n] for pool in pools for n in pool.nodes.values() if _may_take(state, pool, n, wants)]
    known: dict[tuple[_Outlook, int], Victims | None] = {}
    for entry in islice(job_class.entries, MAX_JOBS_SERVED):
        cause = Why.PREEMPTED(job=entry.job.id)
        if (choice := _choose(state, wants, usable, known)) is None:
            for job in _on_drained_nodes(state, pools, job_class):
                moves.preempt(state, job, cause)
            return
        ranks, chosen = choice
        for outlook, victims in chosen:
            for job in (job for job in victims if moves.can_stop(state, job)):
                moves.preempt(state, job, cause)
                if job.spec.nodes > 1:
                    known.clear()
            outlook.promise(wants, ranks)
            known.pop((outlook, 1), None)
            known.pop((outlook, wants.nodes), None)


def _choose(
    state: State,
    wants: JobRequirements,
    usable: Sequence[_Outlook],
    known: dict[tuple[_Outlook, int], Victims | None],
) -> tuple[int, list[tuple[_Outlook, Victims]]] | None:
    """Nodes of one kind for one job, and how many of its ranks go on each."""
    kinds: dict[tuple[int, str, tuple[str, str]], list[tuple[_Outlook, Victims]]] = defaultdict(list)
    for outlook in usable:
        node = outlook.node
        for ranks in {1, wants.nodes} if node.capabilities.ranks_share_nodes else {1}:
            if (outlook, ranks) not in known:
                known[outlook, ranks] = outlook.victims_for(state, wants, ranks)
            if (victims := known[outlook, ranks]) is not None:
                kinds[ranks, node.pool, node.offer.type_and_zone].append((outlook, victims))
    choices = []
    for (ranks, *_), found in kinds.items():
        if len(found) >= (count := wants.nodes // ranks):
            choices.append((ranks, heapq.nsmallest(count, found, key=lambda pair: _harm(pair[1]))))
    return min(choices, key=lambda x: _harm([job for _, jobs in x[1] for job in jobs]), default=None)


def _rank(job: JobRecord) -> tuple[int, float]:
    """Those with the lowest give way first."""
    return job.spec.priority, -(job.slots[0].started_at or 0.0)


def _harm(victims: Victims) -> tuple[float, ...]:
    if not victims:
        return (float("-inf"),)
    priority, negated_start = max(map(_rank, victims))
    return priority, len(victims), negated_start


def _may_take(state: State, pool: Pool, node: LiveNode, wants: JobRequirements) -> bool:
    """Room aside. Alone on a rented node its user would pay for all of it, which the budget must allow."""
    if not (node.is_serving and node.takes_jobs and wants.accepts(node.offer, pool.policy)):
        return False
    unpaid_usd = node.offer.total_hourly_usd - node.user_rates.get(wants.user, 0.0)
    is_affordable = not unpaid_usd or unpaid_usd <= limits.user_hourly_left_usd(state, wants.user)
    return is_affordable and not node.departing and cached_inputs.has_disk_for(node, wants)


def _on_drained_nodes(state: State, pools: Sequence[Pool], job_class: JobClass) -> Victims:
    """The jobs on the nodes that are given up so that it can rent others, if all of those give way."""
    drains = (pool.schedule.drain for pool in pools)
    drain = next((each for each in drains if each and each.job_class is job_class), None)
    nodes = [state.nodes[name] for name in sorted(drain.node_ids) if name in state.nodes] if drain else []
    if not all(backfill.gives_way(node, job_class.head) for node in nodes):
        return []
    jobs = dict.fromkeys(each.job for node in nodes for slot, each in node.slots.items() if slot.attempt)
    return [job for job in jobs if moves.can_stop(state, job)]


def _waits_for_own_nodes(state: State, job_class: JobClass) -> bool:
    """As a hold may. A rank that is added to a running job must join the others, and can wait."""
    hold = job_class.requirements.hold
    if job_class.head.rank != WHOLE_JOB:
        return True
    return bool(hold) and any(n.held_by == hold or hold in n.hold_ranks for n in state.nodes.values())
