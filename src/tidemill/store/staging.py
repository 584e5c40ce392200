"""Writing a large array's members a batch at a time, before its submission is committed.

Until then nothing shows or loads them, so it is still accepted whole or not at all. They do use up their
number, so that no other submission can take them for its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from tidemill.common.records import to_json
from tidemill.model.jobs import JobRecord
from tidemill.store.database import Database


def write(database: Database, jobs: Sequence[JobRecord], rows: Sequence[Sequence[str]]) -> None:
    """`jobs` are new. `rows` are all those of their submission's table, if it has one."""
    with database.transaction() as db:
        db.executemany(
            "INSERT INTO jobs (number, member, queued_at, state, reason, attempts, cost_usd, cancelled_by, "
            "progress) VALUES (?, ?, ?, 'queued', '', 0, 0, '', '')",
            [(job.submission.number, job.index, job.queued_at) for job in jobs],
        )
        db.executemany(
            "INSERT INTO table_rows VALUES (?,?,?)",
            [(job.submission.number, job.index, to_json(rows[job.index])) for job in jobs if rows],
        )


def abandoned(database: Database) -> list[int]:
    """The numbers that have members and no submission. Ask only while nothing is being staged."""
    return database.column(
        "SELECT DISTINCT number FROM jobs WHERE state = 'queued' EXCEPT SELECT number FROM submissions"
    )


def discard(database: Database, number: int) -> None:
    with database.transaction() as db:
        for table in ("jobs", "table_rows"):
            db.execute(
                f"DELETE FROM {table} WHERE number = ?1 "
                "AND NOT EXISTS (SELECT 1 FROM submissions WHERE number = ?1)",
                [number],
            )
