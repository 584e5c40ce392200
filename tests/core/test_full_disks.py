"""What the core does about results that wait, and about nodes that are full."""

from dataclasses import replace

import pytest

from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tidemill.common.outcome import Outcome
from tidemill.core import events
from tidemill.core.money import billing
from tidemill.core.step import Core
from tidemill.model.disks import DiskWaitKind
from tidemill.model.nodes import NodeState
from tidemill.model.policy import Budget, Limits
from tidemill.model.reasons import Why
from tidemill.model.resources import GIB

TOO_LARGE_BYTES = 1 << 60


def with_waiting_results(**settings):
    sim = Simulation(policy_of(**settings), ["c.small"])
    (job_id,) = sim.submit(job(100 * HOUR_S))
    sim.until_running()
    (slot,) = sim.state.jobs[job_id].slots
    agent = sim.instance_of(job_id).agent
    sim.run(10)
    agent.tell = lambda message: None  # as a link that does not pass the ending on
    agent.end(slot.key, Outcome.EXITED, 0)
    sim.tell(events.DiskWaitChanged(slot.node_id, slot.key, DiskWaitKind.RESULTS, TOO_LARGE_BYTES))
    return sim, job_id, slot


@pytest.mark.parametrize("release", ["room", "cancel"])
def test_a_machine_whose_results_wait_for_the_home_is_stopped_meanwhile(release):
    sim, job_id, slot = with_waiting_results(idle_timeout_s=60)
    sim.run(600)
    node = sim.state.nodes[slot.node_id]
    stopped_at = node.state_since
    sim.run(2 * HOUR_S)
    assert (node.state, node.state_since) == (NodeState.STOPPED, stopped_at)
    assert "the home's disk has no room" in sim.reason(job_id)

    if release == "room":
        sim.tell(events.DiskWaitChanged(slot.node_id, slot.key))
    else:
        sim.tell(events.CancelAsked([job_id], Why.CANCELLED(user="ada")))
    sim.run(600)
    assert (sim.job(job_id).state.value, sim.job(job_id).attempts) == ("succeeded", 1)


@pytest.mark.parametrize("before_s", [1, 600])
def test_a_new_controller_resumes_no_machine_whose_results_still_wait(before_s):
    sim, job_id, slot = with_waiting_results(idle_timeout_s=60)
    sim.run(before_s)
    sim.controller.crash(HOUR_S)
    sim.run(2 * HOUR_S)
    assert not sim.cloud.calls["start"]
    assert "the home's disk has no room" in sim.reason(job_id)

    sim.tell(events.DiskWaitChanged(slot.node_id, slot.key))
    assert sim.finish() == {"succeeded": 1}


@pytest.mark.parametrize("min_nodes", [0, 1])
def test_a_spent_budget_stops_the_machine_and_keeps_the_results_that_wait(min_nodes):
    budget = Budget(Limits(monthly_usd=0.02), on_exceed="stop")
    sim, job_id, slot = with_waiting_results(idle_timeout_s=HOUR_S, min_nodes=min_nodes, budget=budget)
    assert sim.run(HOUR_S, lambda: sim.state.spend.exhausted)
    sim.run(300)
    assert not sim.state.jobs[job_id].cancelling
    assert sim.state.nodes[slot.node_id].state is NodeState.STOPPED


def test_what_was_spent_is_known_before_any_step_can_be_committed():
    sim = Simulation(policy_of(), ["c.small"])
    sim.submit(job(600))
    sim.finish()
    now = sim.controller.now
    state = Core(sim.policy, now, 0, stored=sim.controller.store.load(now)).state
    assert billing.spent_usd(state, billing.FLEET)[1] == pytest.approx(sim.cloud.bill_usd(), rel=0.02)


def test_a_job_that_keeps_meeting_full_nodes_gets_one_to_itself_and_uses_no_retry():
    sim = Simulation(types=["c.small"])
    for offers in sim.controller.offers.values():
        offers[:] = [replace(o, capacity=o.capacity._replace(scratch_bytes=100 * GIB)) for o in offers]
    (job_id,) = sim.submit(job(HOUR_S))
    used = []
    for _ in range(2):
        sim.until_running()
        (slot,) = sim.state.jobs[job_id].slots
        used.append(slot.node_id)
        sim.instance_of(job_id).agent.end(slot.key, Outcome.NODE_FULL, 1)
        sim.run(1)
        assert "its node's disk was full" in sim.reason(job_id)
    sim.until_running()
    (slot,) = sim.state.jobs[job_id].slots
    node = sim.state.nodes[slot.node_id]

    assert len({*used, node.id}) == 3
    assert node.capacity.scratch_bytes > node.room.scratch_bytes == 0
    assert sim.finish() == {"succeeded": 1}


def test_a_job_that_booked_more_scratch_moves_from_a_booting_node_to_an_idle_one():
    sim = Simulation(types=["c.small"])
    for offers in sim.controller.offers.values():
        offers[:] = [replace(o, capacity=o.capacity._replace(scratch_bytes=100 * GIB)) for o in offers]
    other, job_id = sim.submit(job(HOUR_S, cpus=2), job(HOUR_S))
    for _ in range(2):
        sim.until_running(2)
        sim.instance_of(job_id).agent.end(sim.state.jobs[job_id].slots[0].key, Outcome.NODE_FULL, 1)
        sim.run(15)
    assert sim.state.nodes[sim.state.jobs[job_id].slots[0].node_id].is_booting
    sim.instance_of(other).agent.end(sim.state.jobs[other].slots[0].key, Outcome.EXITED, 0)
    sim.run(1)

    assert sim.instance_of(job_id) is sim.instance_of(other)
    assert sim.finish() == {"succeeded": 2}
