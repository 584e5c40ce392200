"""Where a job's files land, in the user's folder and in the working copies of later jobs."""

from __future__ import annotations

from collections.abc import Iterable

from tidemill.model.jobs import Submission, split_id
from tidemill.schema.views import OutputView
from tidemill.store.store import Store


def outputs_of(store: Store, job_id: str) -> list[OutputView]:
    """Of a job, a member, or all the members of an array."""
    number, member = split_id(job_id)
    rows = store.history.last_outputs(number, member)
    return _views(store, number, ((row.member, row.rank, row.outputs) for row in rows))


def checkpoints_of(store: Store, job_id: str) -> list[OutputView]:
    number, member = split_id(job_id)
    return _views(store, number, store.history.last_checkpoints(number, member))


def source_of(store: Store, job_id: str) -> list[OutputView]:
    """All members and ranks share one snapshot."""
    snapshot = store.history.submission(split_id(job_id)[0]).spec.snapshot
    return [OutputView(job_id, "", snapshot, snapshot)] if snapshot else []


def _views(store: Store, number: int, rows: Iterable[tuple[int, int, str]]) -> list[OutputView]:
    submission = store.history.submission(number)
    return [
        OutputView(
            submission.job_id(member), folder_of(submission, member, rank), manifest, submission.spec.snapshot
        )
        for member, rank, manifest in rows
    ]


def folder_of(submission: Submission, member: int, rank: int) -> str:
    stem = submission.spec.name.replace("/", "_") or submission.id
    folders = [f"{stem}.{member}" if submission.spec.array else "", f"rank-{rank}" if rank else ""]
    return "/".join(filter(None, folders))
