"""What must be true of the jobs and the queue after every step."""

from __future__ import annotations

from collections import Counter

from tidemill.core.jobs.records import LiveSubmission
from tidemill.core.scheduling import reservations
from tidemill.core.scheduling.records import WHOLE_JOB
from tidemill.core.state import State
from tidemill.core.timers import Timer
from tidemill.model.jobs import LIVE_STATES, JobRecord, JobState


def check(state: State) -> None:
    jobs, waiting = state.jobs, _waiting_ranks(state)
    members = {job for live in jobs.submissions.values() for job in live.jobs.values()}
    assert members == {*jobs.values()}, "the members of submissions"
    assert jobs.running == sum(job.state is JobState.RUNNING for job in members), "the running count"
    assert jobs.holds == {job.spec.hold: job for job in members if job.spec.hold}, "the holds"
    preemptible = (job for job in members if job.state is JobState.RUNNING and job.spec.preemptible)
    assert jobs.preemptible_priorities == Counter(x.spec.priority for x in preemptible), "the preemptible"
    moving = {job.id: job for job in members if job.move and job.move.destination}
    assert jobs.moving == moving, "the jobs that move"
    assert jobs.held_back | waiting.keys() <= jobs.keys(), "a job waits after its end"
    assert state.queue.waited_s.keys() <= waiting.keys(), "a job overflows outside the queue"
    if any(job_class.overflow_wait for job_class in state.queue.classes.values()):
        assert state.timers.is_set(Timer.OVERFLOW, "") or state.reschedule, "an overflow has no timer"
    grouped = [(live.group, live) for live in jobs.submissions.values() if live.group]
    assert jobs.groups == {group.key: group for group, _ in grouped}, "the groups"
    for group in jobs.groups.values():
        admitted = [live.admitted for its, live in grouped if its is group]
        assert (group.submissions, group.admitted) == (len(admitted), sum(admitted)), "the counts of a group"
        assert group.waiting.keys() <= jobs.submissions.keys(), "a submission waits after its end"
    for live in jobs.submissions.values():
        _check_submission(state, live)
    for job in jobs.values():
        _check_job(state, job, waiting.get(job.id, []))


def _waiting_ranks(state: State) -> dict[str, list[int]]:
    """By job."""
    found: dict[str, list[int]] = {}
    for requirements, job_class in state.queue.classes.items():
        assert job_class.entries and job_class.pools == requirements.pools(state.policy), f"{requirements}"
        ages = sorted((entry.job.queued_at, entry) for entry in job_class.entries)
        assert job_class.by_age is None or list(job_class.by_age) == ages, "the ages of a class"
        for *_, rank, job in job_class.entries:
            found.setdefault(job.id, []).append(rank)
            is_filed = rank != WHOLE_JOB or reservations.requirements_of(state, job) == requirements
            assert is_filed, f"job {job.id} is in the wrong class"
    return found


def _check_submission(state: State, live: LiveSubmission) -> None:
    jobs, name = state.jobs, live.submission.id
    held_back = {job.id for job in live.backlog or () if job.state is JobState.QUEUED}
    assert live.jobs and held_back == jobs.held_back & live.jobs.keys(), f"the backlog of {name}"
    assert live.admitted == len(live.jobs) - len(held_back), f"the admitted count of {name}"
    waits_for_room = live.is_at_limit and (not live.group or name in live.group.waiting)
    is_limited = live.awaited or waits_for_room or name in jobs.admitting
    assert is_limited or not held_back, f"{name} is held back for no reason"
    for target in live.awaited:
        assert jobs.is_live(target) and name in jobs.dependents[target], f"{name} awaits {target} in vain"


def _check_job(state: State, job: JobRecord, waiting_ranks: list[int]) -> None:
    reserved = [slot.rank for slot in job.slots if not slot.attempt]
    assert job.state in LIVE_STATES, f"job {job.id} has ended"
    assert not job.move or (job.state is JobState.RUNNING and job.spec.resumable), f"job {job.id} moves"
    if job.state is JobState.RUNNING:
        assert any(slot.is_running for slot in job.slots), f"job {job.id} runs nowhere"
        assert sorted(waiting_ranks + reserved) == sorted(job.wanted_ranks), f"the ranks of job {job.id}"
        return
    places = [job.id in state.jobs.held_back, waiting_ranks == [WHOLE_JOB], bool(job.slots)]
    assert sum(places) == 1, f"job {job.id} is held back, queued, reserved: {places}"
    assert not job.slots or reserved == [*range(job.spec.nodes)], f"job {job.id} is reserved in part"
    if job.spec.queue_timeout_s is not None and not places[0]:
        assert state.timers.is_set(Timer.QUEUE_TIMEOUT, job.id), f"job {job.id} has no timer"
