"""What a kept or an interactive job does to the fleet and the bill."""

import pytest

from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tidemill.core import events
from tidemill.core.jobs.keeps import MAX_KEPT_PER_SUBMISSION
from tidemill.model.jobs import AttemptKey, JobState
from tidemill.model.machines import Fault, MachineState
from tidemill.model.policy import Budget, Limits
from tidemill.model.reasons import Why

HOURLY_USD = 0.082


def failed(policy=None, **options):
    sim = Simulation(policy, types=["c.small"])
    (job_id,) = sim.submit(job(360, code=3, cpus=2, keep_on_failure_s=2 * HOUR_S, **options))
    assert sim.run(HOUR_S, lambda: not sim.state.jobs)
    return sim, job_id


def kept(sim):
    return [each.keep.job_id for each in sim.controller.core.queries.kept(sim.clock.now)]


def hours_paid(sim, job_id):
    sim.check_ledger()
    return sim.job(job_id).cost_usd / HOURLY_USD


def test_the_job_fails_at_once_and_pays_for_its_machine_until_the_time_is_over():
    sim, job_id = failed()
    assert (sim.job(job_id).state, kept(sim)) == (JobState.FAILED, [job_id])
    sim.run(2 * HOUR_S - 30)
    assert sim.instance_of(job_id).state is MachineState.RUNNING
    sim.run(60)
    assert sim.instance_of(job_id).state is not MachineState.RUNNING
    assert hours_paid(sim, job_id) == pytest.approx(2.1, abs=0.001)


def test_another_job_may_use_the_machine_and_pays_for_that_time():
    sim, job_id = failed()
    sim.run(600)
    (other,) = sim.submit(job(HOUR_S / 2, cpus=2))
    sim.finish()
    assert sim.instance_of(other) is sim.instance_of(job_id)
    assert (hours_paid(sim, job_id), hours_paid(sim, other)) == pytest.approx((1.6, 0.5), abs=0.001)


def test_a_cancel_gives_the_machine_up():
    sim, job_id = failed()
    sim.run(HOUR_S / 2)
    sim.tell(events.KeepsCancelled([job_id]))
    sim.finish(within_s=600)
    assert hours_paid(sim, job_id) == pytest.approx(0.6, abs=0.001)


def test_after_a_cancel_the_lease_ends_a_machine_that_the_cloud_will_not():
    sim, job_id = failed()
    sim.run(HOUR_S / 2)
    sim.cloud.refusing = Fault.DENIED
    sim.tell(events.KeepsCancelled([job_id]))
    sim.run(sim.cloud.lease_s + 120)
    assert sim.instance_of(job_id).state is not MachineState.RUNNING


def test_a_machine_that_was_kept_while_out_of_reach_is_billed_for_all_that_time():
    sim, job_id = failed(policy_of(keep_stopped_s=0))
    machine = sim.instance_of(job_id)
    sim.run(600)
    sim.controller.online = False
    sim.controller.check_links()
    sim.run(3 * HOUR_S)
    sim.controller.online = True
    sim.finish()
    assert sim.check_ledger() == pytest.approx(machine.bill_usd(sim.clock.now), rel=0.03)


@pytest.mark.parametrize("leaves_before_the_failure", [False, True])
@pytest.mark.parametrize("away_s", [HOUR_S, 10 * HOUR_S])
def test_with_no_controller_it_is_kept_ends_and_is_charged_all_the_same(leaves_before_the_failure, away_s):
    sim = Simulation(types=["c.small"])
    (job_id,) = sim.submit(job(360, code=3, cpus=2, keep_on_failure_s=2 * HOUR_S))
    sim.until_running()
    sim.run(10 if leaves_before_the_failure else 600)
    sim.controller.crash(away_s)
    sim.run(away_s - 1)
    assert (sim.instance_of(job_id).state is MachineState.RUNNING) == (away_s < 2 * HOUR_S)
    sim.finish()
    assert hours_paid(sim, job_id) == pytest.approx(2.1, abs=0.01)


@pytest.mark.parametrize("who", ["fleet", "per_user"])
def test_a_spent_budget_ends_it(who):
    sim, job_id = failed(policy_of(budget=Budget(**{who: Limits(daily_usd=HOURLY_USD)})))
    sim.finish(within_s=1.2 * HOUR_S)
    assert 0.9 < hours_paid(sim, job_id) < 1.01


def test_the_money_that_a_cancelled_keep_leaves_is_given_out_at_once():
    budget = Budget(Limits(daily_usd=HOURLY_USD), on_exceed="stop")
    sim, job_id = failed(policy_of(budget=budget, idle_timeout_s=600))
    sim.run(30)
    assert sim.state.spend.funding.fleet_until is not None
    sim.tell(events.KeepsCancelled([job_id]))
    assert sim.state.spend.funding.fleet_until is None


def test_only_a_few_members_of_an_array_are_kept():
    sim, _ = failed(array=8)
    sim.run(HOUR_S)
    assert len(kept(sim)) == len(sim.alive) == MAX_KEPT_PER_SUBMISSION


def test_another_users_exclusive_job_ends_it():
    sim, _ = failed(policy_of(max_nodes=1))
    sim.submit(job(exclusive=True), user="bob")
    sim.until_running()
    assert kept(sim) == []


def test_an_interactive_job_is_not_run_again_when_its_node_is_lost():
    sim = Simulation(types=["c.small"])
    (job_id,) = sim.submit(job(HOUR_S, interactive=True))
    while not sim.run(20, lambda: sim.spawns):
        sim.tell(events.UserPresent(job_id))
    sim.instance_of(job_id).agent.end(AttemptKey(job_id, 1, 0), "lost", None)
    sim.finish()
    assert (sim.job(job_id).state, sim.job(job_id).attempts) == (JobState.FAILED, 1)


def test_an_interactive_job_waits_only_while_its_user_does():
    sim = Simulation(policy_of(max_nodes=1), types=["c.small"])
    _, job_id = sim.submit(job(HOUR_S, cpus=2, priority=1), job(interactive=True))
    for _ in range(10):
        sim.run(30)
        sim.tell(events.UserPresent(job_id))
    assert sim.job(job_id).state is JobState.QUEUED
    sim.run(61)
    assert sim.job(job_id).reason.has(Why.USER_GONE)
