"""How much of its duration and its timeout a job has left. Only work that a checkpoint holds is counted."""

from __future__ import annotations

import math

from tidemill.core.scheduling.requirements import Work
from tidemill.core.state import State
from tidemill.model.jobs import JobRecord, JobState, Outcome
from tidemill.model.resources import GIB

OVERRUN = 0.02  # a deadline holds for a job that takes this much longer than it said
_SAVES_FIRST = (Outcome.STOPPED, Outcome.INTERRUPTED)


def keep_saved(state: State, job: JobRecord) -> None:
    """For an attempt that has ended."""
    saved_at = [slot.checkpoint.at for slot in job.slots if slot.checkpoint]
    if saved_at and job.spec.resumable and job.spec.duration_s:
        job.progress_s += _worked_s(state, job, min(saved_at))
    endings = [slot.ending for slot in job.slots if slot.ending]
    if saved_at and all(x.outcome in _SAVES_FIRST and not x.checkpoint_problem for x in endings):
        job.timeout_used_s += min(x.command_s for x in endings)


def left_s(state: State, job: JobRecord, now: float | None = None) -> float:
    """0 if it stated no duration, or has outrun it."""
    running_s = _worked_s(state, job, now or state.now) if job.state is JobState.RUNNING else 0.0
    return max(0.0, (job.spec.duration_s or 0.0) - job.progress_s - running_s)


def expected_left_s(state: State, job: JobRecord) -> float:
    """Of a running job. Without a duration to go by, it runs as long again as it has."""
    if job.spec.duration_s:
        return left_s(state, job)
    return job.earlier_run_s + state.now - (job.slots[0].started_at or state.now)


def work_of(state: State, job: JobRecord) -> Work | None:
    """None where it would change no choice. It stays the same while the job is queued."""
    # In whole GiB, so that jobs that are alike still share a class.
    size_bytes = round(job.checkpoint_bytes / GIB) * GIB
    if not (job.spec.deadline or (size_bytes and job.checkpoint_region)):
        return None
    return Work(
        job.submission.deadline_at,
        math.ceil(left_s(state, job)),
        OVERRUN * (job.spec.duration_s or 0.0),
        job.spec.resumable and not job.failed_to_save,
        job.spec.queue_timeout_s is None and left_s(state, job) > 0,
        job.interruptions if job.spec.deadline else 0,
        job.checkpoint_region if size_bytes else "",
        size_bytes,
    )


def _worked_s(state: State, job: JobRecord, until: float) -> float:
    """By the present attempt, which first had to fetch and load a checkpoint unless it is the first."""
    loading_s = state.timings.restart_s + job.checkpoint_bytes / state.timings.transfer_bytes_per_s
    return max(0.0, until - (job.slots[0].started_at or until) - (loading_s if job.attempts > 1 else 0.0))
