"""Which sites a restored home waits for, and what it makes of stops that its backup lacks."""

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tests.simulation.machines.agent import SAVE_S
from tests.simulation.seeded.backups import Backup
from tests.simulation.seeded.workload import Workload
from tidemill.core import after_restore, events
from tidemill.model.reasons import Why


def test_a_job_from_the_backup_waits_for_a_region_that_has_left_the_config():
    sim = Simulation()
    (job_id,) = sim.submit(job(600))
    sim.until_running(1)
    progress = sim.state.after_restore
    progress.sites["former"] = None
    for first_new_job, awaited in ((int(job_id) + 1, "former"), (int(job_id), "")):
        progress.restore = progress.restore._replace(first_job=first_new_job)
        assert after_restore.blocking_site(sim.state, [SITE], ["pool"]) == awaited


def backed_up(spec, policy=None, types=None):
    """Returns the simulation, the id of the job, and a backup in which all its ranks run."""
    sim = Simulation(policy, types)
    (job_id,) = sim.submit(spec)
    sim.until_running(spec.nodes)
    sim.run(100)
    return sim, job_id, Backup(sim, Workload(sim))


def lose_the_home_and_restore(sim, backup):
    """The stops that it has just sent arrive, and their results stay on the nodes."""
    sim.run(0.2)
    sim.controller.end_process()
    sim.run(SAVE_S + 5)
    assert "stopped" in {x.outcome for each in sim.alive.values() for x in each.agent.attempts.values()}
    backup.restore(by_command=True)


def counts_of(sim, job_id):
    ended = sim.job(job_id)
    return ended.state, ended.attempts, ended.failures, ended.interruptions


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_forgotten_preemption_costs_nothing_and_the_job_goes_on_from_what_it_saved(nodes):
    spec = job(HOUR_S, cpus=2, nodes=nodes, preemptible=True)
    sim, low, backup = backed_up(spec, policy_of(max_nodes=nodes), ["c.small"])
    sim.submit(job(cpus=2, priority=1))
    assert sim.run(60, lambda: sim.told_to_save)
    lose_the_home_and_restore(sim, backup)
    sim.finish()
    assert counts_of(sim, low) == ("succeeded", 2, 0, 0)
    assert sim.job(low).ended_at - sim.started_at(low) < HOUR_S - 90


@pytest.mark.parametrize("options", [{}, {"retries": 1}, {"nodes": 2}, {"nodes": 2, "engine": "ray"}])
def test_a_job_whose_cancel_is_forgotten_runs_again_at_no_cost(options):
    sim, job_id, backup = backed_up(job(600, **options))
    sim.tell(events.CancelAsked([job_id], Why.CANCELLED(user="ada")))
    lose_the_home_and_restore(sim, backup)
    sim.finish()
    assert counts_of(sim, job_id) == ("succeeded", 2, 0, 0)


@pytest.mark.parametrize("options", [{"interactive": True}, {"hold": "x", "pool": "pool"}])
def test_a_job_that_cannot_run_again_stays_cancelled(options):
    sim, job_id, backup = backed_up(job(600, **options))
    sim.tell(events.CancelAsked([job_id], Why.CANCELLED(user="ada")))
    lose_the_home_and_restore(sim, backup)
    assert sim.run(HOUR_S, lambda: sim.controller.is_up and not sim.state.jobs)
    assert counts_of(sim, job_id) == ("cancelled", 1, 0, 0)
    assert sim.job(job_id).reason.has(Why.STOPPED_AFTER_BACKUP)


@pytest.mark.parametrize("stopped", [0, 1])
def test_a_rank_that_failed_once_its_peer_was_stopped_is_not_to_blame(stopped):
    """Whichever of the two the restored home hears of first."""
    sim, job_id, backup = backed_up(job(600, nodes=2))
    sim.controller.end_process()
    for rank, outcome in ((stopped, "stopped"), (1 - stopped, "exited")):
        agent = sim.instance_of(job_id, rank).agent
        agent.end(agent.running[0], outcome, 1)
        sim.run(5)
    backup.restore(by_command=True)
    sim.finish()
    assert counts_of(sim, job_id) == ("succeeded", 2, 0, 0)


def test_a_forgotten_keep_is_given_up_and_its_job_runs_again():
    sim, job_id, backup = backed_up(job(200, code=1, keep_on_failure_s=HOUR_S))
    agent = sim.instance_of(job_id).agent
    assert sim.run(200, lambda: agent.kept and not agent.attempts)
    backup.restore(by_command=True)
    assert sim.run(100, lambda: sim.spawns)
    assert (agent.kept, counts_of(sim, job_id)[:3]) == ({}, ("running", 2, 0))
