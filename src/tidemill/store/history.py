"""Questions about jobs, past and present."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from typing import NamedTuple

from tidemill.common.records import from_stored
from tidemill.model.changes import Note
from tidemill.model.jobs import AttemptKey, JobState, Outcome, Revision, Submission, split_id
from tidemill.model.nodes import NodeRecord
from tidemill.model.spec import JobSpec
from tidemill.store import codec, run_times
from tidemill.store.database import Database, storable
from tidemill.store.search import Search, find

_MAX_CACHED = 4096
_LAST_MEMBER = 1 << 62


class AttemptRow(NamedTuple):
    number: int
    member: int
    attempt: int
    rank: int
    node: str
    started_at: float
    ended_at: float | None
    outcome: str | None
    exit_code: int | None
    detail: str
    outputs: str
    move: str  # JSON of a MoveResult, or empty
    usage: str  # JSON of its final Totals, or empty
    stdout_bytes: int  # as they were at its end; 0 if its agent did not report that
    stderr_bytes: int

    def written_bytes(self, stream: str) -> int:
        return self.stdout_bytes if stream == "stdout" else self.stderr_bytes


class Summary(NamedTuple):
    """All the members of a submission, taken together."""

    members: dict[str, int]
    attempts: int
    cost_usd: float
    started_at: float | None
    ended_at: float | None

    @property
    def state(self) -> JobState:
        members = self.members
        if members["running"] or members["queued"]:
            return JobState.RUNNING if members["running"] else JobState.QUEUED
        if members["failed"] or members["cancelled"]:
            return JobState.FAILED if members["failed"] else JobState.CANCELLED
        return JobState.SUCCEEDED


class JobHistory:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.submission = functools.lru_cache(_MAX_CACHED)(self._read_submission)
        self.revision = functools.lru_cache(_MAX_CACHED)(self._read_revision)
        self._summaries: dict[int, Summary] = {}
        self._run_times: dict[int, tuple[Summary, run_times.RunTime]] = {}

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._summaries.pop(number, None)

    def forget_removed(self, numbers: Iterable[int]) -> None:
        self.forget(numbers)
        self.submission.cache_clear()

    def _read_submission(self, number: int) -> Submission:
        """Raises KeyError if there is none."""
        sql = "SELECT spec, user, remote, submitted_at FROM submissions WHERE number = ?"
        for spec, user, remote, at in self._database.rows(sql, [number]):
            return Submission(number, from_stored(JobSpec, json.loads(spec)), user, bool(remote), at)
        raise KeyError(number)

    def _read_revision(self, number: int, serial: int) -> Revision:
        """Raises KeyError if there is none."""
        sql = "SELECT spec, user, at, is_for_all FROM revisions WHERE number = ? AND serial = ?"
        for spec, user, at, is_for_all in self._database.rows(sql, [number, serial]):
            return Revision(
                number, serial, from_stored(JobSpec, json.loads(spec)), user, at, bool(is_for_all)
            )
        raise KeyError(number)

    def spec(self, number: int, serial: int | None) -> JobSpec:
        return (self.revision(number, serial) if serial else self.submission(number)).spec

    def spec_of(self, number: int, member: int, attempt: int = _LAST_MEMBER) -> JobSpec:
        """What that attempt ran with, or by default what the job has now."""
        sql = "SELECT max(serial) FROM job_revisions WHERE number = ? AND member = ? AND first_attempt <= ?"
        return self.spec(number, self._database.value(sql, [number, member, attempt]))

    def array_spec(self, number: int) -> JobSpec:
        """With the changes that named the whole array. Some members may have another."""
        sql = "SELECT max(serial) FROM revisions WHERE number = ? AND is_for_all"
        return self.spec(number, self._database.value(sql, [number]))

    def newest_named(self, name: str, user: str | None = None) -> int | None:
        sql = (
            "SELECT max(number) FROM submissions WHERE name = ?1 AND name != '' AND (?2 IS NULL OR user = ?2)"
        )
        number: int | None = self._database.value(sql, [storable(name), user and storable(user)])
        return number

    def newest_hold(self, name: str) -> int | None:
        sql = "SELECT max(number) FROM submissions WHERE hold = ? AND hold != ''"
        number: int | None = self._database.value(sql, [storable(name)])
        return number

    def is_pruned(self, number: int) -> bool:
        """Whether its files are gone, with or without its record."""
        pruned = self._database.value("SELECT pruned FROM submissions WHERE number = ?", [number])
        return self.is_removed(number) if pruned is None else bool(pruned)

    def is_removed(self, number: int) -> bool:
        return bool(self._database.value("SELECT 1 FROM removed WHERE number = ?", [number]))

    def summary(self, number: int) -> Summary:
        if number not in self._summaries:
            groups = self._database.rows(
                "SELECT state, count(*), sum(attempts), sum(cost_usd), min(started_at), max(ended_at) "
                "FROM jobs WHERE number = ? GROUP BY state",
                [number],
            )
            members = {state.value: 0 for state in JobState} | {group[0]: group[1] for group in groups}
            is_over = not (members["queued"] or members["running"])
            if len(self._summaries) >= _MAX_CACHED:
                self._summaries.clear()
            self._summaries[number] = Summary(
                members,
                sum(group[2] for group in groups),
                sum(group[3] for group in groups),
                min((group[4] for group in groups if group[4] is not None), default=None),
                max(group[5] for group in groups) if is_over and groups else None,
            )
        return self._summaries[number]

    def state_of(self, job_id: str) -> JobState | None:
        """Of a job, a member or a whole array; None if it is not stored."""
        number, member = split_id(job_id)
        sql = "SELECT state FROM jobs JOIN submissions USING (number) WHERE number = ? AND member = ?"
        state = self._database.value(sql, [number, member or 0])
        if state is None:
            return None
        return self.summary(number).state if member is None else JobState(state)

    def counts(self) -> dict[str, int]:
        return dict(self._database.rows("SELECT state, count(*) FROM jobs GROUP BY state"))

    def started_ids(self, since: float = 0.0) -> list[str]:
        """Of those that had not ended by then."""
        rows = self._database.rows(
            "SELECT number, member, is_array FROM jobs JOIN "
            "(SELECT number, json_extract(spec, '$.array') AS is_array FROM submissions) USING (number) "
            "WHERE attempts > 0 AND coalesce(ended_at, ?1) >= ?1",
            [since],
        )
        return [f"{number}.{member}" if is_array else str(number) for number, member, is_array in rows]

    def find(self, search: Search, after: tuple[int, int] | None, limit: int) -> list[tuple[int, int]]:
        return find(self._database, search, after, limit)

    def run_time(self, number: int, member: int | None) -> run_times.RunTime:
        """With no member, of the whole array."""
        if member is not None:
            return run_times.of_member(self._database, number, member)
        summary = self.summary(number)  # a new one whenever a member has changed
        as_of, known = self._run_times.get(number, (None, run_times.RunTime()))
        if as_of is not summary:
            if len(self._run_times) >= _MAX_CACHED:
                self._run_times.clear()
            self._run_times[number] = summary, run_times.of_array(self._database, number, known)
        return self._run_times[number][1]

    def table_row(self, number: int, member: int) -> tuple[str, ...]:
        sql = "SELECT cells FROM table_rows WHERE number = ? AND member = ?"
        return tuple(json.loads(self._database.value(sql, [number, member]) or "[]"))

    def attempts(self, number: int, member: int) -> list[AttemptRow]:
        return self._attempts("number = ? AND member = ? ORDER BY attempt, rank", [number, member])

    def node_id_of(self, key: AttemptKey) -> str | None:
        number, member = split_id(key.job_id)
        sql = "SELECT node FROM attempts WHERE number = ? AND member = ? AND attempt = ? AND rank = ?"
        return self._database.value(sql, [number, member or 0, key.attempt, key.rank]) or None

    def first_attempts(self, number: int, member: int | None, limit: int) -> list[AttemptRow]:
        members = (0, _LAST_MEMBER) if member is None else (member, member)
        condition = "number = ? AND member BETWEEN ? AND ? ORDER BY member, attempt, rank LIMIT ?"
        return self._attempts(condition, [number, *members, limit])

    def last_outputs(self, number: int, member: int | None) -> list[AttemptRow]:
        """The ranks that left outputs, in each member's last attempt that has ended."""
        members = (0, _LAST_MEMBER) if member is None else (member, member)
        return self._attempts(
            "number = ? AND member BETWEEN ? AND ? AND outputs != '' AND attempt = (SELECT max(attempt) "
            "FROM attempts WHERE number = a.number AND member = a.member AND ended_at IS NOT NULL) "
            "ORDER BY member, rank",
            [number, *members],
        )

    def outputs_up_to(self, key: AttemptKey, first_attempt: int = 0) -> str:
        """The manifest of the last that this rank left, in this attempt or before; empty if there is none."""
        number, member = split_id(key.job_id)
        sql = (
            "SELECT outputs FROM attempts WHERE number = ? AND member = ? AND attempt BETWEEN ? AND ? "
            "AND rank = ? AND outputs != '' ORDER BY attempt DESC"
        )
        parameters = [number, member or 0, first_attempt, key.attempt, key.rank]
        return str(self._database.value(sql, parameters) or "")

    def lost_outputs(self, key: AttemptKey) -> bool:
        number, member = split_id(key.job_id)
        sql = (
            "SELECT outputs = '' AND outcome = ? FROM attempts "
            "WHERE number = ? AND member = ? AND attempt = ? AND rank = ?"
        )
        return bool(
            self._database.value(sql, [Outcome.LOST.value, number, member or 0, key.attempt, key.rank])
        )

    def last_checkpoints(self, number: int, member: int | None) -> list[tuple[int, int, str]]:
        """The member, rank and manifest of each."""
        members = (0, _LAST_MEMBER) if member is None else (member, member)
        return self._database.rows(
            "SELECT member, rank, manifest FROM checkpoints WHERE number = ? AND member BETWEEN ? AND ? "
            "ORDER BY member, rank",
            [number, *members],
        )

    def attempts_since(self, since: float, limit: int) -> list[AttemptRow]:
        return self._attempts(
            "coalesce(ended_at, ?1) >= ?1 ORDER BY started_at DESC LIMIT ?2", [since, limit]
        )

    def durations(self) -> list[tuple[int, int, int, float]]:
        """Of each job that ran and has ended: its number, member and attempts, and the time that it took.

        That is the time of its last attempt, and of those that were moved.
        """
        return self._database.rows(
            "SELECT j.number, j.member, j.attempts, "
            "max(a.ended_at) - min(a.started_at) + (SELECT total(ended_at - started_at) "
            "FROM attempts WHERE number = j.number AND member = j.member AND move != '' "
            "AND attempt < j.attempts) FROM jobs j JOIN attempts a "
            "ON (a.number, a.member, a.attempt) = (j.number, j.member, j.attempts) "
            "WHERE j.ended_at IS NOT NULL GROUP BY j.number, j.member ORDER BY j.number, j.member"
        )

    def node(self, node_id: str) -> NodeRecord | None:
        text = self._database.value("SELECT record FROM nodes WHERE id = ?", [node_id])
        return codec.load_node(text) if text else None

    def host_of(self, node_id: str) -> str | None:
        """Also of a node that is gone."""
        return self._of_offer(node_id, "host")

    def zone_of(self, node_id: str) -> str | None:
        return self._of_offer(node_id, "zone")

    def _of_offer(self, node_id: str, key: str) -> str | None:
        sql = "SELECT json_extract(record, ?) FROM nodes WHERE id = ?"
        return str(self._database.value(sql, [f"$.offer.{key}", node_id]) or "") or None

    def notes(self, limit: int, about: str | None = None) -> list[Note]:
        """Newest first. `about` is a subject, a host, or the id of a job or of its array, in any case."""
        rows = self._database.rows(
            "SELECT at, kind, subject, text, jobs FROM notes WHERE ?1 IS NULL OR lower(subject) = ?1 "
            "OR subject IN (SELECT id FROM nodes WHERE lower(json_extract(record, '$.offer.host')) = ?1) "
            "OR instr(' ' || jobs || ' ', ' ' || ?1 || ' ') OR instr(' ' || jobs, ' ' || ?1 || '.') "
            "ORDER BY rowid DESC LIMIT ?2",
            [storable(about).lower().removeprefix("#") if about else None, limit],
        )
        return [Note(at, kind, subject, text, tuple(jobs.split())) for at, kind, subject, text, jobs in rows]

    def _attempts(self, condition: str, parameters: list[object]) -> list[AttemptRow]:
        sql = f"SELECT {', '.join(AttemptRow._fields)} FROM attempts a WHERE {condition}"
        return [AttemptRow(*row) for row in self._database.rows(sql, parameters)]
