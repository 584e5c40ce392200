"""Jobs fill the free pool first, and rent only for the rest, after its overflow_after."""

import dataclasses

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import OTHER_SITE, Simulation, job, policy_of, pool_policy
from tidemill.core import events
from tidemill.core.scheduling import overflow
from tidemill.model.jobs import AttemptKey
from tidemill.model.reasons import Why
from tidemill.providers.local.definition import LOCAL

WAIT_S = 600
LONG_S = 10_000


def lab_then_cloud(wait_s=WAIT_S, **cloud):
    """The lab has 8 cpus."""
    lab = pool_policy("lab", LOCAL, LOCAL, max_nodes=1, overflow_after_s=wait_s)
    return Simulation(policy_of(lab, pool_policy("cloud", SITE, **cloud)), ["c.large"])


def full_lab(seconds=LONG_S, **settings):
    sim = lab_then_cloud(**settings)
    sim.submit(job(seconds, cpus=8))
    sim.until_running()
    return sim


def is_rented(sim, job_id):
    return sim.instance_of(job_id).pool != "lab"


def rents_after_s(sim, within_s=LONG_S):
    began = sim.clock.now
    assert sim.run(within_s, lambda: sim.cloud.instances)
    return sim.clock.now - began


@pytest.mark.parametrize("wait_s", [0, WAIT_S])
def test_jobs_fill_the_lab_and_rent_only_for_the_rest(wait_s):
    sim = lab_then_cloud(wait_s)
    sim.submit(job(LONG_S, cpus=2, array=6))
    assert wait_s <= rents_after_s(sim) < wait_s + 10
    sim.finish()
    assert [is_rented(sim, f"1.{member}") for member in range(6)] == [False] * 4 + [True] * 2


def test_the_reason_names_the_wait_and_room_that_comes_in_time_rents_nothing():
    sim = full_lab(WAIT_S - 30)
    (waiting,) = sim.submit(job())
    sim.run(60)
    assert sim.reason(waiting) == (
        "pool lab: waiting for 1 cpu, 1 GiB memory to come free; "
        "pool cloud: the job tries it after waiting 10m00s for lab (overflow_after)"
    )
    sim.finish()
    assert not sim.cloud.instances


def test_each_of_several_like_jobs_has_its_own_clock_even_beside_a_rented_node_with_room():
    sim, submitted_at = full_lab(), {}
    for _ in range(3):
        submitted_at[sim.submit(job(LONG_S))[0]] = sim.clock.now
        sim.run(250)
    sim.until_running(4)
    assert all(WAIT_S <= sim.started_at(each) - at < WAIT_S + 120 for each, at in submitted_at.items())


def test_a_job_that_the_lab_could_never_hold_does_not_wait():
    sim = full_lab()
    sim.submit(job(cpus=12))
    assert rents_after_s(sim) < 10


def test_a_job_that_names_the_next_pool_does_not_wait():
    sim = full_lab()
    sim.submit(job(pool="cloud"))
    assert rents_after_s(sim) < 10


def test_a_restart_neither_ends_the_wait_nor_begins_it_again():
    sim = full_lab()
    sim.submit(job())
    sim.run(200)
    sim.controller.crash(down_s=100)
    assert WAIT_S - 200 <= rents_after_s(sim) < WAIT_S - 190


@pytest.mark.parametrize("wait_s", [0, WAIT_S])
@pytest.mark.parametrize("absence", ["crash", "sleep"])
def test_nothing_is_rented_for_a_lab_whose_jobs_ended_while_the_controller_was_away(absence, wait_s):
    sim = full_lab(300, wait_s=wait_s)
    if wait_s:
        sim.submit(job(cpus=8))
    sim.run(5)
    getattr(sim.controller, absence)(2 * WAIT_S)
    if not wait_s:
        sim.run(3 * WAIT_S, lambda: sim.controller.is_up)
        sim.submit(job(cpus=8))
    assert sim.finish() == {"succeeded": 2}
    assert not sim.cloud.instances


def test_waiting_for_another_job_is_not_waiting_for_room():
    sim = full_lab()
    (first,) = sim.submit(job(2 * WAIT_S, pool="cloud"))
    (second,) = sim.submit(job(after=(first,)))
    sim.finish()
    assert sim.started_at(second) - sim.started_at(first) >= 3 * WAIT_S


def test_an_old_job_that_is_retried_waits_anew_and_holds_up_no_other():
    sim = full_lab()
    old, other = sim.submit(job(), job())
    sim.tell(events.CancelAsked([old], Why.CANCELLED(user="ada")))
    sim.run(400)
    retried_at = sim.clock.now
    sim.tell(events.Retried([sim.job(old)]))
    sim.finish()
    assert sim.started_at(other) < retried_at + WAIT_S <= sim.started_at(old)


def test_a_job_can_be_cancelled_after_its_wait():
    sim = full_lab(max_nodes=1)
    sim.submit(job(LONG_S, cpus=16))
    (waiting,) = sim.submit(job())
    sim.run(2 * WAIT_S)
    assert "max_nodes" in sim.reason(waiting)
    sim.tell(events.CancelAsked([waiting], Why.CANCELLED(user="ada")))
    assert sim.finish() == {"succeeded": 2, "cancelled": 1}


def test_a_changed_wait_applies_to_jobs_that_are_waiting():
    sim = full_lab()
    sim.submit(job())
    sim.run(100)
    pools = dict(sim.policy.pools, lab=dataclasses.replace(sim.policy.pools["lab"], overflow_after_s=150))
    sim.configure(dataclasses.replace(sim.policy, pools=pools))
    assert 50 <= rents_after_s(sim) < 60


def test_the_waits_of_several_pools_add_up():
    lab = pool_policy("lab", LOCAL, LOCAL, max_nodes=1, overflow_after_s=WAIT_S)
    small = pool_policy("small", OTHER_SITE, max_nodes=1, overflow_after_s=300)
    sim = Simulation(policy_of(lab, small, pool_policy("cloud", SITE)), ["c.large"])
    sim.submit(job(LONG_S, cpus=8), job(LONG_S, cpus=16), job(cpus=8))
    assert WAIT_S + 300 <= rents_after_s(sim) < WAIT_S + 310


def test_room_in_the_lab_takes_a_job_whose_rented_machine_still_boots():
    sim = full_lab(WAIT_S + 20)
    sim.cloud.boot_s = (100, 100)
    (waiting,) = sim.submit(job(LONG_S))
    sim.finish()
    assert sim.cloud.instances and not is_rented(sim, waiting)


def test_small_jobs_do_not_push_a_large_one_into_the_cloud():
    sim = lab_then_cloud()
    for number in range(8):
        sim.submit(job(100 + 10 * number))
    sim.until_running(8)
    large, _ = sim.submit(job(cpus=8), job(50, array=30))
    sim.finish()
    assert not is_rented(sim, large)


def test_a_step_moves_only_so_many_jobs(monkeypatch):
    monkeypatch.setattr(overflow, "MAX_MOVED_PER_STEP", 5)
    sim = full_lab()
    (array,) = sim.submit(job(array=12))
    assert sim.run(2 * WAIT_S, lambda: sim.state.queue.waited_s)
    assert len(sim.state.queue.waited_s) == 5
    sim.finish()
    assert all(AttemptKey(f"{array}.{member}", 1, 0) in sim.spawns for member in range(12))
    assert len(sim.cloud.instances) == 1
