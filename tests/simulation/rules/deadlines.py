"""The rule for jobs that wait by choice, checked against what their checkpoints really hold."""

from tests.simulation.machines.agent import progress_of
from tests.simulation.rules.rule import Rule


def check_step(sim):
    if sim.restores or sim.controller.clock_was_set:
        return
    for job_class in sim.state.queue.classes.values():
        for terms in (each for each in job_class.terms.values() if each.waits_until is not None):
            job = job_class.head.job
            left_s = float(job.spec.command[1]) - progress_of(sim.controller.store.checkpoint(job.id, 0))
            # One that starts over may be reclaimed in its last second.
            needed_s = (left_s + max(sim.cloud.boot_s)) * (1 if job.spec.resumable else 2)
            late_s = terms.waits_until + needed_s - job.submission.deadline_at
            sim.require(late_s <= 0, Rule.WAITS_ONLY_WITH_SLACK, f"job {job.id} would be {late_s:.0f} s late")
