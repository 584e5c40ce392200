"""Placing jobs strictly in their order, wherever they fit. For free nodes, and when no more can be bought."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence

from tidemill.core.cloud import limits
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling import cached_inputs, gangs, reservations
from tidemill.core.scheduling.backfill import BackfillLimit
from tidemill.core.scheduling.records import JobClass
from tidemill.core.state import Pool, State
from tidemill.model.inputs import InputSize
from tidemill.model.nodes import NodeState


class FirstFit:
    """One round in one pool."""

    def __init__(self, state: State, pool: Pool) -> None:
        self._state, self._pool = state, pool
        self._freed, pool.freed = pool.freed, {}
        pool.schedule.round += 1
        self._sorted_for: dict[
            JobClass, tuple[InputSize, ...]
        ] = {}  # the inputs by which its choices are sorted
        self.backfill_limit = BackfillLimit(state, pool)

    def pack(self, job_classes: Sequence[JobClass]) -> None:
        pool = self._pool
        freed = {**self._freed, **pool.freed}.values()
        heap = [(job_class.head, job_class) for job_class in job_classes if job_class.entries]
        heapq.heapify(heap)
        choices: dict[JobClass, list[LiveNode]] = {}
        while heap:
            job_class = heap[0][1]
            if job_class not in choices:
                seen_before = job_class.packed_in_round.get(pool.name, -1) >= pool.schedule.round - 1
                choices[job_class] = self._choices(job_class, freed if seen_before else pool.open.values())
            placed = self._place_one(job_class, choices[job_class])
            if placed and job_class.entries:
                heapq.heapreplace(heap, (job_class.head, job_class))
                continue
            heapq.heappop(heap)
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
        """The nodes that have room for one of the class's ranks, the best last."""
        requirements, pool = job_class.requirements, self._pool
        with_room = (n for n in nodes if n.id in pool.open and n.room.fits(requirements.need))
        found = [node for node in with_room if requirements.accepts(node.offer, pool.policy)]
        self._sort(job_class, found)
        return found

    def _sort(self, job_class: JobClass, choices: list[LiveNode]) -> None:
        if len(choices) > 1 and job_class.entries:
            inputs = self._sorted_for[job_class] = cached_inputs.inputs_of(job_class.head.job)
            choices[:] = sorted(choices, key=lambda node: _preference(node, job_class, inputs))[::-1]

    def _place_one(self, job_class: JobClass, choices: list[LiveNode]) -> bool:
        state, pool, requirements = self._state, self._pool, job_class.requirements
        if not requirements.is_packable:
            placed = gangs.SetPlacer(state, pool, job_class, self.backfill_limit).use_present_nodes()
            if not placed:
                pool.freed.update((node.id, node) for node in choices)
            return placed
        if len(choices) > 1 and cached_inputs.inputs_of(job_class.head.job) != self._sorted_for[job_class]:
            self._sort(job_class, choices)
        while choices:
            node = choices[-1]
            if node.room.fits(requirements.need):
                is_allowed = self.backfill_limit.allows(node, job_class.head)
                if is_allowed and limits.may_use(state, pool, node, requirements):
                    reservations.reserve(state, job_class, [node])
                    return True
                pool.freed[node.id] = node  # it has room, so it is worth a look in the next round too
            choices.pop()
        return False


def _preference(node: LiveNode, job_class: JobClass, inputs: tuple[InputSize, ...]) -> tuple[int, ...]:
    wastes_gpus = bool(node.room.gpus) and not job_class.need.milligpus
    present_bytes = cached_inputs.present_bytes(node, inputs)
    return (
        node.state is NodeState.STOPPED,
        not node.is_serving,
        wastes_gpus,
        -present_bytes,
        node.room.millicpus,
    )


def move_to_idle_nodes(state: State, pool: Pool) -> None:
    """A job does not wait for a boot while a node that is no dearer stands idle."""
    idle = [n for n in pool.open.values() if not n.slots and n.is_serving] if pool.starting else []
    for late in list(pool.starting.values()) if idle else ():
        for slot, (job, *_) in list(late.slots.items()):
            requirements = reservations.requirements_of(state, job)
            is_alone = requirements.is_packable and job.slots == [slot] and not slot.attempt
            for node in idle if is_alone and requirements not in state.queue.classes else ():
                if requirements.work and node.offer.quota_key[:2] != late.offer.quota_key[:2]:
                    continue  # its region and market were chosen for it
                if node.offer.hourly_usd <= late.offer.hourly_usd and requirements.fits_on(node, pool.policy):
                    reservations.unreserve(state, slot)
                    reservations.reserve(state, state.queue.classes[requirements], [node])
                    break
