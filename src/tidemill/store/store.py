"""Writing the core's changes, and reading back what it needs to carry on."""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from tidemill.common.records import to_json
from tidemill.model.changes import DAY_S, HOUR_S, Changes, Stored
from tidemill.model.errors import StoreError
from tidemill.model.jobs import AttemptKey, JobRecord, JobState, Slot, Submission, split_id
from tidemill.model.nodes import NodeState
from tidemill.store import codec, restores, revisions
from tidemill.store.database import Database, storable
from tidemill.store.history import JobHistory
from tidemill.store.usage import UsageReports

MAX_NOTES = 10_000
_SPENDING_DAYS = 32


@dataclass(frozen=True)
class SubmissionAttachments:
    """What is committed with a submission, but is no business of the core. By submission number."""

    idempotency_key: str = ""
    rows: Mapping[int, Sequence[Sequence[str]]] = field(default_factory=dict)
    sealed_secrets: Mapping[int, bytes] = field(default_factory=dict)
    # The submitter's variables, for all of them: a keyed fingerprint, by which equal ones are kept once,
    # and the variables sealed.
    inherited: tuple[str, bytes] | None = field(default=None, repr=False)
    heirs: Sequence[int] = ()  # with a revision: the submissions that get those variables, if they have none


class Store:
    def __init__(self, path: Path | None) -> None:
        self.database = Database(path)
        self.history = JobHistory(self.database)
        self.usage = UsageReports(self.database)

    def close(self) -> None:
        self.database.close()

    def commit(
        self, changes: Changes, attachments: SubmissionAttachments | None = None, *, sync: bool = True
    ) -> None:
        if not changes:
            return
        with self.database.transaction(sync=sync) as db:
            if changes.submissions:
                _insert_submissions(db, changes.submissions, attachments or SubmissionAttachments())
            elif attachments:
                _attach(db, attachments)
            if changes.revisions or changes.dropped_checkpoints:
                revisions.write(db, changes)
            if changes.jobs:
                sql = "INSERT OR REPLACE INTO jobs VALUES (?,?,?,'',?,?,?,?,?,?,?,?,?)"
                db.executemany(sql, map(_job_row, changes.jobs.values()))
            if changes.attempts:
                sql = "INSERT OR REPLACE INTO attempts VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)"
                db.executemany(sql, map(_attempt_row, changes.attempts))
                if self.usage.unsaved:
                    self.usage.write(db, (slot.key for slot in changes.attempts))
            for job_id, usd in changes.late_costs.items():
                sql = "UPDATE jobs SET cost_usd = cost_usd + ? WHERE number = ? AND member = ?"
                db.execute(sql, [usd, *_place(job_id)])
                self.history.forget({split_id(job_id)[0]})
            _write_fleet(db, changes)
            if changes.rolled_back_at is not None:
                restores.skip_numbers(db, changes.rolled_back_at)
            if changes.reconciled:
                db.execute("UPDATE last_restore SET reconciling = 0")
        self.history.forget({job.submission.number for job in changes.jobs.values()})

    def load(self, now: float) -> Stored:
        try:
            return self._load(now)
        except (ValueError, TypeError, KeyError) as error:
            raise StoreError(
                f"The state holds a record that cannot be read ({error}). `tidemill down` still ends this "
                "home's machines; then restore a backup."
            ) from error

    def _load(self, now: float) -> Stored:
        rows, column = self.database.rows, self.database.column
        jobs = self.read_jobs(
            "state IN ('queued', 'running') AND +number IN (SELECT number FROM submissions)"
        )
        first_hour = int(now - _SPENDING_DAYS * DAY_S) // HOUR_S
        spent = rows(
            "SELECT hour / 24, user, sum(usd) FROM spend WHERE hour >= ? GROUP BY 1, 2", [first_hour]
        )
        launches = column("SELECT record FROM launches WHERE NOT settled")
        return Stored(
            jobs=jobs,
            unsuccessful=self.unsuccessful_members(jobs),
            ended=self.ended_dependencies({job.submission: None for job in jobs}),
            nodes=[codec.load_node(text) for text in column("SELECT record FROM nodes WHERE gone = 0")],
            launches=[codec.load_launch(text) for text in launches],
            unsent=set(column("SELECT id FROM launches WHERE NOT settled AND parameters IS NULL")),
            launch_ids=set(column("SELECT id FROM launches")),
            drains=dict(rows("SELECT name, user FROM drains")),
            spot_history=list(map(codec.load_spot_history, column("SELECT record FROM spot_history"))),
            restore=restores.last_restore(self.database),
            last_job=self.next_number() - 1,
            nodes_ever=self.database.value(restores.NEXT_NODE) - 1,
            spent={(day, user): usd for day, user, usd in spent},
        )

    def read_jobs(self, condition: str, parameters: Sequence[object] = ()) -> list[JobRecord]:
        """`condition` is SQL over the jobs table, and never holds users' text."""
        rows = self.database.rows(f"SELECT * FROM jobs WHERE {condition} ORDER BY number, member", parameters)
        submissions = {number: self.history.submission(number) for number in {row[0] for row in rows}}
        return [_job(submissions[row[0]], row, self.history) for row in rows]

    def unsuccessful_members(self, jobs: Iterable[JobRecord]) -> dict[str, int]:
        """For the arrays of these jobs: how many of the other members failed or were cancelled."""
        arrays = [job for job in jobs if job.spec.array]
        leaving = Counter(
            job.submission for job in arrays if job.state in (JobState.FAILED, JobState.CANCELLED)
        )
        counts = {}
        for submission in dict.fromkeys(job.submission for job in arrays):
            members = self.history.summary(submission.number).members
            counts[submission.id] = members["failed"] + members["cancelled"] - leaving[submission]
        return counts

    def ended_dependencies(self, submissions: Iterable[Submission]) -> dict[str, JobState]:
        targets = {target for each in submissions for target in each.spec.dependencies}
        states = {target: self.history.state_of(target) for target in targets}
        return {target: state for target, state in states.items() if state is not None}

    def next_number(self) -> int:
        return int(self.database.value(restores.NEXT_JOB))

    def receipt(self, idempotency_key: str) -> list[str] | None:
        text = self.database.value("SELECT ids FROM receipts WHERE key = ?", [storable(idempotency_key)])
        return None if text is None else list(json.loads(text))

    def sealed_secrets(self, number: int) -> bytes | None:
        sql = "SELECT sealed_secrets FROM submissions WHERE number = ?"
        return cast("bytes | None", self.database.value(sql, [number]))

    def sealed_variables(self, number: int) -> bytes | None:
        sql = "SELECT sealed FROM inherited JOIN variables USING (fingerprint) WHERE number = ?"
        return cast("bytes | None", self.database.value(sql, [number]))

    def launch_parameters(self, launch_id: str) -> dict[str, Any] | None:
        text = self.database.value("SELECT parameters FROM launches WHERE id = ?", [launch_id])
        return None if text is None else dict(json.loads(text))

    def node_settings(self, launch_id: str) -> dict[str, Any]:
        """As they were when the machine was launched, whatever the config says now."""
        text = self.database.value("SELECT node_settings FROM launches WHERE id = ?", [launch_id])
        return dict(json.loads(text))

    def fix_launch(
        self, launch_id: str, parameters: Mapping[str, Any], node_settings: Mapping[str, Any]
    ) -> bool:
        """Stores the exact request before it is sent. False if it was settled or fixed meanwhile."""
        sql = (
            "UPDATE launches SET parameters = ?, node_settings = ? "
            "WHERE id = ? AND NOT settled AND parameters IS NULL"
        )
        return self.database.write(sql, [to_json(parameters), to_json(node_settings), launch_id]) == 1

    def save_checkpoint(self, key: AttemptKey, manifest: str) -> None:
        sql = "INSERT OR REPLACE INTO checkpoints VALUES (?,?,?,?)"
        self.database.write(sql, [*_place(key.job_id), key.rank, manifest])

    def checkpoint(self, job_id: str, rank: int) -> str:
        """The rank's own last one, or else rank 0's: in data-parallel training only that rank saves."""
        sql = (
            "SELECT manifest FROM checkpoints WHERE number = ? AND member = ? AND rank IN (0, ?) "
            "ORDER BY rank DESC"
        )
        return str(self.database.value(sql, [*_place(job_id), rank]) or "")


def _place(job_id: str) -> tuple[int, int]:
    number, member = split_id(job_id)
    return number, member or 0


def _insert_submissions(
    db: sqlite3.Connection, submissions: Sequence[Submission], attachments: SubmissionAttachments
) -> None:
    for each in submissions:
        spec, number = each.spec, each.number
        name, user, hold = map(storable, (spec.name, each.user, spec.hold))
        secrets = attachments.sealed_secrets.get(number)
        # The spec keeps its defaults too: they may change between versions, and a stored job must not.
        db.execute(
            "INSERT INTO submissions VALUES (?,?,?,?,?,?,?,?,?,0)",
            [number, name, user, each.remote, each.submitted_at, hold, spec.snapshot, to_json(spec), secrets],
        )
        targets = dict.fromkeys(spec.dependencies)
        db.executemany("INSERT INTO dependencies VALUES (?,?)", [(target, number) for target in targets])
        rows = enumerate(attachments.rows.get(number, ()))
        db.executemany(
            "INSERT INTO table_rows VALUES (?,?,?)", ((number, n, to_json(row)) for n, row in rows)
        )
    if attachments.inherited:
        db.execute("INSERT OR IGNORE INTO variables VALUES (?,?)", attachments.inherited)
        fingerprint, _ = attachments.inherited
        db.executemany(
            "INSERT INTO inherited VALUES (?,?)", [(each.number, fingerprint) for each in submissions]
        )
    if attachments.idempotency_key:
        ids = to_json([each.id for each in submissions])
        receipt = [storable(attachments.idempotency_key), ids, submissions[0].submitted_at]
        db.execute("INSERT INTO receipts VALUES (?,?,?)", receipt)


def _attach(db: sqlite3.Connection, attachments: SubmissionAttachments) -> None:
    """To submissions that are stored already."""
    for number, sealed in attachments.sealed_secrets.items():
        db.execute("UPDATE submissions SET sealed_secrets = ? WHERE number = ?", [sealed, number])
    if attachments.inherited:
        db.execute("INSERT OR IGNORE INTO variables VALUES (?,?)", attachments.inherited)
        heirs = [(number, attachments.inherited[0]) for number in attachments.heirs]
        db.executemany("INSERT OR IGNORE INTO inherited VALUES (?,?)", heirs)


def _write_fleet(db: sqlite3.Connection, changes: Changes) -> None:
    for node in changes.nodes.values():
        db.execute(
            "INSERT INTO nodes VALUES (?,?,?) "
            "ON CONFLICT (id) DO UPDATE SET gone = excluded.gone, record = excluded.record",
            [node.id, node.state is NodeState.GONE, codec.dump_node(node)],
        )
    for launch in changes.launches:
        db.execute(
            "INSERT INTO launches (id, record) VALUES (?,?)",
            [launch.order.launch_id, to_json(launch)],
        )
    for launch_id in changes.settled_launches:
        db.execute("UPDATE launches SET settled = 1, parameters = NULL WHERE id = ?", [launch_id])
    for name, user in changes.drains.items():
        db.execute("DELETE FROM drains WHERE name = ?", [name])
        if user is not None:
            db.execute("INSERT INTO drains VALUES (?,?)", [name, storable(user)])
    for key, history in changes.spot_history.items():
        db.execute("INSERT OR REPLACE INTO spot_history VALUES (?,?,?)", [*key, to_json(history)])
    if changes.charges:
        db.executemany(
            "INSERT INTO spend VALUES (?,?,?,?,?,?,?) "
            "ON CONFLICT (hour, pool, user, job_id, region, is_transfer) "
            "DO UPDATE SET usd = usd + excluded.usd",
            (
                (a.hour, a.pool, storable(a.user), a.job_id, a.region, a.is_transfer, usd)
                for a, usd in changes.charges.items()
            ),
        )
    if changes.notes:
        notes = (
            (x.at, x.kind, storable(x.subject), storable(x.text), " ".join(x.jobs)) for x in changes.notes
        )
        db.executemany("INSERT INTO notes VALUES (?,?,?,?,?)", notes)
        db.execute("DELETE FROM notes WHERE rowid <= (SELECT max(rowid) FROM notes) - ?", [MAX_NOTES])


def _job_row(job: JobRecord) -> tuple[object, ...]:
    return (
        *(job.submission.number, job.index, job.state.value, job.exit_code, job.attempts, job.cost_usd),
        *(job.queued_at, job.started_at, job.ended_at, job.cancelled_by, codec.dump_progress(job)),
        job.reason.as_json if job.reason else "",
    )


def _job(submission: Submission, row: Sequence[Any], history: JobHistory) -> JobRecord:
    _, member, state, words, exit_code, attempts, cost_usd, queued_at = row[:8]
    started_at, ended_at, culprit, progress, coded_reason = row[8:]
    reason = codec.load_reason(coded_reason) if coded_reason else codec.reason_from(words)
    job = JobRecord(
        submission.job_id(member), submission, member, queued_at, JobState(state), reason, exit_code, attempts
    )
    job.cost_usd, job.started_at, job.ended_at, job.cancelled_by = cost_usd, started_at, ended_at, culprit
    codec.load_progress(job, progress, history.revision)
    return job


def _attempt_row(slot: Slot) -> tuple[object, ...]:
    start = (*_place(slot.job_id), slot.attempt, slot.rank, slot.node_id, slot.started_at)
    if (end := slot.ending) is None:
        return (*start, None, None, None, "", "", "", "", 0, 0)
    detail = storable(str(end.cause or end.detail))
    move = to_json(slot.move) if slot.move else ""
    return (
        *start,
        end.ended_at,
        end.outcome.value,
        end.exit_code,
        detail,
        end.outputs,
        move,
        storable(end.usage),
        end.stdout_bytes,
        end.stderr_bytes,
    )
