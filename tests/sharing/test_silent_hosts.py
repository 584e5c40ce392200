"""What the controller makes of hosts that are silent, reboot, or have other people on their GPUs."""

import math
from unittest.mock import Mock

import pytest

from tests.simulation.harness import HOUR_S, Simulation, job, lab_policy, policy_of
from tests.simulation.machines.lab import SIZES
from tests.simulation.seeded.backups import Backup
from tests.simulation.seeded.workload import Workload
from tidemill.core import events
from tidemill.core.jobs.explain import Explainer
from tidemill.model.reasons import Why
from tidemill.protocol.messages import Stop

DAY_S = 24 * HOUR_S


def lab_with(spec, lost_after_s=math.inf):
    """Returns the simulation, the running job, and the host of its first rank."""
    sim = Simulation(policy_of(lab_policy(lost_after_s=lost_after_s)))
    sim.run(60)
    (job_id,) = sim.submit(spec)
    sim.until_running(spec.nodes)
    return sim, job_id, sim.instance_of(job_id).offer.host


def cut_off(sim, host, is_cut_off=True):
    sim.lab.cut_off(host, is_cut_off)
    sim.controller.check_links()


def set_lost_after(sim, lost_after_s):
    sim.configure(policy_of(lab_policy(lost_after_s=lost_after_s)))


def reason(sim, job_id):
    return Explainer(sim.state).reason(sim.state.jobs[job_id])


def test_by_default_a_job_on_a_silent_host_waits_and_its_result_counts():
    sim, job_id, host = lab_with(job(HOUR_S))
    cut_off(sim, host)
    sim.run(2 * HOUR_S)
    assert reason(sim, job_id).has(Why.AWAITS_SILENT_HOST)
    (other,) = sim.submit(job(1))
    sim.run(60)
    assert sim.job(other).state == "succeeded"
    cut_off(sim, host, False)
    assert sim.finish() == {"succeeded": 2} and sim.job(job_id).attempts == 1


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_job_is_not_sent_to_a_host_that_has_died_unnoticed(gpus):
    sim, _, host = lab_with(job(1, gpus=gpus))
    sim.run(60)
    cut_off(sim, host)
    (job_id,) = sim.submit(job(1, gpus=gpus))
    sim.run(0.5)
    assert [sim.state.nodes[slot.node_id].offer.host for slot in sim.job(job_id).slots] == [host]
    sim.run(120)
    assert (sim.job(job_id).state, sim.job(job_id).attempts) == ("succeeded", 1)


@pytest.mark.parametrize("absence", ["sleep", "crash"])
@pytest.mark.parametrize(("lost_after_s", "attempts"), [(math.inf, 1), (2 * HOUR_S, 1), (600, 2)])
def test_a_controller_that_is_away_ends_a_job_only_by_lost_after(absence, lost_after_s, attempts):
    sim, job_id, _ = lab_with(job(3 * HOUR_S), lost_after_s)
    getattr(sim.controller, absence)(HOUR_S)
    assert sim.finish() == {"succeeded": 1} and sim.job(job_id).attempts == attempts


def test_a_gang_runs_again_only_when_its_silent_rank_must_be_dead():
    sim, job_id, host = lab_with(job(HOUR_S, nodes=2), 600)
    cut_off(sim, host)
    sim.run(600)
    assert len(sim.running[job_id]) == 2 and reason(sim, job_id).has(Why.GIVEN_UP_AFTER)
    sim.run(120)
    assert [key.attempt for _, key in sim.running[job_id]] == [2, 2]
    cut_off(sim, host, False)
    assert sim.finish() == {"succeeded": 1}


def test_a_result_that_comes_back_after_the_rerun_began_is_dropped():
    sim, job_id, host = lab_with(job(300), 600)
    cut_off(sim, host)
    assert sim.run(HOUR_S, lambda: len(sim.spawns) == 2)
    assert list(sim.endings.values()) == [("exited", 0)]
    agent = sim.lab.instances_on(host)[0].agent
    (key,), agent.receive = agent.attempts, Mock(wraps=agent.receive)
    cut_off(sim, host, False)
    sim.run(60)
    agent.receive.assert_any_call(Stop(key, is_given_up=True))
    assert sim.job(job_id).state == "running" and not agent.attempts
    assert sim.finish() == {"succeeded": 1} and sim.job(job_id).attempts == 2


@pytest.mark.parametrize(
    ("first_s", "then_s", "is_heard", "rerun_after_s"),
    [
        (math.inf, 60, False, None),
        (math.inf, 60, True, 60),
        (3000, 60, False, 3000),
        (3000, 60, True, 60),
        (60, 3000, False, 3000),
        (60, math.inf, True, None),
    ],
)
def test_an_edited_lost_after_shortens_the_wait_only_if_the_host_heard(
    first_s, then_s, is_heard, rerun_after_s
):
    sim, job_id, host = lab_with(job(DAY_S), first_s)
    cut_off(sim, host, not is_heard)
    set_lost_after(sim, then_s)
    sim.run(5)
    cut_off(sim, host)
    sim.controller.crash(1)
    cut_at = sim.clock.now
    if sim.run(HOUR_S, lambda: len(sim.spawns) == 2):
        assert rerun_after_s < sim.clock.now - cut_at < rerun_after_s + 120
    else:
        assert rerun_after_s is None and len(sim.running[job_id]) == 1


def test_a_reboot_reruns_a_job_and_uses_none_of_its_retries():
    sim, job_id, host = lab_with(job(HOUR_S))
    sim.lab.reboot(host, 300)
    sim.controller.check_links()
    assert sim.finish() == {"succeeded": 1} and sim.job(job_id).attempts == 2


def test_a_users_word_frees_the_jobs_of_a_silent_host_and_of_no_other():
    sim, job_id, host = lab_with(job(HOUR_S))
    forgotten = events.HostForgotten(sim.job(job_id).slots[0].node_id, "ada")
    sim.tell(forgotten)
    assert sim.job(job_id).state == "running"
    sim.lab.reboot(host, DAY_S)
    sim.controller.check_links()
    sim.run(60)
    sim.tell(forgotten)
    assert sim.run(2 * HOUR_S, lambda: not sim.state.jobs) and sim.job(job_id).state == "succeeded"


def test_a_job_waits_for_a_strangers_gpu_with_no_attempt_spent_and_holds_nobody_up():
    sim, _, _ = lab_with(job(1))
    for host, index in (("dgx", 0), ("dgx", 1), ("box", 0)):
        sim.lab.take_gpu(host, index)
    large, small = sim.submit(job(1, gpus=2), job(1, gpus=1))
    sim.run(HOUR_S)
    assert (sim.job(small).state, sim.job(small).attempts) == ("succeeded", 1)
    assert "is busy: another process uses it" in sim.reason(large) and reason(sim, large).has(Why.GPU_BUSY)
    assert not any(sim.controller.core.queries.node_status(node).used.milligpus for node in sim.state.nodes)
    sim.lab.leave_gpu("box", 0)
    assert sim.finish() == {"succeeded": 3} and sim.job(large).attempts == 1


def test_a_gpu_that_is_lost_in_a_race_counts_as_no_interruption():
    sim, _, _ = lab_with(job(1))
    (job_id,) = sim.submit(job(60, gpus=2))
    assert sim.run(60, lambda: sim.state.jobs[job_id].attempts)
    sim.lab.take_gpu(sim.state.nodes[sim.state.jobs[job_id].slots[0].node_id].offer.host, 1)
    assert sim.finish() == {"succeeded": 2}
    assert (sim.job(job_id).attempts, sim.job(job_id).interruptions) == (2, 0)


def test_a_restored_home_waits_for_a_silent_host_whatever_its_lost_after_until_it_is_forgotten():
    sim, job_id, host = lab_with(job(HOUR_S), 60)
    node_id, backup = sim.job(job_id).slots[0].node_id, Backup(sim, Workload(sim))
    sim.lab.reboot(host, 30 * DAY_S)
    backup.restore(by_command=True)
    sim.run(HOUR_S)
    assert not sim.spawns and sim.job(job_id).state == "running"
    sim.tell(events.HostForgotten(node_id, "ada"))
    assert sim.run(2 * HOUR_S, lambda: not sim.state.jobs) and sim.job(job_id).state == "succeeded"


def test_a_restored_home_reruns_a_job_whose_node_was_removed_long_ago():
    sim, job_id, host = lab_with(job(100))
    backup = Backup(sim, Workload(sim))
    sim.run(200)
    sim.set_hosts([name for name in SIZES if name != host])
    sim.run(3 * HOUR_S)
    sim.set_hosts(SIZES)
    backup.restore(by_command=True)
    assert (sim.finish(), sim.job(job_id).attempts) == ({"succeeded": 1}, 2)
