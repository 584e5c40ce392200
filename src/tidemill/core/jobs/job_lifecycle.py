"""A job's life: admission, dependencies, cancelling, and its end."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Mapping

from tidemill.core.effects import Notify, StopAttempt
from tidemill.core.events import CancelAsked, Retried, Submitted
from tidemill.core.scheduling import reservations
from tidemill.core.scheduling.waiting_jobs import JobRequirements
from tidemill.core.state import Group, State
from tidemill.core.timers import Alarm
from tidemill.model.jobs import EXIT_TIMED_OUT, JOB_CHANGES, JobRecord, JobState, Submission
from tidemill.model.reasons import Reason, Why

MAX_ADMITTED_PER_STEP = 2500  # of each array, so that a large one makes no step long


def on_submitted(state: State, event: Submitted) -> None:
    groups = []
    for submission in event.submissions:
        state.changes.submissions.append(submission)
        group = _new_group(state, submission, {})
        group.jobs = event.stored.get(submission.id) or _new_jobs(state, submission)
        group.backlog = deque(group.jobs.values())
        state.jobs.update(group.jobs)
        state.held_back.update(group.jobs)
        if submission.spec.hold:
            state.holds[submission.spec.hold] = group.backlog[0]
        groups.append(group)
    _open(state, groups, event.ended)


def _new_jobs(state: State, submission: Submission) -> dict[str, JobRecord]:
    members = range(submission.spec.array or 1)
    jobs = [JobRecord(submission.job_id(member), submission, member, state.now) for member in members]
    for job in jobs:
        state.save_job(job)
    return {job.id: job for job in jobs}


def on_retried(state: State, event: Retried) -> None:
    for job in event.jobs:
        if group := state.groups.get(job.submission.id):
            group.unsuccessful -= 1
            job.submission = group.submission
        move(state, job, JobState.QUEUED)
        job.failures = job.interruptions = job.boot_failures = job.least_scratch_bytes = 0
        job.cancelling, job.cancelled_by, job.exit_code, job.ended_at = False, "", None, None
        job.slots, job.queued_at = [], state.now
    take_in(state, event.jobs, event.ended, event.unsuccessful)


def take_in(
    state: State, jobs: Iterable[JobRecord], ended: Mapping[str, JobState], unsuccessful: Mapping[str, int]
) -> None:
    """Makes jobs live: retried ones, or those read back at a start."""
    groups: dict[str, Group] = {}
    for job in jobs:
        group = state.groups.get(job.submission.id) or _new_group(state, job.submission, unsuccessful)
        groups[job.submission.id] = group
        state.jobs[job.id] = group.jobs[job.id] = job
        if job.spec.hold:
            state.holds[job.spec.hold] = job
        if job.state is JobState.RUNNING or job.slots:
            group.admitted += 1
            state.running += job.state is JobState.RUNNING
        else:
            group.backlog = group.backlog or deque()
            group.backlog.append(job)
            state.held_back.add(job.id)
    _open(state, groups.values(), ended)


def _open(state: State, groups: Collection[Group], ended: Mapping[str, JobState]) -> None:
    doomed = [(group, _await_dependencies(state, group, ended)) for group in groups]
    for group, culprit in doomed:
        if culprit:
            _pass_down(state, _cancel_dependent(state, group, culprit, ended[culprit]))
    for group in groups:
        _admit(state, group)


def admit_more(state: State) -> None:
    """Goes on with the arrays that had more members to admit than one step takes."""
    unfinished, state.admitting = state.admitting, {}
    for submission_id, waited in unfinished.items():
        if group := state.groups.get(submission_id):
            _admit(state, group, waited=waited)


def on_cancel_asked(state: State, event: CancelAsked) -> None:
    for job_id in event.ids:
        if group := state.groups.get(job_id):
            # Last first, so that a member's end admits none that is about to be cancelled.
            for job in reversed(list(group.jobs.values())):
                cancel(state, job, event.reason)
        elif job_id in state.jobs:
            cancel(state, state.jobs[job_id], event.reason)


def cancel(state: State, job: JobRecord, reason: Reason) -> None:
    if job.state is JobState.QUEUED:
        finish(state, job, JobState.CANCELLED, reason)
    elif job.state is JobState.RUNNING and not job.cancelling:
        job.cancelling, job.reason = True, reason
        stop_ranks(state, job)


def stop_ranks(state: State, job: JobRecord) -> None:
    """Asks every running rank to end, and gives up those that are still to come."""
    for rank in job.wanted_ranks:
        reservations.withdraw(state, job, rank)
    job.wanted_ranks = ()
    for slot in job.slots:
        if slot.ending is None and not slot.stop_asked:
            slot.stop_asked = True
            state.effects.append(StopAttempt(slot.node_id, slot.key))
    state.save_job(job)


def move(state: State, job: JobRecord, to: JobState, reason: Reason | None = None) -> None:
    if to not in JOB_CHANGES[job.state]:
        raise AssertionError(f"job {job.id} cannot go from {job.state.value} to {to.value}")
    state.running += (to is JobState.RUNNING) - (job.state is JobState.RUNNING)
    job.state, job.reason = to, reason
    state.save_job(job)


def requeue(state: State, job: JobRecord, reason: Reason) -> None:
    move(state, job, JobState.QUEUED, reason)
    job.slots, job.queued_at = [], state.now
    _line_up(state, job)


def finish(
    state: State,
    job: JobRecord,
    to: JobState,
    reason: Reason | None,
    exit_code: int | None = None,
    at: float | None = None,
) -> None:
    _pass_down(state, _end(state, job, to, reason, exit_code, at))


def on_queue_timeout(state: State, job_id: str) -> None:
    job = state.jobs.get(job_id)
    if job and job.state is JobState.QUEUED and job.id not in state.held_back:
        reason = Why.QUEUE_TIMEOUT(timeout_s=job.spec.queue_timeout_s)
        finish(state, job, JobState.FAILED, reason, EXIT_TIMED_OUT)


def watch_queue_time(state: State, job: JobRecord) -> None:
    if job.spec.queue_timeout_s is not None:
        state.timers.set(
            Alarm.QUEUE_TIMEOUT, job.id, min(job.queued_at, state.now) + job.spec.queue_timeout_s
        )


def _new_group(state: State, submission: Submission, unsuccessful: Mapping[str, int]) -> Group:
    requirements = JobRequirements.of(submission.spec, submission.user, submission.remote)
    if job_class := state.job_classes.get(requirements):
        requirements = job_class.requirements  # one copy for the many
    group = state.groups[submission.id] = Group(
        submission, requirements, unsuccessful=unsuccessful.get(submission.id, 0)
    )
    return group


def _await_dependencies(state: State, group: Group, ended: Mapping[str, JobState]) -> str:
    """Returns the id of a dependency that has already let the group down, if there is one."""
    spec = group.submission.spec
    for target in (*spec.after, *spec.after_any):
        if target in state.jobs or target in state.groups:
            group.awaited.add(target)
            state.dependents.setdefault(target, {})[group.submission.id] = group
        elif target in spec.after and ended[target] is not JobState.SUCCEEDED:
            return target
    return ""


def _admit(state: State, group: Group, *, waited: bool = False) -> None:
    if group.submission.id in state.admitting:
        return
    limit, last = group.submission.spec.max_parallel, group.admitted + MAX_ADMITTED_PER_STEP
    while group.backlog and not group.awaited and (not limit or group.admitted < limit):
        if group.admitted == last:
            state.admitting[group.submission.id] = waited
            return
        job = group.backlog.popleft()
        if job.state is JobState.QUEUED:
            state.held_back.remove(job.id)
            group.admitted += 1
            if waited and job.spec.queue_timeout_s is not None:
                job.queued_at = state.now  # waiting for other jobs is not waiting for a machine
                state.save_job(job)
            _line_up(state, job)
    group.backlog = group.backlog or None


def _line_up(state: State, job: JobRecord) -> None:
    reservations.enqueue(state, job)
    watch_queue_time(state, job)


def _end(
    state: State,
    job: JobRecord,
    to: JobState,
    reason: Reason | None,
    exit_code: int | None = None,
    at: float | None = None,
) -> list[tuple[str, JobState]]:
    """Returns the ids that have thereby ended: the job's, and perhaps its array's."""
    group = state.groups[job.submission.id]
    if job.id in state.held_back:
        state.held_back.remove(job.id)
    else:
        group.admitted -= 1
        if job.state is JobState.QUEUED:
            reservations.withdraw(state, job)
    move(state, job, to, reason)
    job.exit_code, job.ended_at = exit_code, state.now if at is None else at
    del state.jobs[job.id], group.jobs[job.id]
    state.holds.pop(job.spec.hold, None)
    state.timers.clear(Alarm.QUEUE_TIMEOUT, job.id)
    group.unsuccessful += to is not JobState.SUCCEEDED
    _admit(state, group, waited=True)
    if group.jobs:
        return [(job.id, to)]
    del state.groups[group.submission.id]
    if not job.spec.array:
        state.effects.append(Notify("job_ended", job.id, _summary(group, to.value, reason)))
        return [(job.id, to)]
    whole = JobState.FAILED if group.unsuccessful else JobState.SUCCEEDED
    counts = f"{job.spec.array - group.unsuccessful} of {job.spec.array} succeeded"
    state.effects.append(Notify("job_ended", group.submission.id, _summary(group, "ended", counts)))
    return [(job.id, to), (group.submission.id, whole)]


def _summary(group: Group, verb: str, detail: Reason | str | None) -> str:
    name = group.submission.spec.name
    return f"job {group.submission.id}{f' ({name})' if name else ''} {verb}{f': {detail}' if detail else ''}"


def _pass_down(state: State, endings: list[tuple[str, JobState]]) -> None:
    """A list rather than recursion, since a pipeline may be thousands of jobs deep."""
    while endings:
        target, result = endings.pop()
        for group in state.dependents.pop(target, {}).values():
            group.awaited.discard(target)
            if result is not JobState.SUCCEEDED and target in group.submission.spec.after:
                endings += _cancel_dependent(state, group, target, result)
            else:
                _admit(state, group, waited=True)


def _cancel_dependent(
    state: State, group: Group, target: str, result: JobState
) -> list[tuple[str, JobState]]:
    is_cancelled = result is JobState.CANCELLED
    reason = Why.DEPENDENCY_CANCELLED(job=target) if is_cancelled else Why.DEPENDENCY_FAILED(job=target)
    backlog, group.backlog = group.backlog or (), None
    endings = []
    for job in backlog:
        if job.state is JobState.QUEUED:
            job.cancelled_by = target
            endings += _end(state, job, JobState.CANCELLED, reason)
    return endings
