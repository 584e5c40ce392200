"""What to expect of jobs and nodes, from the past alone."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from operator import mul
from typing import NamedTuple

from tidemill.model.resources import GIB, MILLI, Resources
from tidemill.planner.lifetimes import (
    AGE_STEP_LIMITS_S,
    OVER,
    PRIOR_HAZARDS,
    WIDTHS_S,
    Curve,
    LifeTable,
    both,
    ending_curve,
    expected_s,
)

MAX_CACHED_ANSWERS = 8192
AVERAGING_S = tuple(300.0 * 4**step for step in range(7))
NODE_OVERHEAD_S = 200.0  # a new node's boot, and the part of its idle timeout that no later job uses
MOST_REFILL = 0.7  # of the room that jobs leave on a node, in the steadiest flow
# How many endings the general prior weighs against the pool's, and the pool's against one shape's.
_PRIOR_ENDINGS, _POOL_ENDINGS = 2.0, 1.0
# Of n jobs that start together the longest is like that of n ** independence unrelated ones.
_PRIOR_INDEPENDENCE, _PRIOR_SPREAD_WEIGHT = 0.6, 3.0
_FIRST_INDEPENDENCE = 0.05  # before any job has ended, nodes are bought as if their jobs would end together
_REFILLING_CLASSES = 3  # a job's room suits its own size class and the next smaller ones

Cohorts = dict[tuple[Resources, int], int]  # jobs by shape and step of age; new ones are at step 0
Jobs = Sequence[tuple[Resources, int]]


class Spread(NamedTuple):
    """How far the longest of jobs that started together outlasted their mean, in sums of logarithms."""

    seen: float = 0.0
    unrelated: float = 0.0  # what it would have been if they had nothing in common

    def independence(self, prior: float) -> float:
        return min(1.0, (self.seen + _PRIOR_SPREAD_WEIGHT * prior) / (self.unrelated + _PRIOR_SPREAD_WEIGHT))


class Observations(NamedTuple):
    life_table: LifeTable = LifeTable()
    spread: Spread = Spread()


class RunningSize(NamedTuple):
    """The summed size of the running jobs of one class, and its mean over each of AVERAGING_S."""

    size: float
    averages: Sequence[float]
    at: float


def size_of(need: Resources) -> float:
    """Roughly in cpus' worth of money, whatever the price list."""
    return max(need.millicpus / MILLI + need.memory_bytes / GIB / 8 + need.milligpus / MILLI * 12, 1 / MILLI)


def size_class(need: Resources) -> tuple[bool, int]:
    return need.milligpus > 0, round(math.log2(size_of(need)))


def cohorts_of(allocations: Iterable[tuple[Resources, float]], now: float) -> Cohorts:
    cohorts: Cohorts = {}
    for need, since in allocations:
        key = (need, bisect_right(AGE_STEP_LIMITS_S, now - since))
        cohorts[key] = cohorts.get(key, 0) + 1
    return cohorts


class DurationModel:
    """How the pool's jobs behave, as known at one moment. Safe to share between threads."""

    def __init__(
        self,
        now: float,
        pool: Observations,
        shapes: Mapping[Resources, Observations],
        running: Mapping[tuple[Resources, float], int],
        loads: Mapping[tuple[bool, int], RunningSize],
    ) -> None:
        self.now = now
        self.has_seen_endings = bool(shapes)
        self._shapes, self._loads = shapes, loads
        self._ages_s: dict[Resources, list[tuple[float, int]]] = {}
        for (need, since), jobs in running.items():
            self._ages_s.setdefault(need, []).append((max(0.0, now - since), jobs))
        all_jobs = pool.life_table.with_running(pair for pairs in self._ages_s.values() for pair in pairs)
        self._pool_hazards = all_jobs.hazards(PRIOR_HAZARDS, _PRIOR_ENDINGS)
        self._pool_independence = pool.spread.independence(
            _PRIOR_INDEPENDENCE if shapes else _FIRST_INDEPENDENCE
        )
        cached = lru_cache(MAX_CACHED_ANSWERS)
        self._hazards = cached(self._find_hazards)
        self._curve = cached(self._find_curve)
        self._outlasting_s = cached(self._find_outlasting)
        self._flow = cached(self._find_flow)
        self.mean_s = cached(lambda need: expected_s(self._curve(need, 0, 1)))

    def emptying(self, cohorts: Cohorts) -> Curve:
        """When the last of these jobs will have ended."""
        curves = [self._curve(need, step, jobs) for (need, step), jobs in cohorts.items()]
        return reduce(both, curves) if curves else OVER

    def extension_s(self, emptying: Curve, need: Resources, present: int, jobs: int) -> float:
        """How much longer a node lives for new jobs, beside `present` like ones that have just started."""
        seconds: float = sum(map(mul, emptying, self._outlasting_s(need, present, jobs)))
        return seconds

    def refill(self, need: Resources, waiting_size: float) -> float:
        """The part of the room that such jobs leave which others will take: low after a burst."""
        usual_size, present_size = self._flow(need)
        return MOST_REFILL * min(1.0, usual_size / (present_size + waiting_size))

    def node_life_s(self, jobs: Jobs, others_size: float = 0.0) -> tuple[float, float]:
        """How long these jobs are charged for a new node, and how long they would be if they ended together.

        `others_size` is that of the other jobs that are being placed with them.
        """
        if len(jobs) == 1 and jobs[0][1] == 1:
            return (self.mean_s(jobs[0][0]) + NODE_OVERHEAD_S,) * 2
        sizes = [size_of(need) * count for need, count in jobs]
        total = sum(sizes)
        mean_s = refill = 0.0
        for (need, _), size in zip(jobs, sizes, strict=True):
            mean_s += self.mean_s(need) * size / total
            refill += self.refill(need, total + others_size) * size / total
        longest_s = expected_s(self.emptying({(need, 0): count for need, count in jobs}))
        return longest_s - refill * (longest_s - mean_s) + NODE_OVERHEAD_S, mean_s + NODE_OVERHEAD_S

    def _independence(self, need: Resources) -> float:
        if observations := self._shapes.get(need):
            return observations.spread.independence(self._pool_independence)
        return self._pool_independence

    def _find_hazards(self, need: Resources) -> Sequence[float]:
        ended = self._shapes.get(need, Observations()).life_table
        return ended.with_running(self._ages_s.get(need, ())).hazards(self._pool_hazards, _POOL_ENDINGS)

    def _find_curve(self, need: Resources, step: int, jobs: int) -> Curve:
        if jobs == 1:
            return ending_curve(self._hazards(need), step)
        power = jobs ** self._independence(need)
        return [chance**power for chance in self._curve(need, step, 1)]

    def _find_outlasting(self, need: Resources, present: int, jobs: int) -> Sequence[float]:
        """By band: the seconds that the new jobs would keep a node alive, were it otherwise empty by then."""
        independence = self._independence(need)
        power = (present + jobs) ** independence - (present**independence if present else 0.0)
        chances = self._curve(need, 0, 1)
        return [width_s * (1 - chance**power) for width_s, chance in zip(WIDTHS_S, chances, strict=True)]

    def _find_flow(self, need: Resources) -> tuple[float, float]:
        """The size of like jobs that have run over about one such job's life, and of those that run now."""
        position = min(len(AVERAGING_S) - 1.001, max(0.0, math.log(self.mean_s(need) / AVERAGING_S[0], 4)))
        step, part = int(position), position % 1
        has_gpus, own_class = size_class(need)
        usual_size = present_size = 0.0
        for smaller in range(_REFILLING_CLASSES):
            if load := self._loads.get((has_gpus, own_class - smaller)):
                usual_size += load.averages[step] * (1 - part) + load.averages[step + 1] * part
                present_size += load.size
        return usual_size, present_size


class Forecast(NamedTuple):
    durations: DurationModel
    arrivals: Sequence[tuple[Resources, float]]  # the latest first, with how long ago; as many may follow

    @classmethod
    def blank(cls, now: float) -> Forecast:
        return cls(DurationModel(now, Observations(), {}, {}, {}), ())
