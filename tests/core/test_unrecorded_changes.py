"""The controller dies after something has changed in the cloud, and before it can record that."""

import pytest

from tests.core.test_bill import LEASE_S, assert_within_margin, margin, new_sim, run_to_its_end
from tests.simulation.harness import HOUR_S, job
from tidemill.model.machines import MachineState
from tidemill.model.offers import ON_DEMAND, SPOT


def test_a_lease_that_was_renewed_by_an_unrecorded_link_is_within_the_estimate():
    sim = new_sim(market=SPOT, idle_timeout_s=HOUR_S)
    run_to_its_end(sim, job())
    sim.run(120)
    machine = sim.cloud.instances["i-1"]
    machine.cut_off = True
    sim.controller.crash(0.8 * LEASE_S)
    sim.run(0.8 * LEASE_S + 5)
    sim.controller.crash(2 * LEASE_S)
    machine.agent.connect(lambda message: None)
    machine.agent.disconnect()
    sim.run(2 * LEASE_S + 5)
    assert machine.state is MachineState.TERMINATED
    assert margin(sim).more_usd
    assert_within_margin(sim)


def test_down_bills_a_start_whose_answer_was_never_recorded():
    sim = new_sim(market=ON_DEMAND, idle_timeout_s=0, keep_stopped_s=HOUR_S)
    run_to_its_end(sim, job())
    sim.run(300)
    machine = sim.cloud.instances["i-1"]
    sim.submit(job())
    assert sim.run(60, lambda: machine.boots == 2)
    sim.controller.end_process()
    sim.run(0.8 * LEASE_S)
    sim.controller.down(lambda task: task.result())
    sim.run(HOUR_S)
    usd = sum(node.cost_usd for node in sim.stored_nodes())
    assert usd == pytest.approx(sim.cloud.bill_usd(), rel=0.02)
