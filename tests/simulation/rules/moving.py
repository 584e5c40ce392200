"""The rules for moves and pre-emptions, checked against what the agents saw."""

from tests.simulation.machines.agent import progress_of
from tests.simulation.rules.rule import Rule
from tidemill.core import effects

_OWN_FAULTS = ("exited", "timed-out")


def check_step(sim, step):
    for effect in step.effects:
        if (
            isinstance(effect, effects.StopAttempt)
            and effect.to_resume
            and effect.key not in sim.told_to_save
        ):
            sim.told_to_save.add(effect.key)
            _check_stop(sim, sim.state.jobs.get(effect.key.job_id), effect.key)
    for job in step.changes.jobs.values() if not sim.restores else ():
        if job.spec.resumable and (job.failures or job.interruptions):
            _check_counts(sim, job)


def check_spawn(sim, start):
    key = start.key
    saved = sim.saved_on_request.get(key._replace(attempt=key.attempt - 1))
    if saved and not sim.restores:
        done_s = progress_of(start.checkpoint)
        sim.require(done_s == saved.progress_s, Rule.MOVES_KEEP_PROGRESS, f"{key} starts from {done_s:g}s")


def _check_stop(sim, job, key):
    if job is None or job.move is None:
        return
    rule, spec = Rule.ONLY_WILLING_JOBS_MOVE, job.spec
    sim.require(spec.resumable, rule, key)
    if job.move.cause.code == "preempted":
        rival = sim.spec_of(job.move.cause.fields["job"])
        sim.require(spec.preemptible and rival.priority > spec.priority, rule, key)
    elif (
        not any(each.spec.priority > spec.priority for each in sim.state.jobs.values())
        or not spec.preemptible
    ):
        has_failed = any(other.job_id == job.id for other in sim.failed_to_save) and not sim.restores
        sim.require(not has_failed, rule, f"{key} could not save before")
        for slot in job.move.destination:
            instance = sim.controller.instance(sim.state.nodes[slot.node_id].instance_id)
            sim.require(instance and instance.agent.settings, Rule.DESTINATION_FIRST, key)


def _check_counts(sim, job):
    """By its attempts: one that never reached its agent, or whose ending did not, may count as a rerun."""
    endings = [(key, *ending) for key, ending in sim.endings.items() if key.job_id == job.id]
    failed = {key.attempt for key, outcome, code in endings if outcome in _OWN_FAULTS and code}
    stopped = {key.attempt for key in (*sim.saved_on_request, *sim.failed_to_save) if key.job_id == job.id}
    is_fair = job.failures <= len(failed) and job.interruptions <= job.attempts - len(stopped)
    sim.require(is_fair, Rule.MOVES_ARE_FREE, f"{job.id}: {job.failures} and {job.interruptions}, {endings}")
