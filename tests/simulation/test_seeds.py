"""The real controller under seeded faults. docs/internals/simulation.md lists the faults and the rules."""

import pytest

from tests.simulation.seeded.run import SeededRun

SEEDS = 200
SEEDS_PER_TEST = 20


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_every_rule_holds(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        print(f"replay with: python -m tests.simulation {seed}")
        SeededRun(seed).run()


def test_a_seed_replays_exactly():
    assert (
        SeededRun(7).run().trace.digest()
        == SeededRun(7).run().trace.digest()
        != SeededRun(8).run().trace.digest()
    )
