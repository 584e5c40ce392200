"""Plans for more shapes than an LP can take: a sample sets the prices, and nodes are loaded one by one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tidemill.planner.packing.columns import EPSILON, relax, solve_by_columns
from tidemill.planner.packing.loading import Floats, GreedyLoader, Ints, ProblemArrays
from tidemill.planner.packing.problem import PackingProblem, Plan

SAMPLED_SHAPES = 96
LAST_SHAPES = 64  # left to the LP, as the last nodes are the hardest to fill
WINDOW_SHAPES = 256
OFFERS_PER_JOB = 4
TRIES_PER_OFFER = 4  # half as many while there are MANY_SHAPES, as good fits are then easy to find
MANY_SHAPES = 2000
VALUE_NOISE = 0.1


def solve_by_sampling(problem: PackingProblem, wanted: list[int]) -> Plan:
    """Takes the dearest job that is left, and buys the best of several nodes that are loaded around it."""
    counts = np.array(wanted, dtype=np.int64)
    arrays, random = ProblemArrays(problem), np.random.default_rng(0)
    values, advice = _learn_from_sample(problem, arrays, counts, random)
    plan: Plan = []
    waiting = np.argsort(-values, kind="stable")
    while len(waiting) > LAST_SHAPES:
        anchor = int(waiting[0])
        picks = random.integers(len(waiting), size=WINDOW_SHAPES)
        shapes = np.unique(np.append(waiting[picks], anchor))
        alone = problem.alone(anchor)
        advised = np.unique([alone.offer_index, *advice[anchor]])
        tries = TRIES_PER_OFFER if len(waiting) < MANY_SHAPES else TRIES_PER_OFFER // 2
        offers = np.repeat(advised[arrays.suits(advised, np.array([anchor]))[:, 0]], tries)
        loader = GreedyLoader(arrays, offers, shapes, counts[shapes])
        loader.put(np.arange(len(offers)), np.full(len(offers), np.searchsorted(shapes, anchor)))
        noise = 1 + VALUE_NOISE * random.random((len(offers), len(shapes)))
        loader.load(values[shapes] * noise, np.full(len(offers), 0.5))
        worth = loader.taken @ values[shapes] / arrays.prices[offers]
        loaded = map(problem.pattern, loader.contents(np.argsort(-worth, kind="stable")[:4]))
        best = max(
            [alone, *filter(None, loaded)],
            key=lambda node: sum(values[shape] * jobs for shape, jobs in node.contents) / node.cost,
        )
        nodes = min(int(counts[shape]) // jobs for shape, jobs in best.contents)
        for shape, jobs in best.contents:
            counts[shape] -= jobs * nodes
        plan.append((best, nodes))
        # Sifting a long list takes a while, so it is done only every so many nodes.
        if len(plan) % (1 + len(waiting) // MANY_SHAPES * 8) == 0:
            waiting = waiting[counts[waiting] > 0]
        while len(waiting) and not counts[waiting[0]]:
            waiting = waiting[1:]
    return plan + (solve_by_columns(problem, counts.tolist()) if len(waiting) else [])


def _learn_from_sample(
    problem: PackingProblem, arrays: ProblemArrays, counts: Ints, random: np.random.Generator
) -> tuple[Floats, list[list[int]]]:
    """By shape: what a job is worth, and the offers that the LP chose for the likest shape of a sample."""
    fair = arrays.fair_prices()
    weights = np.sqrt(fair) * counts
    sample = np.sort(random.choice(len(counts), SAMPLED_SHAPES, replace=False, p=weights / weights.sum()))
    sizes = np.log1p(arrays.needs)
    nearest, distance = np.zeros(len(counts), dtype=np.int64), np.full(len(counts), np.inf)
    for position, shape in enumerate(sample):
        apart = ((sizes - sizes[:, shape, None]) ** 2).sum(axis=0)
        nearest[apart < distance] = position
        distance = np.minimum(distance, apart)
    nearest[sample] = np.arange(len(sample))
    standing_for = np.ceil(np.bincount(nearest, fair * counts) / fair[sample]).astype(np.int64)
    small = replace(problem, needs=[problem.needs[shape] for shape in sample])
    relaxation = relax(small, ProblemArrays(small), standing_for, random)
    use = np.zeros((len(sample), len(problem.offers)))
    for pattern, nodes in zip(relaxation.patterns, relaxation.nodes, strict=True):
        for position, jobs in pattern.contents:
            use[position, pattern.offer_index] += nodes * jobs
    use += EPSILON * use.sum(axis=0) / use.sum()  # then those that are most used for any shape
    advice = np.argsort(-use, axis=1, kind="stable")[:, :OFFERS_PER_JOB].tolist()
    markup = np.maximum(relaxation.values / fair[sample], EPSILON)
    return fair * markup[nearest], [advice[position] for position in nearest]
