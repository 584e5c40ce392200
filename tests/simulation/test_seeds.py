"""The real controller under seeded faults. docs/internals/simulation.md lists the faults and the rules."""

import pytest

from tests.simulation.seeded.run import SeededRun

SEEDS, QUICK_SEEDS = 200, 100
SEEDS_PER_TEST = 20


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(first, marks=[pytest.mark.slow] * (first >= QUICK_SEEDS))
        for first in range(0, SEEDS, SEEDS_PER_TEST)
    ],
)
def test_every_rule_holds(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        print(f"replay with: python -m tests.simulation {seed}")
        SeededRun(seed).run()


def test_a_seed_replays_exactly():
    first, again, other = (SeededRun(seed).run().trace.digest() for seed in (7, 7, 8))
    assert first == again != other
