"""Whole sets of nodes, of one type and zone: for gangs, exclusive jobs and holds. All of a set, or none."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property

from tidemill.core.cloud import launches, limits, market
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling import cached_inputs, reservations
from tidemill.core.scheduling.backfill import BackfillLimit
from tidemill.core.scheduling.records import JobClass
from tidemill.core.scheduling.requirements import JobRequirements
from tidemill.core.state import Pool, State
from tidemill.model.nodes import NodeState
from tidemill.model.offers import Offer

# A whole set that is already there is used, unless it costs this many times as much as a new one.
_REUSE_PRICE_RATIO = 1.25
# Past the cheapest type that is on sale, a limit is not dodged by paying more than this many times as much.
_FALLBACK_PRICE_RATIO = 2.0


class SetPlacer:
    """Places the first entry of one class. Each method returns whether it did."""

    def __init__(self, state: State, pool: Pool, job_class: JobClass, backfill_limit: BackfillLimit) -> None:
        self._state, self._pool, self._job_class, self._limit = state, pool, job_class, backfill_limit
        requirements, ranks = job_class.requirements, job_class.head.ranks
        held = {} if pool.capabilities.ranks_share_nodes else state.nodes.held.get(requirements.hold, {})
        self._held = {rank: held[rank] for rank in ranks if rank in held and not held[rank].slots}
        if requirements.hold and pool.capabilities.has_hosts:
            self._held = _hosts_with_folders(pool, requirements, ranks)
        self._missing = requirements.nodes - len(self._held)

    def use_present_nodes(self, max_hourly_usd: float = math.inf) -> bool:
        if self._pool.capabilities.ranks_share_nodes:
            return self._share_nodes()
        if self._pool.capabilities.has_hosts and not all(map(self._may_use, self._held.values())):
            return False
        # A hold's own machines are taken as they are: one may have been replaced by another kind.
        first_held = list(self._held.values())[:1]
        sets = sorted(self._sets, key=lambda nodes: (nodes[0].offer.hourly_usd, -self._present_bytes(nodes)))
        for nodes in [[], *(each for each in sets if each[0].offer.hourly_usd <= max_hourly_usd)]:
            chosen = nodes[: self._missing]
            are_alike = len({node.offer.type_and_zone for node in (*first_held, *chosen)}) == 1
            if len(chosen) == self._missing and are_alike and self._affords([], chosen):
                self._reserve(chosen)
                return True
        return False

    def use_or_buy(self, market_name: str) -> bool:
        state, pool, requirements = self._state, self._pool, self._job_class.requirements
        types = self._job_class.types_in(pool.name, market_name)
        offers = market.offer_index(state, pool, market_name, types).holding(requirements.need)
        if offers and self.use_present_nodes(offers[0].hourly_usd * _REUSE_PRICE_RATIO):
            return True
        for offer in offers if self._missing else ():
            if not self._held and offer.hourly_usd > _FALLBACK_PRICE_RATIO * offers[0].hourly_usd:
                break
            for top_up, present in self._ways_to_complete(offer):
                reused = present[: self._missing - 1]
                count = self._missing - len(reused)
                if self._affords([top_up] * count, reused):
                    bought = launches.order(state, pool, top_up, count, requirements.user, all_or_none=True)
                    self._reserve([*reused, *bought])
                    return True
        return False

    @cached_property
    def _sets(self) -> list[list[LiveNode]]:
        """The nodes that it may use, by type and zone, and in each set the best first."""
        sets = defaultdict(list)
        for node in self._pool.open.values():
            if self._may_use(node) and node not in self._held.values():
                sets[node.offer.type_and_zone].append(node)
        for nodes in sets.values():
            nodes.sort(
                key=lambda n: (
                    n.state is NodeState.STOPPED,
                    not n.is_serving,
                    -self._present_bytes([n]),
                    -len(n.slots),
                )
            )
        return list(sets.values())

    def _may_use(self, node: LiveNode) -> bool:
        requirements = self._job_class.requirements
        return (
            node.id in self._pool.open
            and not (node.slots and requirements.takes_whole_node(node.capabilities))
            and requirements.fits_on(node, self._pool.policy)
            and limits.may_use(self._state, self._pool, node, requirements)
            and self._limit.allows(node, self._job_class.head)
        )

    def _present_bytes(self, nodes: list[LiveNode]) -> int:
        """Of its inputs, on as many of these nodes as it needs."""
        inputs = cached_inputs.inputs_of(self._job_class.head.job)
        return (
            sum(cached_inputs.present_bytes(node, inputs) for node in nodes[: self._missing]) if inputs else 0
        )

    def _ways_to_complete(self, offer: Offer) -> Iterator[tuple[Offer, list[LiveNode]]]:
        """What to buy of this type, and the present nodes to go with it; the most reuse first."""
        held = list(self._held.values())
        for nodes in [held] if held else sorted(self._sets, key=len, reverse=True):
            instance_type, zone = nodes[0].offer.type_and_zone
            is_alike = instance_type == offer.instance_type
            if is_alike and (top_up := market.offer_in_zone(self._state, self._pool, offer, zone)):
                yield top_up, [] if held else nodes
        if not held:
            yield offer, []

    def _affords(self, new: list[Offer], reused: list[LiveNode]) -> bool:
        user = self._job_class.requirements.user
        return limits.affords(self._state, self._pool, user, new, [*self._held.values(), *reused])

    def _reserve(self, others: list[LiveNode]) -> None:
        rest = iter(others)
        nodes = [self._held.get(rank) or next(rest) for rank in self._job_class.head.ranks]
        reservations.reserve(self._state, self._job_class, nodes)

    def _share_nodes(self) -> bool:
        chosen: list[LiveNode] = []
        for node in self._pool.open.values():
            ranks = cached_inputs.copies_beside_inputs(node, self._job_class.requirements)
            if ranks and self._limit.allows(node, self._job_class.head):
                chosen += [node] * min(ranks, self._missing - len(chosen))
        if is_enough := len(chosen) == self._missing:
            self._reserve(chosen)
        return is_enough


def _hosts_with_folders(
    pool: Pool, requirements: JobRequirements, ranks: Collection[int]
) -> dict[int, LiveNode]:
    """By rank, and each host once. A hold waits for these, unless they are leaving or too small."""
    found: dict[int, LiveNode] = {}
    for node in pool.nodes.values():
        own = [
            rank for rank in node.hold_ranks.get(requirements.hold, ()) if rank in ranks and rank not in found
        ]
        is_leaving = node.is_retiring or node.state is NodeState.TERMINATING
        if own and node.capacity.holds(requirements.need) and not is_leaving:
            found[own[0]] = node
    return found
