"""What one pool remembers of its jobs: when they came, and how long those that have ended took."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from tidemill.model.resources import Resources
from tidemill.planner.forecast import (
    AVERAGING_S,
    DurationModel,
    Forecast,
    Observations,
    RunningSize,
    Spread,
    size_class,
    size_of,
)

MAX_SHAPES = 1024
RECENT_ARRIVALS = 16
COHORT_S = 120.0  # jobs of one shape that are placed within one such span are taken to be related
# What is kept of the past at each ending: a shape follows its last 50 jobs or so, and the pool its last 500.
SHAPE_KEPT, POOL_KEPT = 0.98, 0.998
# The model is fitted again after this long, or after this many changes and an eighth of the running jobs.
FRESH_S, FRESH_CHANGES = 7200.0, 12
# Among unrelated jobs, the longest is about 1 + this x ln(jobs) times the mean.
_UNRELATED_SPREAD = 0.8


@dataclass(slots=True)
class _Cohort:
    jobs: int = 0
    present: int = 0
    total_s: float = 0.0
    longest_s: float = 0.0


class History:
    """Tell it of every job that gets a place and of every job that leaves one. Its size is bounded."""

    def __init__(self) -> None:
        self._pool = Observations()
        self._shapes: dict[Resources, Observations] = {}  # least lately used first
        self._running: dict[tuple[Resources, float], int] = {}
        self._cohorts: dict[tuple[Resources, float], _Cohort] = {}
        self._loads: dict[tuple[bool, int], RunningSize] = {}
        self._recent: deque[tuple[Resources, float]] = deque(maxlen=RECENT_ARRIVALS)
        self._durations: DurationModel | None = None
        self._changes = 0

    def placed(self, need: Resources, now: float) -> None:
        self.moved(need, now, now)
        # Jobs that come together are packed together anyway, so they count as one arrival.
        if not self._recent or self._recent[0][1] != now:
            self._recent.appendleft((need, now))

    def moved(self, need: Resources, since: float, now: float) -> None:
        """A job that was placed at `since` has got another place. That is no arrival."""
        self._running[need, since] = self._running.get((need, since), 0) + 1
        cohort = self._cohorts.setdefault((need, since // COHORT_S), _Cohort())
        cohort.jobs += 1
        cohort.present += 1
        self._change_load(need, +1, now)

    def left(self, need: Resources, since: float, now: float, *, ended: bool) -> None:
        """`since` is when it was placed. One that was moved or interrupted has not `ended`."""
        if (jobs := self._running.pop((need, since)) - 1) > 0:
            self._running[need, since] = jobs
        self._change_load(need, -1, now)
        age_s, cohort = max(0.0, now - since), self._cohorts[need, since // COHORT_S]
        cohort.present -= 1
        if not cohort.present:
            del self._cohorts[need, since // COHORT_S]
        if not ended:
            cohort.jobs -= 1
            return
        cohort.total_s += age_s
        cohort.longest_s = max(cohort.longest_s, age_s)
        if not self._shapes:
            self._durations = None  # the first ending changes how nodes are bought
        self._shapes[need] = _learn(self._shapes.pop(need, Observations()), age_s, cohort, SHAPE_KEPT)
        self._pool = _learn(self._pool, age_s, cohort, POOL_KEPT)
        if len(self._shapes) > MAX_SHAPES:
            del self._shapes[next(iter(self._shapes))]

    def forecast(self, now: float) -> Forecast:
        """It does not change with the history, so another thread may use it."""
        durations = self._durations
        if (
            durations is None
            or not 0 <= now - durations.now <= FRESH_S
            or self._changes > FRESH_CHANGES + len(self._running) / 8
        ):
            loads = {key: _aged(load, now) for key, load in self._loads.items()}
            durations = self._durations = DurationModel(
                now, self._pool, dict(self._shapes), self._running, loads
            )
            self._changes = 0
        return Forecast(durations, tuple((need, now - at) for need, at in self._recent if at < now))

    def _change_load(self, need: Resources, jobs: int, now: float) -> None:
        key = size_class(need)
        load = _aged(self._loads.get(key) or RunningSize(0.0, (0.0,) * len(AVERAGING_S), now), now)
        self._loads[key] = RunningSize(max(0.0, load.size + jobs * size_of(need)), load.averages, now)
        self._changes += 1


def _aged(load: RunningSize, now: float) -> RunningSize:
    if now <= load.at:
        return load
    pairs = zip(load.averages, AVERAGING_S, strict=True)
    averages = [load.size + (mean - load.size) * math.exp((load.at - now) / span_s) for mean, span_s in pairs]
    return RunningSize(load.size, averages, now)


def _learn(observations: Observations, age_s: float, cohort: _Cohort, kept: float) -> Observations:
    life_table = observations.life_table.with_ending(age_s, kept)
    if cohort.present or cohort.jobs < 2:
        return Observations(life_table, observations.spread)
    seen = math.log((cohort.longest_s + COHORT_S) / (cohort.total_s / cohort.jobs + COHORT_S))
    unrelated = math.log(1 + _UNRELATED_SPREAD * math.log(cohort.jobs))
    former = observations.spread
    return Observations(
        life_table, Spread(former.seen * SHAPE_KEPT + seen, former.unrelated * SHAPE_KEPT + unrelated)
    )
