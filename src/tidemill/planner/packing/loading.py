"""Loads many candidate nodes at once, each greedily, with the jobs that are worth the most for their size."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tidemill.model.resources import MILLI, Resources
from tidemill.planner.fitting import MAX_JOBS_PER_NODE
from tidemill.planner.packing.problem import Contents, PackingProblem

Floats = NDArray[np.float64]  # amounts are whole numbers below 2**53, so their sums are exact
Ints = NDArray[np.int64]

MAX_LOADING_STEPS = 64
GPUS = 2  # the index of milligpus in Resources


def _gpu_kind(need: Resources) -> Resources:
    return Resources(gpu_model=need.gpu_model, gpu_memory_bytes=need.gpu_memory_bytes)


class ProblemArrays:
    """A problem's sizes as arrays, with resources along the first axis."""

    def __init__(self, problem: PackingProblem) -> None:
        self.needs: Floats = np.array([need[:4] for need in problem.needs], dtype=float).T.copy()
        self.capacities: Floats = np.array([o.capacity[:4] for o in problem.offers], dtype=float).T.copy()
        self.prices: Floats = np.array(problem.prices)
        self.used = [resource for resource in range(4) if self.needs[resource].any()]
        kinds: dict[Resources, int] = {}
        self._needed_kind = np.array(
            [kinds.setdefault(_gpu_kind(need), len(kinds)) for need in problem.needs]
        )
        self._has_kind = np.array([[o.capacity.has_gpus_for(kind) for kind in kinds] for o in problem.offers])

    def suits(self, offers: Ints, shapes: Ints) -> NDArray[np.bool_]:
        """By offer and shape: whether the offer holds one such job."""
        suits: NDArray[np.bool_] = self._has_kind[offers[:, None], self._needed_kind[shapes]]
        for resource in self.used:
            suits &= self.needs[resource, shapes] <= self.capacities[resource, offers, None]
        return suits

    def fair_prices(self) -> Floats:
        """By shape: the least that its largest share of any machine costs."""
        shapes = np.arange(self.needs.shape[1])
        fair = np.full(len(shapes), np.inf)
        for offer, price in enumerate(self.prices):
            share = (self.needs / np.maximum(self.capacities[:, offer, None], 1)).max(axis=0)
            cost = price * np.maximum(share, 1 / MAX_JOBS_PER_NODE)
            fair = np.where(self.suits(np.array([offer]), shapes)[0], np.minimum(fair, cost), fair)
        return fair


class GreedyLoader:
    """Rows are candidate nodes, and columns are the shapes that they may take."""

    def __init__(self, arrays: ProblemArrays, offers: Ints, shapes: Ints, counts: Ints) -> None:
        self.taken: Ints = np.zeros((len(offers), len(shapes)), dtype=np.int64)
        self._shapes = shapes
        self._used = arrays.used
        self._needs = arrays.needs[:, shapes]
        self._free = arrays.capacities[:, offers]
        self._left = arrays.suits(offers, shapes) * counts
        devices = self._free[GPUS] // MILLI
        self._devices = (np.arange(max(1, int(devices.max()))) < devices[:, None]) * float(MILLI)

    def put(self, rows: Ints, columns: Ints, part: Floats | float = 0.0) -> None:
        """Puts on each row this part of the jobs of its column that fit. One must fit, and is always put."""
        needs = self._needs[:, columns]
        room = self._free[:, rows]
        if GPUS in self._used:
            devices = self._devices[rows]
            fullest = np.where(devices >= needs[GPUS, :, None], devices, np.inf).argmin(axis=1)
            is_share = needs[GPUS] < MILLI
            is_whole = devices == MILLI
            each = np.arange(len(rows))
            room[GPUS] = np.where(is_share, devices[each, fullest], MILLI * is_whole.sum(axis=1))
        fit = np.where(needs > 0, room // np.maximum(needs, 1), MAX_JOBS_PER_NODE).min(axis=0)
        jobs = np.maximum(1, np.minimum(fit, self._left[rows, columns]) * part).astype(np.int64)
        self.taken[rows, columns] += jobs
        self._left[rows, columns] -= jobs
        self._free[:, rows] -= needs * jobs
        if GPUS in self._used:
            milligpus = needs[GPUS] * jobs
            devices[each, fullest] -= milligpus * is_share
            devices[is_whole & (is_whole.cumsum(axis=1) * MILLI <= (milligpus * ~is_share)[:, None])] = 0
            self._devices[rows] = devices

    def start_with(self, kept: Ints) -> None:
        """Begins each row with jobs that are known to fit on it together."""
        gpu_jobs = kept * (self._needs[GPUS] > 0)
        plain_jobs = kept - gpu_jobs
        self.taken += plain_jobs
        self._left -= plain_jobs
        self._free -= self._needs @ plain_jobs.T
        for _ in range(MAX_LOADING_STEPS):
            wanted = (gpu_jobs > 0) & (self._needs[GPUS] <= self._largest_gpu_need()[:, None])
            rows = np.flatnonzero(wanted.any(axis=1))
            if not len(rows):
                break
            columns = wanted[rows].argmax(axis=1)
            self.put(rows, columns)
            gpu_jobs[rows, columns] -= 1

    def load(self, values: Floats, step_parts: Floats) -> None:
        """Fills every row. `values` are by row and column; `step_parts` is the `part` that each step puts."""
        rows = np.arange(len(self.taken))
        values = values.astype(np.float32)
        for step in range(MAX_LOADING_STEPS):
            fits = self._left[rows] > 0
            bulk = np.full(fits.shape, 1e-12, dtype=np.float32)
            for resource in self._used:
                free, needs = self._free[resource, rows], self._needs[resource]
                largest = self._largest_gpu_need()[rows] if resource == GPUS else free
                fits &= needs <= largest[:, None]
                # Squares of the shares of what is free steer towards using up all resources together.
                bulk += np.outer(
                    (np.maximum(free, 1) ** -2).astype(np.float32), (needs**2).astype(np.float32)
                )
            scores = values[rows] * fits / np.sqrt(bulk)
            columns = scores.argmax(axis=1)
            going = scores[np.arange(len(rows)), columns] > 0
            rows, columns = rows[going], columns[going]
            if not len(rows):
                break
            self.put(rows, columns, step_parts[rows] if step < MAX_LOADING_STEPS // 4 else 1.0)

    def contents(self, rows: Ints) -> list[Contents]:
        taken = self.taken[rows]
        positions, columns = taken.nonzero()
        pairs = list(zip(self._shapes[columns].tolist(), taken[positions, columns].tolist(), strict=True))
        ends = np.bincount(positions, minlength=len(rows)).cumsum().tolist()
        return [tuple(pairs[start:end]) for start, end in pairwise([0, *ends])]

    def _largest_gpu_need(self) -> Floats:
        whole = MILLI * (self._devices == MILLI).sum(axis=1)
        largest: Floats = np.maximum(whole, self._devices.max(axis=1))
        return largest
