"""Finds nodes whose jobs would cost less elsewhere, by enough to pay for moving them.

Costs here are prices times seconds. docs/internals/cost-benchmark.md says how the constants were chosen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tidemill.model.offers import Offer
from tidemill.model.resources import FreeResources, Resources
from tidemill.planner.buying import buy
from tidemill.planner.fitting import footprint
from tidemill.planner.headroom import after
from tidemill.planner.offer_index import OfferIndex
from tidemill.planner.packing.exact import is_tiny
from tidemill.planner.placing import BOOT_S, LONGEST_IDLE_S
from tidemill.planner.types import Demand, Headroom, Purchase

AGE_SHARE = 0.5  # a job is taken to go on for this share of its age
PAUSE_WEIGHT = 3.0  # a pause costs the job's place, and makes somebody wait
LEAST_WASTE = 0.02  # of a node's price
MAX_GROUP = 16  # nodes that are emptied together
MAX_SHAPES = 8  # more are tried only on a single new node
# These bound the time of one call. It goes on from the answers that earlier calls have kept.
MAX_SOURCES, MAX_HOSTS = 64, 64
MAX_EFFORT, EXACT_EFFORT, SEARCH_EFFORT = 20_000, 100, 2000  # in jobs that are tried on the hosts
_MAX_KEPT_ANSWERS = 4096
_LEAST_USD = 1e-9
_answers: WeakKeyDictionary[OfferIndex, dict[tuple[Demand, ...], list[Purchase]]] = WeakKeyDictionary()


class RunningJob(NamedTuple):
    id: str
    need: Resources
    age_s: float
    pause_s: float  # that a move would cost it


class Node(NamedTuple):
    id: str
    hourly_usd: float
    room: FreeResources | None  # None if it takes no job
    jobs: Sequence[RunningJob]  # empty unless all its jobs may move


Fills = Sequence[tuple[Node, RunningJob]]


class Repack(NamedTuple):
    """Empties some nodes. Jobs are listed in the order in which they fit."""

    sources: Sequence[Node]
    fills: Fills
    purchases: Sequence[tuple[Offer, Sequence[RunningJob]]]
    gain: float


def repack(
    offer_index: OfferIndex, nodes: Sequence[Node], headroom: Headroom, idle_s: float
) -> Iterator[Repack]:
    """Each one counts on those before it. A node is kept for `idle_s` once its jobs have ended."""
    return _Repacker(offer_index, nodes, headroom, idle_s).run()


class _Repacker:
    def __init__(
        self, offer_index: OfferIndex, nodes: Sequence[Node], headroom: Headroom, idle_s: float
    ) -> None:
        self._offer_index, self._headroom = offer_index, headroom
        self._idle_s = min(idle_s, LONGEST_IDLE_S)
        self._answers, self._effort = _answers.setdefault(offer_index, {}), 0
        wasteful = [node for node in nodes if node.jobs and self._may_pay(node)]
        self._sources = sorted(wasteful, key=lambda n: self._worth_usd(n.jobs) / n.hourly_usd)[:MAX_SOURCES]
        needs = {job.need for node in self._sources for job in node.jobs}
        hosts = ((node, node.room.copy()) for node in nodes if node.room and any(map(node.room.fits, needs)))
        self._hosts = {node.id: (node, room) for node, room in islice(hosts, MAX_HOSTS)}

    def run(self) -> Iterator[Repack]:
        """Tries the emptiest node alone, and then with more and more of the next ones."""
        while self._sources and self._effort < MAX_EFFORT:
            first = self._sources.pop(0)
            group = [first, *(node for node in self._sources if _has_gpu_jobs(node) == _has_gpu_jobs(first))]
            sizes = range(1, min(len(group), MAX_GROUP) + 1)
            options = [option for size in sizes for option in self._options(group[:size])]
            if options and (best := max(options, key=lambda option: option.gain)).gain > 0:
                self._take(best)
                yield best

    def _unit_usd(self, need: Resources) -> float:
        return max(self._offer_index.unit_hourly_usd(need), _LEAST_USD)

    def _worth_usd(self, jobs: Sequence[RunningJob]) -> float:
        return sum(self._unit_usd(job.need) for job in jobs)

    def _may_pay(self, node: Node) -> bool:
        waste_usd = node.hourly_usd - self._worth_usd(node.jobs)
        if waste_usd <= LEAST_WASTE * node.hourly_usd:
            return False
        return waste_usd * self._horizon_s(node.jobs) > self._pause_cost(node.jobs)

    def _pause_cost(self, jobs: Sequence[RunningJob]) -> float:
        return PAUSE_WEIGHT * sum(self._unit_usd(job.need) * job.pause_s for job in jobs)

    def _horizon_s(self, jobs: Sequence[RunningJob]) -> float:
        """How long a saving should last. The mean is harmonic, since the youngest jobs will end first."""
        age_s = self._worth_usd(jobs) / sum(self._unit_usd(job.need) / (job.age_s + 1) for job in jobs)
        return AGE_SHARE * age_s + self._idle_s

    def _options(self, group: Sequence[Node]) -> Iterator[Repack]:
        if self._effort >= MAX_EFFORT:
            return
        jobs = [job for node in group for job in node.jobs]
        self._effort += len(jobs)
        jobs.sort(key=lambda job: (-self._unit_usd(job.need), job.need, -job.age_s))
        fills = self._fill(group, jobs)
        for chosen in [fills, []] if fills else [fills]:
            if option := self._buy_the_rest(group, jobs, chosen):
                yield option

    def _fill(self, group: Sequence[Node], jobs: Sequence[RunningJob]) -> Fills:
        """Puts each job that fits into the tightest room that is paid for anyway."""
        leaving = {node.id for node in group}
        rooms = {name: room for name, (_, room) in self._hosts.items() if name not in leaving}
        fills, too_large = [], set()
        for job in jobs:
            fitting = () if job.need in too_large else (x for x, room in rooms.items() if room.fits(job.need))
            name = min(fitting, key=lambda x: (sum(rooms[x].gpus), rooms[x].millicpus), default=None)
            if name is None:
                too_large.add(job.need)
            else:
                rooms[name] = rooms[name].copy()
                rooms[name].take(job.need)
                fills.append((self._hosts[name][0], job))
        return fills

    def _buy_the_rest(self, group: Sequence[Node], jobs: Sequence[RunningJob], fills: Fills) -> Repack | None:
        placed = {job.id for _, job in fills}
        rest = [job for job in jobs if job.id not in placed]
        demands = tuple(Demand(*pair) for pair in Counter(job.need for job in rest).items())
        bought = self._cheapest(demands)
        is_complete = sum(count for each in bought for _, count in each.contents) == len(rest)
        if not is_complete or after(self._headroom, Counter(x.offer for x in bought).items()) is None:
            return None
        waiting = [[job for job in reversed(rest) if job.need == need] for need, _ in demands]
        purchases = [
            (offer, [waiting[at].pop() for at, count in contents for _ in range(count)])
            for offer, contents in bought
        ]
        new_usd = sum(each.offer.total_hourly_usd for each in bought)
        saving = (sum(node.hourly_usd for node in group) - new_usd) * self._horizon_s(jobs)
        return Repack(group, fills, purchases, saving - new_usd * BOOT_S - self._pause_cost(jobs))

    def _cheapest(self, demands: tuple[Demand, ...]) -> list[Purchase]:
        counts = [demand.jobs for demand in demands]
        if len(demands) > MAX_SHAPES:
            offer = (total := footprint(demands)) and self._offer_index.cheapest(total)
            return [Purchase(offer, tuple(enumerate(counts)))] if offer else []
        if demands not in self._answers:
            if len(self._answers) >= _MAX_KEPT_ANSWERS:
                self._answers.clear()
            self._effort += EXACT_EFFORT if len(counts) <= 1 or is_tiny(counts) else SEARCH_EFFORT
            self._answers[demands] = buy(self._offer_index, demands, Headroom(sum(counts)))
        return self._answers[demands]

    def _take(self, chosen: Repack) -> None:
        used = {node.id for node in chosen.sources} | {node.id for node, _ in chosen.fills}
        self._sources = [node for node in self._sources if node.id not in used]
        for node in chosen.sources:
            self._hosts.pop(node.id, None)
        for node, job in chosen.fills:
            self._hosts[node.id][1].take(job.need)
        self._headroom = after(self._headroom, Counter(x for x, _ in chosen.purchases).items()) or Headroom(0)


def _has_gpu_jobs(node: Node) -> bool:
    return any(job.need.milligpus for job in node.jobs)
