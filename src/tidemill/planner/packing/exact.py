"""Optimal plans for a few jobs, or for any number of one shape, in plain Python."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from tidemill.planner.fitting import copies_on
from tidemill.planner.packing.problem import PackingProblem, Pattern, Plan

MAX_SPLITS = 2500  # the ways to take a part of a part of the jobs: seven different jobs have 2,187
MAX_REMAINDER_JOBS = 600


def is_tiny(counts: Sequence[int]) -> bool:
    splits = 1
    for count in counts:
        splits *= (count + 1) * (count + 2) // 2
        if splits > MAX_SPLITS:
            return False
    return True


def solve_tiny(problem: PackingProblem, counts: Sequence[int]) -> Plan:
    """Tries every way to split the jobs. A set of jobs is a number, with one digit for each shape."""
    shapes = [shape for shape, count in enumerate(counts) if count]
    digits = [range(counts[shape] + 1) for shape in shapes]
    places = [math.prod(map(len, digits[position + 1 :])) for position in range(len(shapes))]
    one_node: list[Pattern | None] = []
    costs: list[float] = []
    first_node: list[int] = []
    for number, jobs in enumerate(itertools.product(*digits)):
        one_node.append(problem.pattern(tuple(item for item in zip(shapes, jobs, strict=True) if item[1])))
        parts = [0]
        for count, place in zip(jobs, places, strict=True):
            if count:  # some node has a job of the first shape, so only those parts need trying
                least = 1 if parts == [0] else 0
                parts = [part + taken * place for part in parts for taken in range(least, count + 1)]
        options = ((node.cost + costs[number - part], part) for part in parts if (node := one_node[part]))
        cost, part = min(options, default=(0.0, 0))
        costs.append(cost)
        first_node.append(part)
    nodes: Counter[Pattern] = Counter()
    number = len(costs) - 1
    while node := one_node[first_node[number]]:
        nodes[node] += 1
        number -= first_node[number]
    return list(nodes.items())


def full_nodes(problem: PackingProblem, shape: int, count: int) -> list[Pattern]:
    """Each offer with as many of the jobs as it holds, by rising size."""
    sizes = {min(count, copies_on(offer.capacity, problem.needs[shape])) for offer in problem.offers}
    patterns = (problem.pattern(((shape, size),)) for size in sorted(sizes | {1}) if size)
    return [pattern for pattern in patterns if pattern]


def solve_one_shape(problem: PackingProblem, shape: int, count: int) -> Plan:
    """The bulk goes on the node of the best unit price, and the remainder is split in the best way."""
    if count == 1:
        return [(problem.alone(shape), 1)]
    options = {pattern.contents[0][1]: pattern for pattern in full_nodes(problem, shape, count)}
    bulk_size = min(options, key=lambda size: options[size].cost / size)
    bulk_nodes = max(0, count - min(MAX_REMAINDER_JOBS, 4 * bulk_size)) // bulk_size
    nodes = Counter({options[bulk_size]: bulk_nodes})
    left = count - bulk_nodes * bulk_size
    best: list[tuple[float, int]] = [(0.0, 0)]  # by jobs: the cost, and the size of one of the nodes
    for jobs in range(1, left + 1):
        best.append(min((node.cost + best[max(0, jobs - size)][0], size) for size, node in options.items()))
    while left:
        size = min(left, best[left][1])
        node = problem.pattern(((shape, size),))
        assert node is not None
        nodes[node] += 1
        left -= size
    return list((+nodes).items())
