"""`Core.validate()` names what is wrong with the jobs and the queue."""

import pytest

from tests.simulation.harness import Simulation, job, policy_of
from tidemill.core.step import Step
from tidemill.core.timers import Timer
from tidemill.model.changes import Changes
from tidemill.model.jobs import JobState

NO_CHANGE = Step(Changes(), [], None)
DAMAGE = {
    "the members of submissions": lambda state: state.jobs.submissions.pop("1"),
    "the running count": lambda state: setattr(state.jobs, "running", 0),
    "the holds": lambda state: state.jobs.holds.update(lab=state.jobs["1"]),
    "a job waits after its end": lambda state: state.jobs.held_back.add("9"),
    "JobRequirements": lambda state: setattr(next(iter(state.queue.classes.values())), "pools", ()),
    "job 2.0 is in the wrong class": lambda state: setattr(state.jobs["2.0"], "least_scratch_bytes", 1),
    "the backlog of 2": lambda state: state.jobs.submissions["2"].backlog.clear(),
    "the admitted count of 2": lambda state: setattr(state.jobs.submissions["2"], "admitted", 2),
    "3 is held back for no reason": lambda state: state.jobs.submissions["3"].awaited.clear(),
    "3 awaits 1 in vain": lambda state: state.jobs.dependents["1"].clear(),
    "job 2.0 has ended": lambda state: setattr(state.jobs["2.0"], "state", JobState.FAILED),
    "job 1 runs nowhere": lambda state: state.jobs["1"].slots.clear(),
    "the ranks of job 1": lambda state: setattr(state.jobs["1"], "wanted_ranks", (1,)),
    "job 2.0 is held back, queued, reserved": lambda state: state.queue.classes.clear(),
    "job 2.0 has no timer": lambda state: state.timers.clear(Timer.QUEUE_TIMEOUT, "2.0"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message):
    sim = Simulation(policy_of(max_nodes=1), ["c.small"])
    array = job(cpus=2, array=2, max_parallel=1, queue_timeout_s=3000)
    sim.submit(job(3000, cpus=2), array, job(after=("1",)))
    sim.until_running()
    core = sim.controller.core
    core.validate(NO_CHANGE)
    DAMAGE[message](core.state)
    with pytest.raises(AssertionError, match=message):
        core.validate(NO_CHANGE)
