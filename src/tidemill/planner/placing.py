"""Places waiting jobs on nodes that exist, where that beats buying.

A node is paid for until its last job ends. So a job costs almost nothing beside jobs that will outlast it,
and a whole node's price for as long as it alone keeps that node alive. Costs here are prices times seconds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tidemill.model.offers import Offer
from tidemill.model.resources import FreeResources, Resources
from tidemill.planner.fitting import copies_in, take_many
from tidemill.planner.forecast import Cohorts, DurationModel, Forecast, cohorts_of, size_of
from tidemill.planner.lifetimes import Curve
from tidemill.planner.offer_index import OfferIndex
from tidemill.planner.oversizing import MAX_PRICE_RATIO, oversized_offer
from tidemill.planner.types import Demand, Fill, Host

# Hosts are evaluated in batches, the fullest first, and only so many in one call.
HOSTS_PER_ROUND = 48
MAX_EVALUATIONS = 3000
# Of a job's unit price, for room that is paid for anyway but that another job might want.
SPARE_ROOM_COST = 0.15
# Of the time that a job adds to a node's life, later jobs share this part, and more in a steady flow.
SHARED_EXTENSION, SHARED_PER_REFILL = 0.1, 0.5
STAYED_EXTENSION = 0.5  # a resumable job stays for this part of the rest, before it is moved
BOOT_S = 45.0
LONGEST_IDLE_S = 300.0  # counted against an idle node, whose idle timeout would start again
WELL_USED_PRICE_RATIO = 1.15  # an empty node is always reused at this ratio to its new jobs' unit prices


class _Candidate:
    """A host, with the jobs that this call has given it."""

    __slots__ = ("_cohorts", "_emptying", "host", "index", "is_untouched", "price", "room")

    def __init__(self, index: int, host: Host) -> None:
        self.index, self.host = index, host
        self.price = host.offer.total_hourly_usd
        self.room = host.room
        self.is_untouched = True
        self._cohorts: Cohorts | None = None
        self._emptying: Curve | None = None

    def extension_s(self, durations: DurationModel, need: Resources, jobs: int, now: float) -> float:
        """How much longer the node is expected to live with these jobs on it."""
        cohorts = self._cohorts_at(now)
        self._emptying = self._emptying or durations.emptying(cohorts)
        return durations.extension_s(self._emptying, need, cohorts.get((need, 0), 0), jobs)

    def take(self, need: Resources, jobs: int, now: float) -> None:
        if self.is_untouched:
            self.room, self.is_untouched = self.room.copy(), False
        take_many(self.room, need, jobs)
        cohorts = self._cohorts_at(now)
        cohorts[need, 0] = cohorts.get((need, 0), 0) + jobs
        self._emptying = None

    def _cohorts_at(self, now: float) -> Cohorts:
        if self._cohorts is None:
            self._cohorts = cohorts_of(self.host.allocations, now)
        return self._cohorts


def fill(
    offer_index: OfferIndex,
    demands: Sequence[Demand],
    hosts: Sequence[Host],
    now: float,
    forecast: Forecast | None = None,
    *,
    can_move: bool = False,
) -> list[Fill]:
    """`can_move` says that all the jobs are resumable."""
    filler = _Filler(offer_index, demands, now, forecast or Forecast.blank(now), can_move)
    candidates = [_Candidate(index, host) for index, host in enumerate(hosts)]
    if len(candidates) > HOSTS_PER_ROUND:
        candidates.sort(key=lambda candidate: (_free_part(candidate.room), candidate.price))
    for index, demand in enumerate(demands):
        if demand.jobs > 0:
            filler.place(index, candidates)
    if len(demands) > 1:
        for candidate in candidates:
            if candidate.is_untouched and candidate.room.millicpus == candidate.room.capacity.millicpus:
                filler.place_mixture(candidate)
    return filler.fills


class _Filler:
    def __init__(
        self,
        offer_index: OfferIndex,
        demands: Sequence[Demand],
        now: float,
        forecast: Forecast,
        can_move: bool,
    ) -> None:
        self.fills: list[Fill] = []
        self._offer_index, self._now = offer_index, now
        self._forecast, self._durations = forecast, forecast.durations
        self._needs = [demand.need for demand in demands]
        self._left = {index: demand.jobs for index, demand in enumerate(demands) if demand.jobs > 0}
        self._evaluations = 0
        self._stayed_for = STAYED_EXTENSION if can_move else 1.0
        self._oversized: dict[Resources, Offer] = {}  # what would be bought for one job

    def place(self, index: int, candidates: list[_Candidate]) -> None:
        need = self._needs[index]
        cheapest = self._offer_index.cheapest(need)
        if cheapest and self._evaluations < MAX_EVALUATIONS:
            with_room = [candidate for candidate in candidates if candidate.room.fits(need)]
            candidates = self._place_in_rounds(index, with_room)
        if not candidates or index not in self._left:
            return
        most_usd = math.inf  # above this price no node is as good as a new one
        if cheapest:
            full_usd = WELL_USED_PRICE_RATIO * self._left[index] * self._offer_index.unit_hourly_usd(need)
            most_usd = max(MAX_PRICE_RATIO * cheapest.total_hourly_usd, full_usd)
        for candidate in candidates:
            is_usable = index in self._left and candidate.price <= most_usd and candidate.room.fits(need)
            if is_usable and (cheapest is None or self._is_as_good_as_new(index, candidate)):
                self._put(index, candidate)

    def place_mixture(self, candidate: _Candidate) -> None:
        """An empty node that is too large for any one shape may suit several together."""
        room, contents = candidate.room.copy(), {}
        for index, left in self._left.items():
            if jobs := min(left, copies_in(room, self._needs[index])):
                take_many(room, self._needs[index], jobs)
                contents[index] = jobs
        if len(contents) < 2:
            return
        load = [(self._needs[index], jobs) for index, jobs in contents.items()]
        worth = sum(self._offer_index.unit_hourly_usd(need) * jobs for need, jobs in load)
        if candidate.price > WELL_USED_PRICE_RATIO * worth:
            buying = sum(self._buying_cost(index) * jobs for index, jobs in contents.items())
            if candidate.price * self._durations.node_life_s(load)[0] > buying:
                return
        for index in contents:
            self._put(index, candidate)

    def _place_in_rounds(self, index: int, candidates: list[_Candidate]) -> list[_Candidate]:
        """Goes on for as long as each round finds a use. Returns the candidates that were not evaluated."""
        while candidates and index in self._left and self._evaluations < MAX_EVALUATIONS:
            batch, candidates = candidates[:HOSTS_PER_ROUND], candidates[HOSTS_PER_ROUND:]
            if not self._place_by_cost(index, batch):
                break
        return candidates

    def _place_by_cost(self, index: int, candidates: list[_Candidate]) -> bool:
        """Returns whether any of them was worth using."""
        self._evaluations += len(candidates)
        fills_before, left_before = len(self.fills), self._left[index]
        buying_cost = self._buying_cost(index)
        costs = sorted((self._cost(index, candidate), at) for at, candidate in enumerate(candidates))
        for cost, position in costs:
            candidate = candidates[position]
            if index not in self._left:
                break
            if self._left[index] < left_before:
                cost, buying_cost = self._cost(index, candidate), self._buying_cost(index)
            if cost <= buying_cost or self._is_as_good_as_new(index, candidate):
                self._put(index, candidate)
        return len(self.fills) > fills_before

    def _cost(self, index: int, candidate: _Candidate) -> float:
        """For each job, if the candidate takes as many as it can."""
        need, left, durations = self._needs[index], self._left[index], self._durations
        jobs = self._jobs_for(index, candidate)
        mean_s, unit_price = durations.mean_s(need), self._offer_index.unit_hourly_usd(need)
        extension_s = candidate.extension_s(durations, need, 1, self._now)
        if jobs > 1:
            stragglers_s = candidate.extension_s(durations, need, jobs, self._now) - extension_s
            extension_s += stragglers_s * (1 - durations.refill(need, size_of(need) * left))
        alone_s = min(extension_s, mean_s)
        refill = durations.refill(need, size_of(candidate.room.capacity))
        shared = 1 - self._stayed_for * (1 - SHARED_EXTENSION - SHARED_PER_REFILL * refill)
        cost = (1 - shared) * candidate.price * extension_s / jobs + shared * unit_price * alone_s
        cost += SPARE_ROOM_COST * unit_price * (mean_s - alone_s)
        if candidate.host.is_booting:
            cost += unit_price * BOOT_S
        elif candidate.host.idle_since is not None:
            cost += candidate.price * min(LONGEST_IDLE_S, self._now - candidate.host.idle_since) / jobs
        return cost

    def _buying_cost(self, index: int) -> float:
        """For each job, on the best size of new node."""
        need, left, cost = self._needs[index], self._left[index], math.inf
        for jobs, offer in self._offer_index.sizes_for(need):
            jobs = min(jobs, left)
            life_s = self._durations.node_life_s([(need, jobs)], size_of(need) * (left - jobs))[0]
            cost = min(cost, offer.total_hourly_usd * life_s / jobs)
            if jobs == left:
                break
        return cost

    def _is_as_good_as_new(self, index: int, candidate: _Candidate) -> bool:
        """Whether the node is as good as one that would be bought for these jobs anyway."""
        need, jobs = self._needs[index], self._jobs_for(index, candidate)
        least = self._offer_index.sizes_for(need)[0].offer
        well_used_usd = WELL_USED_PRICE_RATIO * jobs * self._offer_index.unit_hourly_usd(need)
        if candidate.price <= max(least.total_hourly_usd, well_used_usd):
            return True
        if candidate.price > MAX_PRICE_RATIO * least.total_hourly_usd:
            return False
        if need not in self._oversized:
            self._oversized[need] = oversized_offer(self._offer_index, self._forecast, [(need, 1)], least)
        return candidate.price <= self._oversized[need].total_hourly_usd

    def _jobs_for(self, index: int, candidate: _Candidate) -> int:
        left = self._left[index]
        return 1 if left == 1 else min(left, copies_in(candidate.room, self._needs[index]))

    def _put(self, index: int, candidate: _Candidate) -> None:
        jobs = self._jobs_for(index, candidate)
        candidate.take(self._needs[index], jobs, self._now)
        self.fills.append(Fill(candidate.index, index, jobs))
        self._left[index] -= jobs
        if not self._left[index]:
            del self._left[index]


def _free_part(room: FreeResources) -> float:
    capacity = room.capacity
    return min(room.millicpus / (capacity.millicpus or 1), room.memory_bytes / (capacity.memory_bytes or 1))
