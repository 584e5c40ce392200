"""The controller dies after the world has changed, and before it can record that."""

import pytest

from tests.core.test_bill import LEASE_S, assert_within_margin, margin, new_world, run_to_its_end
from tests.simulation.world import HOUR_S, job
from tidemill.model.machines import MachineState
from tidemill.model.offers import ON_DEMAND, SPOT


def test_a_lease_that_was_renewed_by_an_unrecorded_link_is_within_the_estimate():
    world = new_world(market=SPOT, idle_timeout_s=HOUR_S)
    run_to_its_end(world, job())
    world.run(120)
    machine = world.cloud.instances["i-1"]
    machine.cut_off = True
    world.shell.crash(0.8 * LEASE_S)
    world.run(0.8 * LEASE_S + 5)
    world.shell.crash(2 * LEASE_S)
    machine.agent.connect(lambda message: None)
    machine.agent.disconnect()
    world.run(2 * LEASE_S + 5)
    assert machine.state is MachineState.TERMINATED
    assert margin(world).more_usd
    assert_within_margin(world)


def test_down_bills_a_start_whose_answer_was_never_recorded():
    world = new_world(market=ON_DEMAND, idle_timeout_s=0, keep_stopped_s=HOUR_S)
    run_to_its_end(world, job())
    world.run(300)
    machine = world.cloud.instances["i-1"]
    world.submit(job())
    assert world.run(60, lambda: machine.boots == 2)
    world.shell.end_process()
    world.run(0.8 * LEASE_S)
    world.shell.down(lambda task: task.result())
    world.run(HOUR_S)
    usd = sum(node.cost_usd for node in world.stored_nodes())
    assert usd == pytest.approx(world.cloud.bill_usd(), rel=0.02)
