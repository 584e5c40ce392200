"""How long jobs last, as a chance of ending for each band of age. Jobs that still run count too."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

# Bands of time that widen from 30 s to about seven weeks, for ages and for times from now alike.
EDGES_S = (0.0, *(30 * 2.5**band for band in range(14)))
WIDTHS_S = tuple(end - start for start, end in pairwise(EDGES_S))
MIDDLES_S = tuple(start + 0.42 * (end - start) for start, end in pairwise(EDGES_S))  # early: curves sag
BANDS = len(WIDTHS_S)
# Ages are rounded to steps, so that curves can be shared. The last is over a year.
_AGES_S = tuple(60 * (2 ** (step / 2) - 1) for step in range(40))
AGE_STEP_LIMITS_S = tuple(60 * (2 ** (step / 2 + 0.25) - 1) for step in range(39))

# Until jobs show otherwise, the longer one has run, the longer it is expected to go on.
_PRIOR_TAIL_INDEX, _PRIOR_SCALE_S = 1.2, 900.0
PRIOR_HAZARDS = tuple(_PRIOR_TAIL_INDEX / (middle + _PRIOR_SCALE_S) for middle in MIDDLES_S)

Curve = Sequence[float]  # the chance that something is over by the middle of each band
OVER: Curve = (1.0,) * BANDS


class LifeTable(NamedTuple):
    """By band of age: how many jobs ended in it, and how many seconds jobs spent in it."""

    endings: Sequence[float] = (0.0,) * BANDS
    exposures_s: Sequence[float] = (0.0,) * BANDS

    def with_ending(self, age_s: float, kept: float) -> LifeTable:
        """Only the bands that the job reached forget a little, so short jobs never wipe out long ones."""
        last = band_of(age_s)
        endings, exposures_s = list(self.endings), list(self.exposures_s)
        for band in range(last + 1):
            endings[band] *= kept
            exposures_s[band] = exposures_s[band] * kept + min(WIDTHS_S[band], age_s - EDGES_S[band])
        endings[last] += 1
        return LifeTable(endings, exposures_s)

    def with_running(self, ages_s: Iterable[tuple[float, int]]) -> LifeTable:
        exposures_s, jobs_in = list(self.exposures_s), [0] * BANDS
        for age_s, jobs in ages_s:
            band = band_of(age_s)
            exposures_s[band] += (age_s - EDGES_S[band]) * jobs
            jobs_in[band] += jobs
        older = 0
        for band in reversed(range(BANDS)):
            exposures_s[band] += older * WIDTHS_S[band]
            older += jobs_in[band]
        return LifeTable(self.endings, exposures_s)

    def hazards(self, prior: Sequence[float], prior_endings: float) -> list[float]:
        """Endings a second, by band. The prior weighs as much as that many endings in each."""
        return [
            (endings + prior_endings) / (exposure_s + prior_endings / hazard)
            for endings, exposure_s, hazard in zip(self.endings, self.exposures_s, prior, strict=True)
        ]


def band_of(age_s: float) -> int:
    return bisect_right(EDGES_S, age_s, 1, BANDS) - 1


def _place(age_s: float) -> tuple[int, float]:
    band = band_of(age_s)
    return band, age_s - EDGES_S[band]


_PLACES = [[_place(age_s + later_s) for later_s in (0.0, *MIDDLES_S)] for age_s in _AGES_S]


def ending_curve(hazards: Sequence[float], age_step: int) -> Curve:
    """For a job that has reached this step of age."""
    totals = [0.0, *accumulate(map(mul, hazards, WIDTHS_S))]
    (band, within_s), *later = _PLACES[age_step]
    so_far = totals[band] + hazards[band] * within_s
    return [1 - math.exp(so_far - totals[band] - hazards[band] * within_s) for band, within_s in later]


def both(one: Curve, other: Curve) -> Curve:
    return list(map(mul, one, other))


def expected_s(curve: Curve) -> float:
    seconds: float = EDGES_S[-1] - sum(map(mul, curve, WIDTHS_S))
    return seconds
