"""What the core does about results that wait, and about nodes that are full."""

from dataclasses import replace

import pytest

from tests.simulation.world import HOUR_S, World, job, policy_of
from tidemill.core import events
from tidemill.core.money import billing
from tidemill.core.step import Core
from tidemill.model.disks import Waiting
from tidemill.model.nodes import NodeState
from tidemill.model.policy import Budget, Limits
from tidemill.model.resources import GIB
from tidemill.protocol import outcomes
from tidemill.protocol.messages import Key

TOO_LARGE_BYTES = 1 << 60


def with_waiting_results(**settings):
    world = World(policy_of(**settings), ["c.small"])
    (job_id,) = world.submit(job(100 * HOUR_S))
    world.until_running()
    (slot,) = world.state.jobs[job_id].slots
    agent = world.instance_of(job_id).agent
    world.run(10)
    agent.tell = lambda message: None  # as a link that does not pass the ending on
    agent.end(Key(*slot.key), outcomes.EXITED, 0)
    world.tell(events.DiskWaitChanged(slot.node_id, slot.key, Waiting.RESULTS, TOO_LARGE_BYTES))
    return world, job_id, slot


@pytest.mark.parametrize("release", ["room", "cancel"])
def test_a_machine_whose_results_wait_for_the_home_is_stopped_meanwhile(release):
    world, job_id, slot = with_waiting_results(idle_timeout_s=60)
    world.run(600)
    node = world.state.nodes[slot.node_id]
    stopped_at = node.state_since
    world.run(2 * HOUR_S)
    assert (node.state, node.state_since) == (NodeState.STOPPED, stopped_at)
    assert "the home's disk has no room" in world.reason(job_id)

    if release == "room":
        world.tell(events.DiskWaitChanged(slot.node_id, slot.key))
    else:
        world.tell(events.CancelAsked([job_id], "it was cancelled"))
    world.run(600)
    assert (world.job(job_id).state.value, world.job(job_id).attempts) == ("succeeded", 1)


@pytest.mark.parametrize("before_s", [1, 600])
def test_a_new_controller_resumes_no_machine_whose_results_still_wait(before_s):
    world, job_id, slot = with_waiting_results(idle_timeout_s=60)
    world.run(before_s)
    world.shell.crash(HOUR_S)
    world.run(2 * HOUR_S)
    assert not world.cloud.calls["start"]
    assert "the home's disk has no room" in world.reason(job_id)

    world.tell(events.DiskWaitChanged(slot.node_id, slot.key))
    assert world.finish() == {"succeeded": 1}


@pytest.mark.parametrize("min_nodes", [0, 1])
def test_a_spent_budget_stops_the_machine_and_keeps_the_results_that_wait(min_nodes):
    budget = Budget(Limits(monthly_usd=0.02), on_exceed="stop")
    world, job_id, slot = with_waiting_results(idle_timeout_s=HOUR_S, min_nodes=min_nodes, budget=budget)
    assert world.run(HOUR_S, lambda: world.state.spend.exhausted)
    world.run(300)
    assert not world.state.jobs[job_id].cancelling
    assert world.state.nodes[slot.node_id].state is NodeState.STOPPED


def test_what_was_spent_is_known_before_any_step_can_be_committed():
    world = World(policy_of(), ["c.small"])
    world.submit(job(600))
    world.finish()
    now = world.shell.now
    state = Core(world.policy, now, 0, stored=world.shell.store.load(now)).state
    assert billing.spent_usd(state, billing.FLEET)[1] == pytest.approx(world.cloud.bill_usd(), rel=0.02)


def test_a_job_that_keeps_meeting_full_nodes_gets_one_to_itself_and_uses_no_retry():
    world = World(types=["c.small"])
    for offers in world.shell.offers.values():
        offers[:] = [replace(o, capacity=o.capacity._replace(scratch_bytes=100 * GIB)) for o in offers]
    (job_id,) = world.submit(job(HOUR_S))
    used = []
    for _ in range(2):
        world.until_running()
        (slot,) = world.state.jobs[job_id].slots
        used.append(slot.node_id)
        world.instance_of(job_id).agent.end(Key(*slot.key), outcomes.NODE_FULL, 1)
        world.run(1)
        assert "its node's disk was full" in world.reason(job_id)
    world.until_running()
    (slot,) = world.state.jobs[job_id].slots
    node = world.state.nodes[slot.node_id]

    assert len({*used, node.id}) == 3
    assert node.capacity.scratch_bytes > node.room.scratch_bytes == 0
    assert world.finish() == {"succeeded": 1}
