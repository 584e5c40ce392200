"""Column generation: an LP mixes node patterns, and its prices say which new patterns are worth adding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import highspy
import numpy as np

from tidemill.planner.packing.exact import full_nodes, is_tiny, solve_tiny
from tidemill.planner.packing.loading import Floats, GreedyLoader, Ints, ProblemArrays
from tidemill.planner.packing.problem import Contents, PackingProblem, Pattern, Plan

# All effort is counted in rounds and never in time, so that the same input gives the same plan.
MAX_FIRST_ROUNDS = 16
MAX_LATER_ROUNDS = 1
STALLED_ROUNDS = 3
STALLED_GAIN = 5e-4  # of the whole plan's cost, over those rounds
CANDIDATES_PER_SHAPE = 2
MIN_CANDIDATES, MAX_CANDIDATES = 96, 320
MIN_NEW_PATTERNS, NEW_PATTERNS_PER_SHAPE = 24, 2
SPARE_PATTERNS_PER_SHAPE = 4
ROUNDED_UP_PART = 0.3  # of the fractional nodes, in one step
VALUE_NOISE = 0.3
PRICE_SMOOTHING = 0.75  # the LP's prices swing widely, so the search follows a moving average of them
EPSILON = 1e-6


class LpRelaxation:
    """The cheapest fractional mix of the known patterns that covers the jobs."""

    def __init__(
        self, problem: PackingProblem, arrays: ProblemArrays, counts: Ints, known: Iterable[Contents] = ()
    ) -> None:
        self.patterns: list[Pattern] = []
        self._problem, self._arrays, self._counts = problem, arrays, counts
        self._shapes = np.flatnonzero(counts)
        self._row_of = {shape: row for row, shape in enumerate(self._shapes.tolist())}
        self._suits = arrays.suits(np.arange(len(problem.offers)), self._shapes)
        self._seen: set[Contents] = set()
        # It keeps the LP well scaled.
        self._scale = max(problem.alone(shape).cost for shape in self._row_of) / 100
        self._lp = highspy.Highs()  # type: ignore[no-untyped-call]
        for option, value in (("output_flag", False), ("presolve", "off"), ("simplex_strategy", 4)):
            self._lp.setOptionValue(option, value)
        rows, nothing = len(self._shapes), np.zeros(0, dtype=np.int32)
        wanted = counts[self._shapes].astype(float)
        self._lp.addRows(rows, wanted, np.full(rows, np.inf), 0, nothing, nothing, np.zeros(0))
        self._add([*(((shape, 1),) for shape in self._row_of), *known])
        self._solve()

    def improve(self, rounds: int, random: np.random.Generator, guess: Floats | None = None) -> None:
        """`guess` is, by shape, about what a job is worth."""
        costs, guide = [self.cost], self.values if guess is None else guess[self._shapes]
        for _ in range(rounds):
            if self._add(self._promising(guide, random)):
                self._solve()
            guide = PRICE_SMOOTHING * guide + (1 - PRICE_SMOOTHING) * self.values
            costs.append(self.cost)
            gain = costs[max(0, len(costs) - 1 - STALLED_ROUNDS)] - self.cost
            if len(costs) > STALLED_ROUNDS and gain < STALLED_GAIN * self.cost:
                break

    def best_patterns(self) -> list[Pattern]:
        """Those in use, most used first, and then those that come closest."""
        order = np.lexsort((self._reduced_costs, -self.nodes))
        return [self.patterns[index] for index in order[: SPARE_PATTERNS_PER_SHAPE * len(self._shapes)]]

    def _solve(self) -> None:
        self._lp.run()
        solution = self._lp.getSolution()
        self.nodes: Floats = np.array(solution.col_value)
        self.values: Floats = np.maximum(np.array(solution.row_dual), 0) * self._scale
        self.cost: float = self._lp.getObjectiveValue() * self._scale
        self._reduced_costs = np.array(solution.col_dual)

    def _add(self, candidates: Iterable[Contents]) -> bool:
        costs: list[float] = []
        starts: list[int] = []
        rows: list[int] = []
        jobs: list[int] = []
        for contents in candidates:
            if contents not in self._seen and (pattern := self._problem.pattern(contents)):
                self._seen.add(contents)
                self.patterns.append(pattern)
                costs.append(pattern.cost / self._scale)
                starts.append(len(rows))
                rows += [self._row_of[shape] for shape, _ in contents]
                jobs += [count for _, count in contents]
        if costs:
            least, most = np.zeros(len(costs)), np.full(len(costs), np.inf)
            places = np.array(starts, np.int32), np.array(rows, np.int32)
            self._lp.addCols(
                len(costs), np.array(costs), least, most, len(rows), *places, np.array(jobs, float)
            )
        return bool(costs)

    def _promising(self, guide: Floats, random: np.random.Generator) -> list[Contents]:
        """Patterns whose jobs are worth more than their node costs."""
        shapes = len(self._shapes)
        rows = min(MAX_CANDIDATES, max(MIN_CANDIDATES, CANDIDATES_PER_SHAPE * shapes))
        varied_offers, varied = self._variations(rows // 2, random)
        fresh_offers, fresh = self._fresh_starts(rows // 2, random)
        offers = np.concatenate([varied_offers, fresh_offers])
        loader = GreedyLoader(self._arrays, offers, self._shapes, self._counts[self._shapes])
        loader.start_with(np.concatenate([varied, fresh]))
        noise = VALUE_NOISE * random.random((len(offers), 1)) * random.random((len(offers), shapes))
        loader.load(guide * (1 + noise), random.choice([0.3, 0.6, 1.0], len(offers)))
        worth = loader.taken @ self.values / self._arrays.prices[offers]
        order = np.argsort(-worth, kind="stable")
        found, values = [], dict(zip(self._row_of, self.values.tolist(), strict=True))
        for contents in dict.fromkeys(loader.contents(order[worth[order] > 1 + EPSILON])):
            pattern = self._problem.pattern(contents)
            value = sum(values[shape] * jobs for shape, jobs in contents)
            if pattern and value > pattern.cost * (1 + EPSILON):
                found.append(contents)
                if len(found) >= max(MIN_NEW_PATTERNS, NEW_PATTERNS_PER_SHAPE * shapes):
                    break
        return found

    def _variations(self, rows: int, random: np.random.Generator) -> tuple[Ints, Ints]:
        """Patterns in use, each with some of its jobs taken off."""
        used = [self.patterns[index] for index in np.flatnonzero(self.nodes > EPSILON)]
        jobs = np.zeros((len(used), len(self._shapes)), dtype=np.int64)
        for row, pattern in enumerate(used):
            for shape, count in pattern.contents:
                jobs[row, self._row_of[shape]] = count
        picks = random.integers(len(used), size=rows)
        kept = jobs[picks]
        present = kept.nonzero()
        kept[present] = random.binomial(kept[present], random.uniform(0.4, 0.9, rows)[present[0]])
        return np.array([pattern.offer_index for pattern in used])[picks], kept

    def _fresh_starts(self, rows: int, random: np.random.Generator) -> tuple[Ints, Ints]:
        """One job each, on an offer that holds it; offers that could be worth their price come up most."""
        arrays = self._arrays
        share = sum(
            arrays.needs[resource, self._shapes] / np.maximum(arrays.capacities[resource, :, None], 1)
            for resource in arrays.used
        )
        potential = (self._suits * self.values / np.maximum(share, EPSILON)).max(axis=1) / arrays.prices
        weights = (potential / max(potential.max(), EPSILON)) ** 3 + EPSILON
        columns = random.integers(len(self._shapes), size=rows)
        odds = (self._suits[:, columns].T * weights).cumsum(axis=1)
        offers = (odds > random.random((rows, 1)) * odds[:, -1:]).argmax(axis=1)
        kept = np.zeros((rows, len(self._shapes)), dtype=np.int64)
        kept[np.arange(rows), columns] = 1
        return offers, kept


def relax(
    problem: PackingProblem, arrays: ProblemArrays, counts: Ints, random: np.random.Generator
) -> LpRelaxation:
    known = []
    for shape in np.flatnonzero(counts).tolist():
        options = full_nodes(problem, shape, int(counts[shape]))
        known.append(min(options, key=lambda pattern: pattern.cost / pattern.contents[0][1]).contents)
    relaxation = LpRelaxation(problem, arrays, counts, known)
    relaxation.improve(MAX_FIRST_ROUNDS, random, arrays.fair_prices())
    return relaxation


def solve_by_columns(problem: PackingProblem, wanted: Sequence[int]) -> Plan:
    """Buys the whole nodes of the LP's answer, and solves again for the jobs that are left."""
    counts = np.array(wanted, dtype=np.int64)
    arrays, random = ProblemArrays(problem), np.random.default_rng(0)
    relaxation = relax(problem, arrays, counts, random)
    plan: Plan = []
    while True:  # every pass places at least one job
        plan += _round(relaxation, counts)
        left = counts.tolist()
        if is_tiny(left):
            return plan + solve_tiny(problem, left)
        trimmed = (
            tuple((shape, min(jobs, left[shape])) for shape, jobs in pattern.contents if left[shape])
            for pattern in relaxation.best_patterns()
        )
        relaxation = LpRelaxation(problem, arrays, counts, trimmed)
        relaxation.improve(MAX_LATER_ROUNDS, random)


def _round(relaxation: LpRelaxation, counts: Ints) -> Plan:
    """Takes off `counts` the whole nodes of the mix or, if it has none, those that are nearest to whole."""
    nodes = relaxation.nodes
    order = np.argsort(-nodes, kind="stable")
    whole = int((nodes >= 1 - EPSILON).sum())
    plan = []
    for index in order[: whole or max(1, int(nodes.sum() * ROUNDED_UP_PART))]:
        pattern = relaxation.patterns[index]
        available = min(int(counts[shape]) // jobs for shape, jobs in pattern.contents)
        if bought := min(available, max(1, int(nodes[index] + EPSILON))):
            plan.append((pattern, bought))
            for shape, jobs in pattern.contents:
                counts[shape] -= jobs * bought
    return plan
