"""`Core.validate()` names each index, total and record that was left wrong."""

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import Simulation, job, policy_of
from tidemill.core.effects import STOP
from tidemill.core.step import Step
from tidemill.core.timers import Timer
from tidemill.model.changes import Changes
from tidemill.model.nodes import ObservedPower, WantedPower
from tidemill.model.policy import Budget, Limits

NO_CHANGE = Step(Changes(), [], None)
BUSY, IDLE = "node-1", "node-2"
DAMAGE = {
    "the nodes of pool": lambda state: state.pools["pool"].nodes.pop(BUSY),
    "the open nodes of pool": lambda state: state.pools["pool"].open.pop(IDLE),
    "the boots of pool": lambda state: state.pools["pool"].starting.update(state.nodes),
    "the held nodes": lambda state: state.nodes.held.update(x={0: state.nodes[IDLE]}),
    "the node count of 'pool'": lambda state: state.nodes.counts.update(["pool"]),
    "the slots on nodes": lambda state: setattr(state.jobs["1"].slots[0], "node_id", IDLE),
    f"the free room of {IDLE}": lambda state: setattr(state.nodes[IDLE].room, "millicpus", 1),
    f"{IDLE} waits with no timer": lambda state: state.timers.clear(Timer.NODE, IDLE),
    "a timer would never fire": lambda state: state.timers._heap.clear(),
    f"the machines of {SITE}": lambda state: state.sites[SITE].nodes.popitem(),
    "the quota in use": lambda state: state.sites[SITE].used_millicpus.clear(),
    "a needless.*stop": lambda state: state.sites[SITE].calls[STOP].waiting.update({"i-1": None}),
    "no listing of": lambda state: state.timers.clear(Timer.SITE, SITE),
    "a pause has no timer": lambda state: setattr(state.pools["pool"], "paused_until", 1e10),
    f"the shares of {BUSY}": lambda state: setattr(state.nodes[BUSY], "busy_share", 1),
    "the commitment": lambda state: setattr(state.spend, "committed_hourly_usd", 0.0),
    "the hourly rate of ''": lambda state: state.spend.rates.pop(""),
    f"the state of {IDLE}": lambda state: setattr(state.nodes[IDLE], "wanted", WantedPower.TERMINATED),
    f"the link of {IDLE}": lambda state: setattr(state.nodes[IDLE], "observed", ObservedPower.STOPPED),
    f"the call for {IDLE}": lambda state: setattr(state.nodes[IDLE], "needed_call", STOP),
    "the launches of": lambda state: state.sites[SITE].launches.update(unknown=None),
    "the hourly rate of 'ada'": lambda state: state.spend.rates.pop("ada"),
    "no closing of the ledger": lambda state: state.timers.clear(Timer.LEDGER, ""),
    f"{IDLE} is not saved.*address": lambda state: setattr(state.nodes[IDLE], "address", "elsewhere"),
    "1 is not saved.*failures": lambda state: setattr(state.jobs["1"], "failures", 1),
    "1 is not saved.*slots": lambda state: setattr(state.jobs["1"].slots[0], "waiting_bytes", 1),
}


@pytest.fixture
def core():
    """With one busy node and one idle one."""
    sim = Simulation(policy_of(budget=Budget(per_user=Limits(hourly_usd=9))), ["c.small"])
    sim.submit(job(3000, cpus=2), job(10, cpus=2))
    assert sim.run(600, lambda: sim.states()["succeeded"])
    return sim.controller.core


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(core, message):
    core.validate(NO_CHANGE)
    DAMAGE[message](core.state)
    with pytest.raises(AssertionError, match=message):
        core.validate(NO_CHANGE)


def test_a_change_that_is_marked_for_saving_passes(core):
    node = core.state.nodes[IDLE]
    node.address = "elsewhere"
    core.validate(Step(Changes(nodes={IDLE: node}), [], None))
    core.validate(NO_CHANGE)
