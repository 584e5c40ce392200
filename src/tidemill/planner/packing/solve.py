"""Picks the method that suits a problem's size. Small problems never import numpy or the LP solver."""

from __future__ import annotations

from tidemill.planner.packing.exact import is_tiny, solve_one_shape, solve_tiny
from tidemill.planner.packing.problem import PackingProblem, Plan

MAX_LP_SHAPES = 200


def solve(problem: PackingProblem, counts: list[int]) -> Plan:
    if len(counts) == 1:
        return solve_one_shape(problem, 0, counts[0])
    if is_tiny(counts):
        return solve_tiny(problem, counts)
    if len(counts) <= MAX_LP_SHAPES:
        from tidemill.planner.packing.columns import solve_by_columns

        return solve_by_columns(problem, counts)
    from tidemill.planner.packing.sampling import solve_by_sampling

    return solve_by_sampling(problem, counts)
