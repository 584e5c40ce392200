"""The real core and store under seeded faults. See storm.py for the faults, and world.py for the checks."""

import dataclasses
import itertools

import pytest

from tests.simulation.cloud import SimulatedCloud
from tests.simulation.storm import Storm
from tidemill.core import attempts, listing
from tidemill.core.effects import StartAttempt
from tidemill.model.machines import MachineState

SEEDS = 200
SEEDS_PER_TEST = 20


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_nothing_leaks_and_nothing_is_lost(first):
    for seed in range(first, first + SEEDS_PER_TEST):
        print(f"replay with: python -m tests.simulation.storm {seed}")
        Storm(seed).run()


def test_a_seed_replays_exactly():
    assert Storm(7).run().trace.digest() == Storm(7).run().trace.digest() != Storm(8).run().trace.digest()


def storms_fail_with(message):
    with pytest.raises(AssertionError, match=message):
        for seed in range(SEEDS):
            Storm(seed).run(calm_s=86400)


def test_without_the_stored_token_it_fails(monkeypatch):
    numbers = itertools.count()
    launch = SimulatedCloud.launch

    def with_a_new_token(cloud, parameters):
        order = dataclasses.replace(cloud._orders[parameters["token"]], token=next(numbers))
        return launch(cloud, cloud.prepare(None, order))

    monkeypatch.setattr(SimulatedCloud, "launch", with_a_new_token)
    storms_fail_with("MAX_NODES|HOURLY_BUDGET")


def test_without_the_sweep_it_fails(monkeypatch):
    monkeypatch.setattr(listing, "sweep_orphans", lambda state, site, strangers: None)
    storms_fail_with("COMES_TO_REST")


def test_believing_a_machine_gone_too_early_fails(monkeypatch):
    observe = listing._observe_ending

    def hasty(state, node, machine):
        observe(state, node, type(machine)(machine.instance_id, MachineState.TERMINATED))

    monkeypatch.setattr(listing, "_observe_ending", hasty)
    storms_fail_with("GONE_MEANS_GONE")


def test_without_repeating_lost_starts_it_fails(monkeypatch):
    catch_up = attempts.catch_up

    def without_starts(state, node, event):
        count = len(state.effects)
        catch_up(state, node, event)
        state.effects[count:] = [each for each in state.effects[count:] if not isinstance(each, StartAttempt)]

    monkeypatch.setattr(attempts, "catch_up", without_starts)
    storms_fail_with("COMES_TO_REST")
