"""Places waiting jobs on nodes that exist, where that beats buying.

A node is paid for until its last job ends. So a job costs almost nothing beside jobs that will outlast it,
and a whole node's price for as long as it alone keeps that node alive. Costs here are prices times seconds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tidemill.model.resources import Resources, Room
from tidemill.planner.forecast import Cohorts, Forecast, Habits, cohorts_of, size_of
from tidemill.planner.geometry import copies_in, take_many
from tidemill.planner.lifetimes import Curve
from tidemill.planner.offer_index import OfferBook
from tidemill.planner.oversizing import MAX_PRICE_RATIO, roomier_offer
from tidemill.planner.types import Demand, Fill, Host

# Hosts are weighed a handful at a time, the fullest first, and only so many in one call.
HOSTS_PER_ROUND = 48
MAX_WEIGHINGS = 3000
ROOM_RENT = 0.15  # of a job's unit price, for room that is paid for anyway but that another job might want
# Of the time that a job adds to a node's life, later jobs share this part, and more in a steady flow.
SHARED_EXTENSION, SHARED_PER_REFILL = 0.1, 0.5
BOOT_S = 45.0
LONGEST_IDLE_S = 300.0  # counted against an idle node, whose idle timeout would start again
WELL_USED_PRICE_RATIO = 1.15  # an empty node is always reused at this ratio to its new jobs' unit prices


class _Berth:
    """A host, with the jobs that this call has given it."""

    __slots__ = ("_cohorts", "_emptying", "host", "index", "is_untouched", "price", "room")

    def __init__(self, index: int, host: Host) -> None:
        self.index, self.host = index, host
        self.price = host.offer.total_hourly_usd
        self.room = host.room
        self.is_untouched = True
        self._cohorts: Cohorts | None = None
        self._emptying: Curve | None = None

    def extension_s(self, habits: Habits, need: Resources, jobs: int, now: float) -> float:
        """How much longer the node is expected to live with these jobs on it."""
        cohorts = self._tenants(now)
        self._emptying = self._emptying or habits.emptying(cohorts)
        return habits.extension_s(self._emptying, need, cohorts.get((need, 0), 0), jobs)

    def take(self, need: Resources, jobs: int, now: float) -> None:
        if self.is_untouched:
            self.room, self.is_untouched = self.room.copy(), False
        take_many(self.room, need, jobs)
        cohorts = self._tenants(now)
        cohorts[need, 0] = cohorts.get((need, 0), 0) + jobs
        self._emptying = None

    def _tenants(self, now: float) -> Cohorts:
        if self._cohorts is None:
            self._cohorts = cohorts_of(self.host.tenants, now)
        return self._cohorts


def fill(
    book: OfferBook,
    demands: Sequence[Demand],
    hosts: Sequence[Host],
    now: float,
    forecast: Forecast | None = None,
) -> list[Fill]:
    filler = _Filler(book, demands, now, forecast or Forecast.blank(now))
    berths = [_Berth(index, host) for index, host in enumerate(hosts)]
    if len(berths) > HOSTS_PER_ROUND:
        berths.sort(key=lambda berth: (_free_part(berth.room), berth.price))
    for index, demand in enumerate(demands):
        if demand.jobs > 0:
            filler.place(index, berths)
    if len(demands) > 1:
        for berth in berths:
            if berth.is_untouched and berth.room.millicpus == berth.room.capacity.millicpus:
                filler.place_mixture(berth)
    return filler.fills


class _Filler:
    def __init__(self, book: OfferBook, demands: Sequence[Demand], now: float, forecast: Forecast) -> None:
        self.fills: list[Fill] = []
        self._book, self._now, self._forecast, self._habits = book, now, forecast, forecast.habits
        self._needs = [demand.need for demand in demands]
        self._left = {index: demand.jobs for index, demand in enumerate(demands) if demand.jobs > 0}
        self._weighings = 0
        self._roomier_usd: dict[Resources, float] = {}

    def place(self, index: int, berths: list[_Berth]) -> None:
        need = self._needs[index]
        cheapest = self._book.cheapest(need)
        if cheapest and self._weighings < MAX_WEIGHINGS:
            berths = self._place_in_rounds(index, [berth for berth in berths if berth.room.fits(need)])
        if not berths or index not in self._left:
            return
        most_usd = math.inf  # above this price no node can be sure
        if cheapest:
            full_usd = WELL_USED_PRICE_RATIO * self._left[index] * self._book.unit_hourly_usd(need)
            most_usd = max(MAX_PRICE_RATIO * cheapest.total_hourly_usd, full_usd)
        for berth in [berth for berth in berths if berth.price <= most_usd and berth.room.fits(need)]:
            if index in self._left and (cheapest is None or self._is_sure(index, berth)):
                self._put(index, berth)

    def place_mixture(self, berth: _Berth) -> None:
        """An empty node that is too large for any one shape may suit several together."""
        room, contents = berth.room.copy(), {}
        for index, left in self._left.items():
            if jobs := min(left, copies_in(room, self._needs[index])):
                take_many(room, self._needs[index], jobs)
                contents[index] = jobs
        if len(contents) < 2:
            return
        load = [(self._needs[index], jobs) for index, jobs in contents.items()]
        worth = sum(self._book.unit_hourly_usd(need) * jobs for need, jobs in load)
        if berth.price > WELL_USED_PRICE_RATIO * worth:
            buying = sum(self._buying_cost(index) * jobs for index, jobs in contents.items())
            if berth.price * self._habits.node_life_s(load)[0] > buying:
                return
        for index in contents:
            self._put(index, berth)

    def _place_in_rounds(self, index: int, berths: list[_Berth]) -> list[_Berth]:
        """Goes on for as long as each round finds a use. Returns the berths that were not weighed."""
        while berths and index in self._left and self._weighings < MAX_WEIGHINGS:
            handful, berths = berths[:HOSTS_PER_ROUND], berths[HOSTS_PER_ROUND:]
            if not self._place_by_cost(index, handful):
                break
        return berths

    def _place_by_cost(self, index: int, berths: list[_Berth]) -> bool:
        """Returns whether any of them was worth using."""
        self._weighings += len(berths)
        fills_before, left_before = len(self.fills), self._left[index]
        buying_cost = self._buying_cost(index)
        for cost, position in sorted((self._cost(index, berth), at) for at, berth in enumerate(berths)):
            berth = berths[position]
            if index not in self._left:
                break
            if self._left[index] < left_before:
                cost, buying_cost = self._cost(index, berth), self._buying_cost(index)
            if cost <= buying_cost or self._is_sure(index, berth):
                self._put(index, berth)
        return len(self.fills) > fills_before

    def _cost(self, index: int, berth: _Berth) -> float:
        """For each job, if the berth takes as many as it can."""
        need, left, habits = self._needs[index], self._left[index], self._habits
        jobs = self._jobs_for(index, berth)
        mean_s, unit_price = habits.mean_s(need), self._book.unit_hourly_usd(need)
        extension_s = berth.extension_s(habits, need, 1, self._now)
        if jobs > 1:
            stragglers_s = berth.extension_s(habits, need, jobs, self._now) - extension_s
            extension_s += stragglers_s * (1 - habits.refill(need, size_of(need) * left))
        alone_s = min(extension_s, mean_s)
        shared = SHARED_EXTENSION + SHARED_PER_REFILL * habits.refill(need, size_of(berth.room.capacity))
        cost = (1 - shared) * berth.price * extension_s / jobs + shared * unit_price * alone_s
        cost += ROOM_RENT * unit_price * (mean_s - alone_s)
        if berth.host.is_booting:
            cost += unit_price * BOOT_S
        elif berth.host.idle_since is not None:
            cost += berth.price * min(LONGEST_IDLE_S, self._now - berth.host.idle_since) / jobs
        return cost

    def _buying_cost(self, index: int) -> float:
        """For each job, on the best size of new node."""
        need, left, cost = self._needs[index], self._left[index], math.inf
        for jobs, offer in self._book.ladder(need):
            jobs = min(jobs, left)
            life_s = self._habits.node_life_s([(need, jobs)], size_of(need) * (left - jobs))[0]
            cost = min(cost, offer.total_hourly_usd * life_s / jobs)
            if jobs == left:
                break
        return cost

    def _is_sure(self, index: int, berth: _Berth) -> bool:
        """Whether the node is as good as one that would be bought for these jobs anyway."""
        need, book = self._needs[index], self._book
        jobs = self._jobs_for(index, berth)
        least = book.ladder(need)[0].offer
        if berth.price <= max(
            least.total_hourly_usd, WELL_USED_PRICE_RATIO * jobs * book.unit_hourly_usd(need)
        ):
            return True
        if berth.price > MAX_PRICE_RATIO * least.total_hourly_usd:
            return False
        return berth.price <= self._would_buy_usd(need)

    def _would_buy_usd(self, need: Resources) -> float:
        if need not in self._roomier_usd:
            least = self._book.ladder(need)[0].offer
            self._roomier_usd[need] = roomier_offer(
                self._book, self._forecast, [(need, 1)], least
            ).total_hourly_usd
        return self._roomier_usd[need]

    def _jobs_for(self, index: int, berth: _Berth) -> int:
        left = self._left[index]
        return 1 if left == 1 else min(left, copies_in(berth.room, self._needs[index]))

    def _put(self, index: int, berth: _Berth) -> None:
        jobs = self._jobs_for(index, berth)
        berth.take(self._needs[index], jobs, self._now)
        self.fills.append(Fill(berth.index, index, jobs))
        self._left[index] -= jobs
        if not self._left[index]:
            del self._left[index]


def _free_part(room: Room) -> float:
    capacity = room.capacity
    return min(room.millicpus / (capacity.millicpus or 1), room.memory_bytes / (capacity.memory_bytes or 1))
