"""What the end of one rank means for each kind of job."""

import pytest

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, Simulation, job, policy_of, pool_policy
from tidemill.core import events
from tidemill.core.jobs import kinds
from tidemill.model.jobs import AttemptKey, JobState
from tidemill.model.machines import MachineState
from tidemill.model.reasons import Why

GANG, ENGINE, HOLD = {}, {"engine": "ray"}, {"hold": "lab"}
EXITS, FAILS, IS_LOST = ("exited", 0), ("exited", 3), ("lost", None)


def after_endings(options, endings):
    """A job of two ranks, some minutes after these have ended."""
    sim = Simulation(types=["c.small"])
    (job_id,) = sim.submit(job(HOUR_S, cpus=2, nodes=2, **options))
    sim.until_running(2)
    for rank, ending in endings.items():
        sim.instance_of(job_id, rank).agent.end(AttemptKey(job_id, 1, rank), *ending)
    sim.run(300)
    return sim, job_id


def running(sim, job_id):
    return sorted((key.attempt, key.rank) for _, key in sim.running[job_id])


@pytest.mark.parametrize(
    ("options", "endings", "state", "attempts_and_ranks"),
    [
        (GANG, {1: EXITS}, JobState.RUNNING, [(1, 0)]),
        (GANG, {1: FAILS}, JobState.FAILED, []),
        (GANG, {1: IS_LOST}, JobState.RUNNING, [(2, 0), (2, 1)]),
        (ENGINE, {0: EXITS}, JobState.SUCCEEDED, []),
        (ENGINE, {0: FAILS}, JobState.FAILED, []),
        (ENGINE, {0: IS_LOST}, JobState.RUNNING, [(2, 0), (2, 1)]),
        (ENGINE, {1: FAILS}, JobState.RUNNING, [(1, 0), (1, 2)]),
        (HOLD, {0: FAILS}, JobState.RUNNING, [(1, 1)]),
        (HOLD, {0: IS_LOST, 1: IS_LOST}, JobState.FAILED, []),
    ],
)
def test_what_follows_a_ranks_end(options, endings, state, attempts_and_ranks):
    sim, job_id = after_endings(options, endings)
    assert (sim.job(job_id).state, running(sim, job_id)) == (state, attempts_and_ranks)


def test_a_holds_rank_comes_back_under_a_new_attempt():
    sim, job_id = after_endings(HOLD, {1: ("expired", None)})
    sim.tell(events.HoldRevived("lab"))
    sim.until_running(2)
    assert running(sim, job_id) == [(1, 0), (2, 1)]
    assert sorted(slot.rank for slot in sim.job(job_id).slots) == [0, 1]


@pytest.mark.parametrize("options", [GANG, HOLD])
def test_only_an_engine_is_resized(options):
    sim, job_id = after_endings({**options, "max_nodes": 3}, {})
    sim.tell(events.ScaleAsked(sim.job(job_id).slots[0].key, 3))
    sim.run(300)
    assert running(sim, job_id) == [(1, 0), (1, 1)]


def test_a_new_kind_is_one_class(monkeypatch):
    class RunsOnce(kinds.JobKind):
        reruns = False

        def response_to(self, rank, ending):
            return kinds.Response.CONTINUE

    monkeypatch.setattr(kinds, "_COMMAND", RunsOnce())
    sim, job_id = after_endings(GANG, {1: IS_LOST})
    assert running(sim, job_id) == [(1, 0)]
    assert sim.finish() == {"failed": 1}
    assert sim.job(job_id).reason.has(Why.LOST)


def test_a_hold_on_a_local_pool_leaves_the_rented_machines_of_its_name_stopped():
    sim = Simulation(policy_of(pool_policy("pool", SITE), pool_policy("here", "local", "local")), ["c.small"])
    (rented,) = sim.submit(job(hold="lab", pool="pool", idle_expiry_s=60))
    sim.run(HOUR_S)
    (local,) = sim.submit(job(hold="lab", pool="here"))
    sim.until_running()
    assert sim.instance_of(local).id in sim.host.instances
    assert sim.instance_of(rented).state is MachineState.STOPPED
