"""A packing problem: shapes of jobs, offers, and what a node with given contents costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tidemill.model.offers import Offer
from tidemill.model.resources import Resources
from tidemill.planner.fitting import footprint

# Tips close calls towards small nodes, which can be given back one by one as their jobs end.
SHARING_PREMIUM_PER_DOUBLING = 1e-3
MIN_HOURLY_USD = 1e-6  # so that free offers still differ by how many are needed

Contents = tuple[tuple[int, int], ...]  # (shape index, jobs), by rising index
TailFactor = Callable[[Sequence[tuple[Resources, int]]], float]


class Pattern(NamedTuple):
    """One node's contents, on the cheapest offer that holds them."""

    contents: Contents
    offer_index: int
    cost: float


Plan = list[tuple[Pattern, int]]  # and how many nodes of each


def packing_order(need: Resources) -> tuple[int, Resources]:
    """Large GPU shares go first, as they then pack best on the devices."""
    return -need.milligpus, need


@dataclass
class PackingProblem:
    offers: Sequence[Offer]  # by rising price
    needs: Sequence[Resources]  # in `packing_order`; some offer holds each
    tail_factor: TailFactor | None = None  # how much dearer a node is for waiting for the last of its jobs
    surcharge: float = 0.0  # on the price of every node, to get a plan of fewer nodes

    def __post_init__(self) -> None:
        self.prices = [max(offer.total_hourly_usd, MIN_HOURLY_USD) + self.surcharge for offer in self.offers]
        self._capacities = [offer.capacity for offer in self.offers]
        self._patterns: dict[Contents, Pattern | None] = {}

    def pattern(self, contents: Contents) -> Pattern | None:
        """None if no offer holds the contents."""
        if contents not in self._patterns:
            self._patterns[contents] = self._price(contents)
        return self._patterns[contents]

    def alone(self, shape: int) -> Pattern:
        pattern = self.pattern(((shape, 1),))
        assert pattern is not None
        return pattern

    def _price(self, contents: Contents) -> Pattern | None:
        load = [(self.needs[shape], jobs) for shape, jobs in contents]
        total = footprint(load)
        if total is None or not load:
            return None
        cpus, memory = total.millicpus, total.memory_bytes
        for index, capacity in enumerate(self._capacities):
            if capacity[0] >= cpus and capacity[1] >= memory and capacity.holds(total):
                premium = 1 + SHARING_PREMIUM_PER_DOUBLING * math.log2(sum(jobs for _, jobs in contents))
                tail_factor = self.tail_factor(load) if self.tail_factor else 1.0
                return Pattern(contents, index, self.prices[index] * premium * tail_factor)
        return None
