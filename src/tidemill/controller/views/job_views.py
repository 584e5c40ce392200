"""Jobs as people see them: the stored record, with what only the live state knows."""

from __future__ import annotations

import contextlib
import re
import time
from datetime import datetime, timezone

from tidemill.common.attempt_key import AttemptKey
from tidemill.config.jobs.given_options import options_of
from tidemill.config.jobs.placeholders import shown_command
from tidemill.controller.context import Context
from tidemill.links import log_path
from tidemill.model.errors import InputError, NotFoundError
from tidemill.model.jobs import JobState, Submission, split_id
from tidemill.model.reasons import Reason, Why
from tidemill.model.resources import GIB, MILLI
from tidemill.protocol.wire import STREAMS
from tidemill.schema import views
from tidemill.store.history import Search

_ID = re.compile(r"[1-9][0-9]{0,14}(\.(0|[1-9][0-9]{0,8}))?")
_MEMBER = re.compile(r"(.+)\.(0|[1-9][0-9]{0,8})", re.DOTALL)
_STATES = [state.value for state in JobState]


def iso(at: float) -> str:
    return datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="microseconds")


def iso_or_none(at: float | None) -> str | None:
    return None if at is None else iso(at)


def resolve(context: Context, ref: str, user: str | None = None) -> tuple[Submission, str]:
    """The submission and the id that `ref` means. Of several with one name, the user's own newest."""
    history = context.store.history

    def named(name: str) -> int | None:
        return (history.newest_named(name, user) if user else None) or history.newest_named(name)

    candidates = [split_id(ref)] if _ID.fullmatch(ref) else []
    if not candidates or history.state_of(ref) is None:
        candidates = [(number, None)] if (number := named(ref)) else []
        if (match := _MEMBER.fullmatch(ref)) and (number := named(match[1])):
            candidates.append((number, int(match[2])))
    for number, member in candidates:
        submission = history.submission(number)
        if member is None:
            return submission, submission.id
        if member < submission.spec.array:
            return submission, submission.job_id(member)
    raise NotFoundError(f"There is no job {ref!r:.200}. `tidemill jobs` lists them.")


def is_array(submission: Submission, job_id: str) -> bool:
    return bool(submission.spec.array) and job_id == submission.id


class JobViews:
    """For one request."""

    def __init__(self, context: Context) -> None:
        self._context, self._history = context, context.store.history
        self._explainer = context.queries.explainer()
        self._estimated_ids = context.estimates.job_ids(context.queries)

    def one(self, submission: Submission, job_id: str) -> views.JobView:
        view = (
            self._array(submission)
            if is_array(submission, job_id)
            else self._with_history(submission, job_id)
        )
        view.options = options_of(submission.spec)
        return view

    def _with_history(self, submission: Submission, job_id: str) -> views.JobView:
        member = split_id(job_id)[1] or 0
        view = self._member(submission.number, member)
        view.history = [
            views.AttemptView(
                *(row.attempt, row.rank, row.node, iso(row.started_at), iso_or_none(row.ended_at)),
                *(row.outcome, row.exit_code, row.detail),
                self._log_bytes(AttemptKey(view.id, row.attempt, row.rank)) if row.outcome else None,
            )
            for row in self._history.attempts(submission.number, member)
        ]
        return view

    def page(self, search: Search, cursor: str | None, limit: int) -> views.JobPage:
        if search.state and search.state not in _STATES:
            raise InputError(f"There is no state {search.state!r:.50}. Use one of: {', '.join(_STATES)}.")
        if cursor and not _ID.fullmatch(cursor):
            raise InputError("That is not a cursor. Use the `next` of the page before.")
        number, member = split_id(cursor) if cursor else (0, 0)
        found = self._history.find(search, (number, member or 0) if cursor else None, limit + 1)
        rows = [
            self._array(self._history.submission(number))
            if search.fold and self._history.submission(number).spec.array
            else self._member(number, member)
            for number, member in found[:limit]
        ]
        return views.JobPage(rows, "{}.{}".format(*found[limit - 1]) if len(found) > limit else None)

    def trace(self) -> list[views.TraceRow]:
        rows: list[views.TraceRow] = []
        first_at = None
        for number, duration_s in self._history.durations():
            submission = self._history.submission(number)
            need = submission.spec.need
            first_at = submission.submitted_at if first_at is None else first_at
            submit_s = max(rows[-1].submit_s if rows else 0.0, round(submission.submitted_at - first_at, 3))
            shape = (
                need.millicpus / MILLI,
                need.memory_bytes / GIB,
                need.milligpus / MILLI,
                submission.spec.nodes,
            )
            rows.append(views.TraceRow(submit_s, max(round(duration_s, 3), 0.001), *shape))
        return rows

    def timeline(self, since_s: float, limit: int) -> list[views.SpanView]:
        spans = []
        for row in self._history.attempts_since(time.time() - since_s, limit):
            submission = self._history.submission(row.number)
            times = (iso(row.started_at), iso_or_none(row.ended_at))
            name = submission.spec.name or None
            spans.append(
                views.SpanView(
                    submission.job_id(row.member), name, row.node, *times, row.outcome, row.exit_code
                )
            )
        return spans

    def _member(self, number: int, member: int) -> views.JobView:
        submission = self._history.submission(number)
        live = self._context.queries.jobs.get(submission.job_id(member))
        job = live or self._context.store.read_jobs("number = ? AND member = ?", [number, member])[0]
        view = _outline(submission, job.id, job.state)
        _set_reason(view, self._explainer.reason(job) if live else job.reason)
        view.exit_code, view.attempts = job.exit_code, job.attempts
        view.nodes = [slot.node_id for slot in sorted(job.slots, key=lambda slot: slot.rank) if slot.attempt]
        view.cost_usd = self._context.queries.job_cost_usd(job, time.time()) if live else job.cost_usd
        view.cost_is_estimate = job.id in self._estimated_ids
        view.started_at, view.ended_at = iso_or_none(job.started_at), iso_or_none(job.ended_at)
        view.array_id = submission.id if job.spec.array else None
        if job.spec.columns and not job.spec.shell:
            view.command = shown_command(job.spec, self._history.table_row(number, member))
        return view

    def _array(self, submission: Submission) -> views.JobView:
        summary = self._history.summary(submission.number)
        view = _outline(submission, submission.id, summary.state)
        view.members, view.attempts, view.cost_usd = dict(summary.members), summary.attempts, summary.cost_usd
        view.cost_is_estimate = any(split_id(each)[0] == submission.number for each in self._estimated_ids)
        view.started_at, view.ended_at = iso_or_none(summary.started_at), iso_or_none(summary.ended_at)
        live = self._context.queries.members(submission.id)
        if live and summary.state is JobState.QUEUED:
            _set_reason(view, self._explainer.reason(next(iter(live.values()))))
        elif summary.state is JobState.SUCCEEDED:
            view.exit_code = 0
        elif not live:
            ended, lowest = (
                summary.state.value,
                "SELECT min(member) FROM jobs WHERE state = ?1 AND number = ?2",
            )
            condition = f"number = ?2 AND member = ({lowest})"
            first = self._context.store.read_jobs(condition, [ended, submission.number])[0]
            count, size = summary.members[ended], submission.spec.array
            reason = Why.MEMBERS_ENDED(
                count=count, size=size, state=ended, first=first.id, cause=first.reason
            )
            _set_reason(view, reason)
            view.exit_code = first.exit_code
        return view

    def _log_bytes(self, key: AttemptKey) -> int:
        size_bytes = 0
        for stream in STREAMS:
            with contextlib.suppress(FileNotFoundError):
                size_bytes += log_path(self._context.home.logs_dir, key, stream).stat().st_size
        return size_bytes


def _set_reason(view: views.JobView, reason: Reason | None) -> None:
    if reason:
        view.reason, view.reason_code, view.reason_fields = str(reason), reason.code, reason.fields


def _outline(submission: Submission, job_id: str, state: JobState) -> views.JobView:
    spec = submission.spec
    return views.JobView(
        id=job_id,
        name=spec.name or None,
        user=submission.user,
        queue=spec.queue,
        state=state.value,
        reason=None,
        exit_code=None,
        attempts=0,
        nodes=[],
        cost_usd=0.0,
        submitted_at=iso(submission.submitted_at),
        started_at=None,
        ended_at=None,
        command=list(spec.command),
        priority=spec.priority,
        cpus=spec.need.millicpus / MILLI,
        memory_bytes=spec.need.memory_bytes,
        gpus=spec.need.milligpus / MILLI,
        ranks=spec.nodes,
        after=[*spec.after, *spec.after_any],
        gpu_model=spec.need.gpu_model or None,
        gpu_memory_bytes=spec.need.gpu_memory_bytes or None,
        pool=spec.pool or None,
        market=spec.market or None,
        instance_type=spec.instance_type or None,
        git_commit=spec.git_commit or None,
        git_dirty=spec.git_dirty,
    )
