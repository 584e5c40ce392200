"""One thread that follows the jobs of all of an executor's futures, and settles each when its job ends."""

from __future__ import annotations

import bisect
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tidemill.client.connection import Connection
from tidemill.client.following import LIVE_STATES, poll
from tidemill.executor.future import JobFuture
from tidemill.executor.results import JobError, Outcome, outcomes
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.spec import MAX_ARRAY_SIZE
from tidemill.schema import views, wire

# The oldest job's end is noticed at once. Others wait for the next look, which comes sooner after a change.
SHORTEST_WAIT_S, LONGEST_WAIT_S = 0.05, 1.0
WAIT_PER_QUIET_S = 0.1
# So that looking takes a bounded share of the controller's time, however many jobs there are.
PAUSE_PER_LOOK_S = 2.0
FIRST_PAGE_JOBS, LARGEST_PAGE_JOBS = 16, 1000
RESULTS_AT_ONCE = 200
_PLAIN = -1  # in place of a member's index

Futures = dict[int, JobFuture[Any]]


class Watcher:
    """The thread runs only while a job is live. A cancelled future's job is followed until it has ended."""

    def __init__(self, connection: Connection, on_outcome: Callable[[JobFuture[Any], Outcome], None]) -> None:
        self._connection = connection
        self._on_outcome = on_outcome
        self._changed = threading.Condition()
        self._futures: dict[int, Futures] = {}  # by the number of the job or array, and then by member
        self._ended: dict[int, int] = {}  # by array: how many members are known to have ended
        self._thread: threading.Thread | None = None
        self._changed_at = 0.0

    def add(self, futures: Iterable[JobFuture[Any]]) -> None:
        with self._changed:
            for future in futures:
                number, member = _split(future.job.id)
                self._futures.setdefault(number, {})[member] = future
            self._changed_at = time.monotonic()
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="tidemill-executor", daemon=True)
                self._thread.start()

    def futures(self) -> list[JobFuture[Any]]:
        with self._changed:
            return [future for members in self._futures.values() for future in members.values()]

    def join(self) -> None:
        with self._changed:
            if threading.current_thread() is not self._thread:  # a callback would wait for itself
                self._changed.wait_for(lambda: not self._futures)

    def give_up(self, futures: Iterable[JobFuture[Any]], why: str) -> None:
        for future in futures:
            self._finish(future, Outcome(error=JobError(f"Job {future.job.id} {why}", future.job)))

    def note_starts(self) -> None:
        """Brings `running()` up to date."""
        for _ in self._look(self._connection):
            pass

    def _run(self) -> None:
        connection = self._connection.follower()
        while True:
            with self._changed:
                if not self._futures:
                    self._thread = None
                    return
            try:
                time.sleep(self._step(connection))
            except BaseException as error:  # no future may be left hanging
                cause = error if isinstance(error, TidemillError) else repr(error)
                self.give_up(self.futures(), f"can no longer be followed, and may still run. {cause}")
                connection = self._connection.follower()

    def _step(self, connection: Connection) -> float:
        """Returns how long to pause."""
        with self._changed:
            oldest = next((future for each in self._futures.values() for future in each.values()), None)
        if oldest is None:
            return 0.0
        wait_s = (time.monotonic() - self._changed_at) * WAIT_PER_QUIET_S
        try:
            job = poll(connection, oldest.job.id, min(max(wait_s, SHORTEST_WAIT_S), LONGEST_WAIT_S))
        except InputError as error:
            self.give_up([oldest], f"is gone. {error}")
            return 0.0
        if job.state not in LIVE_STATES:
            self._settle(connection, [(oldest, job)])
        started = time.monotonic()
        ended = list(self._look(connection))
        looked = time.monotonic()
        for start in range(0, len(ended), RESULTS_AT_ONCE):
            self._settle(connection, ended[start : start + RESULTS_AT_ONCE])
        return max(0.0, looked + (looked - started) * PAUSE_PER_LOOK_S - time.monotonic())

    def _settle(self, connection: Connection, ended: Sequence[tuple[JobFuture[Any], views.JobView]]) -> None:
        wanted = []
        for future, job in ended:
            if future.done():
                self._finish(future, Outcome())
            else:
                wanted.append((future, job))
        try:
            found = outcomes(connection, [(job, future._token) for future, job in wanted])
            for (future, _), outcome in zip(wanted, found, strict=True):
                self._finish(future, outcome)
        except InputError as error:  # such as files that are past their retention
            if len(wanted) == 1:
                self.give_up([wanted[0][0]], f"ended, but its result cannot be read. {error}")
            else:
                for each in wanted:
                    self._settle(connection, [each])

    def _finish(self, future: JobFuture[Any], outcome: Outcome) -> None:
        if not future.done():
            self._on_outcome(future, outcome)
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # of a callback; the others are logged
                future._settle(outcome.value, outcome.error)
        number, member = _split(future.job.id)
        with self._changed:
            if self._futures.get(number, {}).pop(member, None):
                self._ended[number] = self._ended.get(number, 0) + 1
                if not self._futures[number]:
                    del self._futures[number], self._ended[number]
            self._changed_at = time.monotonic()
            if not self._futures:
                self._changed.notify_all()

    def _look(self, connection: Connection) -> Iterator[tuple[JobFuture[Any], views.JobView]]:
        """The futures whose jobs have ended."""
        with self._changed:
            watched = {number: dict(members) for number, members in self._futures.items()}
            known = dict(self._ended)
        for row in _rows(connection, sorted(watched)):
            futures, counts = watched[number := int(row["id"])], row["members"]
            if counts is None:
                rows: Iterable[dict[str, Any]] = [row]
            elif row["state"] in LIVE_STATES and next(iter(futures.values()))._is_own:
                begun = sum(counts.values()) - counts.get("queued", 0) - known.get(number, 0)
                rows = _first_begun(_rows(connection, sorted(futures), number), begun)
            else:
                rows = _rows(connection, sorted(futures), number)
            for each in rows:
                future = futures[_split(each["id"])[1]]
                future._has_started = each["state"] != "queued"
                if each["state"] not in LIVE_STATES:
                    yield future, wire.view_from_json(views.JobView, each)


def _split(job_id: str) -> tuple[int, int]:
    number, _, member = job_id.partition(".")
    return int(number), int(member or _PLAIN)


def _first_begun(rows: Iterator[dict[str, Any]], count: int) -> Iterator[dict[str, Any]]:
    """Members start roughly in order, so the rest of a long queue need not be read."""
    while count > 0 and (row := next(rows, None)):
        count -= row["state"] != "queued"
        yield row


def _rows(
    connection: Connection, wanted: Sequence[int], array: int | None = None
) -> Iterator[dict[str, Any]]:
    """Of the jobs with these numbers, or of these members of an array. Each page starts at one of them."""
    position, limit, chosen = 0, FIRST_PAGE_JOBS, set(wanted)
    while position < len(wanted):
        first = wanted[position]
        size = min(limit, wanted[-1] - first + 1)
        if array is None:
            cursor = f"{first - 1}.{MAX_ARRAY_SIZE}" if first > 1 else None
            page = connection.get("/jobs", fold=True, cursor=cursor, limit=size)
        else:
            cursor = f"{array}.{first - 1}" if first else None
            page = connection.get("/jobs", array_id=array, cursor=cursor, limit=size)
        found = {_split(row["id"])[array is not None]: row for row in page["jobs"]}
        yield from (row for key, row in found.items() if key in chosen)
        position = bisect.bisect_right(wanted, max(found)) if page["next"] else len(wanted)
        limit = min(limit * 4, LARGEST_PAGE_JOBS)
