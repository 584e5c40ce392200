"""Placing jobs strictly in their order, wherever they fit. For free nodes, and when no more can be bought."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence

from tidemill.core.cloud import limits
from tidemill.core.scheduling import gangs, reservations
from tidemill.core.scheduling.backfill import Fence
from tidemill.core.scheduling.waiting_jobs import Lane
from tidemill.core.state import ASLEEP, Node, Pool, State


class Packer:
    """One round in one pool."""

    def __init__(self, state: State, pool: Pool) -> None:
        self._state, self._pool = state, pool
        self._freed, pool.freed = pool.freed, {}
        pool.round += 1
        self.fence = Fence(state, pool)

    def pack(self, lanes: Sequence[Lane]) -> None:
        pool = self._pool
        freed = {**self._freed, **pool.freed}.values()
        line = [(lane.head, lane) for lane in lanes if lane.tickets]
        heapq.heapify(line)
        choices: dict[Lane, list[Node]] = {}
        while line:
            lane = line[0][1]
            if lane not in choices:
                seen_before = lane.packed_in_round.get(pool.name, -1) >= pool.round - 1
                choices[lane] = self._choices(lane, freed if seen_before else pool.open.values())
            placed = self._place_one(lane, choices[lane])
            if placed and lane.tickets:
                heapq.heapreplace(line, (lane.head, lane))
                continue
            heapq.heappop(line)
            if not placed:
                lane.packed_in_round[pool.name] = pool.round
                if lane.stuck or lane.pools[-1] == pool.name:
                    self.fence.protect(lane)

    def pack_onto(self, lanes: Sequence[Lane], nodes: Collection[Node]) -> None:
        for lane in lanes:
            choices = self._choices(lane, nodes) if lane.wish.is_plain else []
            while lane.tickets and choices and self._place_one(lane, choices):
                pass

    def _choices(self, lane: Lane, nodes: Collection[Node]) -> list[Node]:
        """The nodes that have room for one of the lane's ranks, the best last."""
        wish, pool = lane.wish, self._pool
        found = [
            n
            for n in nodes
            if n.id in pool.open and n.room.fits(wish.need) and wish.accepts(n.offer, pool.policy)
        ]
        if len(found) > 1:
            found.sort(key=lambda node: _preference(node, lane))
            found.reverse()
        return found

    def _place_one(self, lane: Lane, choices: list[Node]) -> bool:
        state, pool, wish = self._state, self._pool, lane.wish
        if not wish.is_plain:
            placed = gangs.place_on_present_nodes(state, pool, lane, self.fence, float("inf"))
            if not placed and choices:
                pool.freed.update((node.id, node) for node in choices)
            return placed
        while choices:
            node = choices[-1]
            if node.room.fits(wish.need):
                if self.fence.allows(node, lane.head) and limits.may_use(state, pool, node, wish):
                    reservations.reserve(state, lane, [node])
                    return True
                pool.freed[node.id] = node  # it has room, so it is worth a look in the next round too
            choices.pop()
        return False


def _preference(node: Node, lane: Lane) -> tuple[bool, bool, bool, int]:
    wastes_gpus = bool(node.room.gpus) and not lane.wish.need.milligpus
    return node.state in ASLEEP, not node.is_serving, wastes_gpus, node.room.millicpus


def move_to_idle_nodes(state: State, pool: Pool) -> None:
    """A job does not wait for a boot while a node that is no dearer stands idle."""
    if not pool.coming:
        return
    idle = [node for node in pool.open.values() if not node.slots and node.is_serving]
    for late in list(pool.coming.values()) if idle else ():
        for slot, tenancy in list(late.slots.items()):
            job = tenancy.job
            wish = state.groups[job.submission.id].wish
            if slot.attempt or not wish.is_plain or len(job.slots) > 1:
                continue
            for node in idle:
                if (
                    node.offer.hourly_usd <= late.offer.hourly_usd
                    and node.room.fits(wish.need)
                    and wish.accepts(node.offer, pool.policy)
                    and wish not in state.lanes
                ):
                    reservations.send_back(state, slot)
                    reservations.reserve(state, state.lanes[wish], [node])
                    break
