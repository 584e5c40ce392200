"""What the members of an array share is worked out once, and never outlives a change."""

import pytest

from tests.simulation.harness import Simulation, job, policy_of, pool_policy
from tidemill.controller.agents.starts import MAX_SHARED_AGE_S
from tidemill.core import events
from tidemill.providers.local.definition import LOCAL


@pytest.fixture
def sim():
    return Simulation(policy_of(pool_policy("here", LOCAL, LOCAL, max_nodes=1)))


def secrets_of_starts(sim, seconds, change):
    """Of two members that run in turn. The secret is replaced once the first has started."""
    database, seen = sim.controller.store.database, []

    def keep(value):
        sealed = sim.controller.stepper.context.identity.seal({"TOKEN": value})
        database.write("UPDATE submissions SET sealed_secrets = ?", [sealed])

    def on_spawn(instance, start, check=sim.host.on_spawn):
        check(instance, start)
        seen.append(start.secrets["TOKEN"])

    sim.host.on_spawn = on_spawn
    sim.submit(job(seconds, array=2, max_parallel=1, secrets=("TOKEN",)))
    keep("old")
    assert sim.run(60, lambda: seen)
    keep("new")
    change()
    assert sim.run(60, lambda: len(seen) == 2)
    return seen


def test_members_in_quick_succession_share_one_reading(sim):
    assert secrets_of_starts(sim, 0.1, lambda: None) == ["old", "old"]


def test_it_is_read_again_after_a_users_request(sim):
    assert secrets_of_starts(sim, 0.1, lambda: sim.tell(events.CostAsked())) == ["old", "new"]


def test_it_is_read_again_after_a_while(sim):
    assert secrets_of_starts(sim, MAX_SHARED_AGE_S, lambda: None) == ["old", "new"]
