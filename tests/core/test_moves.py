"""Resumable jobs that move off underused nodes, and preemptible ones that give way."""

import json

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, Simulation, job, lab_policy, policy_of, pool_policy
from tests.simulation.machines.agent import SAVE_S, UNSAVED
from tidemill.core import events
from tidemill.core.jobs import attempts
from tidemill.model.jobs import AttemptKey, JobState
from tidemill.model.offers import SPOT
from tidemill.model.policy import Budget, Limits
from tidemill.model.reasons import Why

LONG_S = 10 * HOUR_S


def left_alone(policy=None, **options):
    """A long job of 2 cpus that is soon alone on a node of 16."""
    sim = Simulation(policy, ["c.small", "c.large"])
    long, _ = sim.submit(
        job(LONG_S, cpus=2, **options), job(300, cpus=14, instance_type=options.get("instance_type", ""))
    )
    sim.until_running(2)
    assert sim.instance_of(long).offer.instance_type == "c.large"
    return sim, long


def until_moving(sim, job_id, *, stopping=False):
    def is_moving():
        move = sim.controller.is_up and sim.state.jobs[job_id].move
        return move and (move.is_stopping or not stopping)

    assert sim.run(HOUR_S, is_moving)
    return sim.state.nodes[sim.state.jobs[job_id].move.destination[0].node_id]


def moves_of(sim, job_id):
    return [json.loads(row.move) for row in sim.controller.store.history.attempts(int(job_id), 0) if row.move]


def test_a_job_moves_to_a_smaller_node_and_the_large_one_ends_at_once():
    sim, long = left_alone(resumable=True)
    large = sim.instance_of(long)
    until_moving(sim, long)
    assert "it moves to node-2 once that is ready" in sim.reason(long)
    assert sim.run(HOUR_S, lambda: sim.job(long).attempts == 2)
    assert sim.run(60, lambda: large.id not in sim.alive)
    assert sim.instance_of(long).offer.instance_type == "c.small"
    sim.finish()
    ended = sim.job(long)
    assert (ended.state, ended.attempts, ended.failures, ended.interruptions) == (JobState.SUCCEEDED, 2, 0, 0)
    assert ended.ended_at - ended.started_at == pytest.approx(LONG_S + SAVE_S, abs=2)
    (move,) = moves_of(sim, long)
    assert (move["from_hourly_usd"], move["to_hourly_usd"]) == pytest.approx((0.642, 0.082))


def test_its_timeout_runs_on_across_a_move_and_starts_again_with_a_retry():
    sim, long = left_alone(resumable=True, timeout_s=HOUR_S, retries=1)
    sim.finish()
    ended = sim.job(long)
    assert (ended.exit_code, ended.attempts, len(moves_of(sim, long))) == (124, 3, 1)
    assert ended.ended_at - ended.started_at == pytest.approx(2 * HOUR_S + SAVE_S, abs=5)


@pytest.mark.parametrize(
    ("options", "policy"),
    [
        ({}, None),
        ({"resumable": True, "instance_type": "c.large"}, None),
        ({"resumable": True}, policy_of(max_nodes=1)),
        ({"resumable": True}, policy_of(budget=Budget(Limits(hourly_usd=0.7)))),
        ({"resumable": True}, policy_of(budget=Budget(per_user=Limits(hourly_usd=0.7)))),
    ],
    ids=["not resumable", "its type", "max_nodes", "the budget", "its user's budget"],
)
def test_it_stays_where_it_may_not_move(options, policy):
    sim, long = left_alone(policy, **options)
    sim.finish()
    assert (sim.job(long).state, sim.job(long).attempts) == (JobState.SUCCEEDED, 1)


def test_a_node_that_a_fixed_job_keeps_is_not_left():
    sim = Simulation(None, ["c.small", "c.large"])
    sim.submit(job(LONG_S, cpus=2, resumable=True), job(LONG_S, cpus=2), job(300, cpus=12))
    sim.finish()
    assert len(sim.spawns) == 3


def test_a_job_that_could_not_save_runs_again_and_is_not_moved_again():
    sim, long = left_alone(resumable=True, saves=False)
    assert sim.run(HOUR_S, lambda: sim.job(long).attempts == 2)
    assert moves_of(sim, long)[0]["checkpoint_problem"] == UNSAVED
    sim.submit(job(LONG_S, cpus=14))  # beside which it would cost nothing
    sim.controller.crash(5)
    sim.finish()
    assert (sim.job(long).state, sim.job(long).attempts) == (JobState.SUCCEEDED, 2)


def test_one_that_can_save_takes_room_that_is_paid_for_anyway():
    sim, long = left_alone(resumable=True)
    assert sim.run(HOUR_S, lambda: sim.job(long).attempts == 2)
    (other,) = sim.submit(job(LONG_S, cpus=14))
    sim.finish()
    assert sim.job(long).attempts == 3 and sim.instance_of(long) is sim.instance_of(other)


def test_it_takes_no_room_that_a_waiting_job_needs():
    sim = Simulation(policy_of(max_nodes=2), ["c.small", "c.large"])
    (long,) = sim.submit(job(LONG_S, resumable=True))
    sim.until_running()
    sim.submit(job(HOUR_S, cpus=14))
    sim.until_running(2)
    (whole,) = sim.submit(job(HOUR_S, cpus=16))
    assert sim.run(2 * HOUR_S, lambda: sim.job(whole).attempts)
    assert sim.job(long).attempts == 1


@pytest.mark.parametrize("fault", ["dead", "setup", "terminated"])
def test_a_destination_that_never_comes_up_leaves_the_job_running(fault):
    sim, long = left_alone(resumable=True)
    sim.cloud.boot_fault_for = lambda _: fault
    sim.finish()
    assert len(sim.cloud.instances) > 1
    assert (sim.job(long).state, sim.job(long).attempts) == (JobState.SUCCEEDED, 1)


@pytest.mark.parametrize("after_s", [0, 1, 20, 45, 55, 65, 75])
def test_a_crash_at_any_step_loses_nothing(after_s):
    sim, long = left_alone(resumable=True)
    until_moving(sim, long)
    sim.run(after_s)
    sim.controller.crash(10)
    sim.finish()
    assert (sim.job(long).state, sim.job(long).attempts, sim.job(long).interruptions) == ("succeeded", 2, 0)
    assert len(sim.cloud.instances) == 2


def test_a_destination_that_is_lost_while_it_saves_sends_it_to_the_queue():
    sim, long = left_alone(resumable=True)
    sim.drain(until_moving(sim, long, stopping=True).id)
    sim.finish()
    assert moves_of(sim, long)[0]["to_nodes"] == [] and moves_of(sim, long)[0]["to_hourly_usd"] is None
    assert (sim.job(long).state, sim.job(long).interruptions) == (JobState.SUCCEEDED, 0)


@pytest.mark.parametrize("stopping", [False, True])
def test_a_cancel_ends_a_move(stopping):
    sim, long = left_alone(resumable=True)
    until_moving(sim, long, stopping=stopping)
    sim.tell(events.CancelAsked([long], Why.CANCELLED(user="ada")))
    sim.finish(HOUR_S)
    assert (sim.job(long).state, sim.job(long).attempts) == (JobState.CANCELLED, 1)


def test_a_job_that_ends_before_its_destination_is_ready_has_simply_ended():
    sim, long = left_alone(resumable=True)
    until_moving(sim, long)
    sim.instance_of(long).agent.end(AttemptKey(long, 1, 0), "exited", 0)
    sim.finish(HOUR_S)
    assert (sim.job(long).state, sim.job(long).attempts, moves_of(sim, long)) == (JobState.SUCCEEDED, 1, [])


@pytest.mark.parametrize("saves", [True, False])
def test_only_reclaims_with_no_new_checkpoint_count_as_reruns(saves):
    sim = Simulation(policy_of(market=SPOT), ["c.small"])
    (long,) = sim.submit(job(LONG_S, resumable=True, saves=saves))
    for attempt in range(1, attempts.MAX_INTERRUPTIONS + 2):
        assert sim.run(HOUR_S, lambda: AttemptKey(long, attempt, 0) in sim.spawns)  # noqa: B023
        sim.cloud.reclaim(sim.instance_of(long), 120)
    sim.finish()
    assert sim.job(long).state is (JobState.SUCCEEDED if saves else JobState.FAILED)


# Pre-emption


def full_node(*specs, policy=None):
    sim = Simulation(policy or policy_of(max_nodes=1), ["c.medium"])
    ids = []
    for spec in specs:
        ids += sim.submit(spec)
        sim.until_running(len(ids))
        sim.run(5)
    return sim, ids


def attempts_of(sim, ids):
    return [sim.job(each).attempts for each in ids]


@pytest.mark.parametrize(
    ("pool", "cpus"),
    [(pool_policy("pool", SITE, max_nodes=1), 4), (pool_policy("local", "local", "local", max_nodes=1), 8)],
    ids=["rented", "local"],
)
def test_a_job_gives_way_any_number_of_times_and_loses_nothing(pool, cpus):
    sim, (low,) = full_node(job(HOUR_S, cpus=cpus, preemptible=True), policy=policy_of(pool))
    for _ in range(attempts.MAX_INTERRUPTIONS + 2):
        (urgent,) = sim.submit(job(30, cpus=cpus, priority=1))
        assert sim.run(SAVE_S + 15, lambda: sim.job(urgent).attempts)  # noqa: B023
        assert f"job {urgent} has a higher priority" in sim.reason(low)
        sim.run(100)
    sim.finish()
    ended = sim.job(low)
    assert (ended.state, ended.attempts, ended.failures, ended.interruptions) == ("succeeded", 13, 0, 0)


def test_jobs_give_way_on_hosts_and_to_a_gang():
    sim = Simulation(policy_of(lab_policy()))
    (low,) = sim.submit(job(HOUR_S, exclusive=True, preemptible=True, array=3))
    sim.until_running(3)
    (gang,) = sim.submit(job(30, nodes=2, priority=1))
    assert sim.run(SAVE_S + 15, lambda: sim.job(gang).attempts)
    sim.finish()
    assert sorted(attempts_of(sim, [f"{low}.{member}" for member in range(3)])) == [1, 2, 2]


def test_the_fewest_of_the_least_urgent_and_the_youngest_give_way():
    sim, ids = full_node(*(job(HOUR_S, preemptible=True, priority=each) for each in (0, -1, 0, 1)))
    sim.submit(job(60, cpus=2, priority=5))
    sim.finish()
    assert attempts_of(sim, ids) == [1, 2, 2, 1]


def test_each_member_of_an_urgent_array_gets_room_at_once():
    sim, ids = full_node(*[job(HOUR_S, preemptible=True)] * 4)
    sim.submit(job(600, priority=1, array=3))
    sim.run(SAVE_S + 15)
    assert sum(key.job_id.startswith("5.") for key in sim.spawns) == 3
    sim.finish()
    assert attempts_of(sim, ids) == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("running", "urgent"),
    [
        ([job(HOUR_S, cpus=4, resumable=True)], job(priority=1)),
        ([job(HOUR_S, cpus=4, preemptible=True)], job(priority=0)),
        ([job(HOUR_S, cpus=2, preemptible=True), job(HOUR_S - 60, cpus=2)], job(cpus=5, priority=1)),
        ([job(600, cpus=2, preemptible=True), job(HOUR_S, cpus=2)], job(cpus=3, priority=1)),
    ],
    ids=["only resumable", "as urgent", "too large for any", "still no room"],
)
def test_nobody_gives_way_in_vain(running, urgent):
    sim, ids = full_node(*running)
    sim.submit(urgent)
    sim.run(2 * HOUR_S)
    assert attempts_of(sim, ids) == [1] * len(ids)


def test_nobody_gives_way_where_a_machine_can_be_rented():
    sim, ids = full_node(job(HOUR_S, cpus=4, preemptible=True), policy=policy_of(max_nodes=2))
    sim.submit(job(cpus=4, priority=1))
    sim.finish()
    assert attempts_of(sim, ids) == [1]


def test_a_small_node_at_the_cap_is_emptied_for_a_larger_one():
    sim = Simulation(policy_of(max_nodes=2), ["c.small", "c.large"])
    (fixed,) = sim.submit(job(LONG_S, cpus=2))
    sim.until_running()
    (low,) = sim.submit(job(LONG_S, array=2, preemptible=True))
    sim.until_running(3)
    (urgent,) = sim.submit(job(cpus=16, priority=1))
    assert sim.run(600, lambda: sim.job(urgent).attempts)
    sim.finish()
    assert sim.job(fixed).attempts == 1 and sim.job(f"{low}.0").interruptions == 0
