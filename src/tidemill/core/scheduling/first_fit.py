"""Placing jobs strictly in their order, wherever they fit. For free nodes, and when no more can be bought."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence

from tidemill.core.cloud import limits
from tidemill.core.nodes.records import STOPPING_OR_STOPPED, LiveNode
from tidemill.core.scheduling import gangs, reservations
from tidemill.core.scheduling.backfill import BackfillLimit
from tidemill.core.scheduling.records import JobClass
from tidemill.core.state import Pool, State


class Packer:
    """One round in one pool."""

    def __init__(self, state: State, pool: Pool) -> None:
        self._state, self._pool = state, pool
        self._freed, pool.freed = pool.freed, {}
        pool.schedule.round += 1
        self.backfill_limit = BackfillLimit(state, pool)

    def pack(self, job_classes: Sequence[JobClass]) -> None:
        pool = self._pool
        freed = {**self._freed, **pool.freed}.values()
        line = [(job_class.head, job_class) for job_class in job_classes if job_class.entries]
        heapq.heapify(line)
        choices: dict[JobClass, list[LiveNode]] = {}
        while line:
            job_class = line[0][1]
            if job_class not in choices:
                seen_before = job_class.packed_in_round.get(pool.name, -1) >= pool.schedule.round - 1
                choices[job_class] = self._choices(job_class, freed if seen_before else pool.open.values())
            placed = self._place_one(job_class, choices[job_class])
            if placed and job_class.entries:
                heapq.heapreplace(line, (job_class.head, job_class))
                continue
            heapq.heappop(line)
            if not placed:
                job_class.packed_in_round[pool.name] = pool.schedule.round
                if job_class.is_blocked or job_class.pools[-1] == pool.name:
                    self.backfill_limit.protect(job_class)

    def pack_onto(self, job_classes: Sequence[JobClass], nodes: Collection[LiveNode]) -> None:
        for job_class in job_classes:
            choices = self._choices(job_class, nodes) if job_class.requirements.is_packable else []
            while job_class.entries and choices and self._place_one(job_class, choices):
                pass

    def _choices(self, job_class: JobClass, nodes: Collection[LiveNode]) -> list[LiveNode]:
        """The nodes that have room for one of the job class's ranks, the best last."""
        requirements, pool = job_class.requirements, self._pool
        found = [
            n
            for n in nodes
            if n.id in pool.open
            and n.room.fits(requirements.need)
            and requirements.accepts(n.offer, pool.policy)
        ]
        if len(found) > 1:
            found.sort(key=lambda node: _preference(node, job_class))
            found.reverse()
        return found

    def _place_one(self, job_class: JobClass, choices: list[LiveNode]) -> bool:
        state, pool, requirements = self._state, self._pool, job_class.requirements
        if not requirements.is_packable:
            placed = gangs.place_on_present_nodes(state, pool, job_class, self.backfill_limit, float("inf"))
            if not placed and choices:
                pool.freed.update((node.id, node) for node in choices)
            return placed
        while choices:
            node = choices[-1]
            if node.room.fits(requirements.need):
                if self.backfill_limit.allows(node, job_class.head) and limits.may_use(
                    state, pool, node, requirements
                ):
                    reservations.reserve(state, job_class, [node])
                    return True
                pool.freed[node.id] = node  # it has room, so it is worth a look in the next round too
            choices.pop()
        return False


def _preference(node: LiveNode, job_class: JobClass) -> tuple[bool, bool, bool, int]:
    wastes_gpus = bool(node.room.gpus) and not job_class.requirements.need.milligpus
    return node.state in STOPPING_OR_STOPPED, not node.is_serving, wastes_gpus, node.room.millicpus


def move_to_idle_nodes(state: State, pool: Pool) -> None:
    """A job does not wait for a boot while a node that is no dearer stands idle."""
    if not pool.starting:
        return
    idle = [node for node in pool.open.values() if not node.slots and node.is_serving]
    for late in list(pool.starting.values()) if idle else ():
        for slot, allocation in list(late.slots.items()):
            job = allocation.job
            requirements = state.jobs.submission_of(job).requirements
            if slot.attempt or not requirements.is_packable or len(job.slots) > 1:
                continue
            for node in idle:
                if (
                    node.offer.hourly_usd <= late.offer.hourly_usd
                    and node.room.fits(requirements.need)
                    and requirements.accepts(node.offer, pool.policy)
                    and requirements not in state.queue.classes
                ):
                    reservations.unreserve(state, slot)
                    reservations.reserve(state, state.queue.classes[requirements], [node])
                    break
