"""A future that knows its job."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from tidemill.client.connection import Connection
from tidemill.client.job import Job

CANCELS_PER_REQUEST = 10_000

_T = TypeVar("_T")
_cancelling = threading.Lock()


class JobFuture(Future[_T]):
    """Unlike most futures, it can be cancelled while its call runs."""

    def __init__(self, connection: Connection, job_id: str, token: str, *, is_own: bool = True) -> None:
        super().__init__()
        self.job = Job(connection, job_id)
        self._connection = connection
        self._token = token
        self._is_own = is_own  # it was submitted by this program, and not taken up
        self._has_started = False  # to the base class it stays pending, or it could not be cancelled
        self._is_cancel_told = False

    def __repr__(self) -> str:
        state = "cancelled" if self.cancelled() else "finished" if self.done() else "pending"
        return f"<JobFuture of job {self.job.id}, {'running' if self.running() else state}>"

    def running(self) -> bool:
        return self._has_started and not self.done()

    def cancel(self) -> bool:
        """Cancels its job too."""
        cancel_all([self])
        return self.cancelled()

    def _take_value(self) -> _T:
        """Of one that is done, and that nobody will ask again. The watcher may still refer to the future."""
        value, self._result = self.result(), None
        return value

    def _mark_cancelled(self) -> None:
        if super().cancel():
            with _cancelling:
                was_told, self._is_cancel_told = self._is_cancel_told, True
            if not was_told:
                self.set_running_or_notify_cancel()  # only this wakes `wait` and `as_completed`

    def _settle(self, value: Any = None, error: BaseException | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
            if error is None:
                self.set_result(value)
            else:
                self.set_exception(error)


def cancel_all(futures: Iterable[JobFuture[Any]], *, whole_arrays: bool = False) -> None:
    """With few requests. They are of one executor."""
    live = [future for future in futures if not future.done()]
    try:
        for future in live:
            future._mark_cancelled()
    finally:
        cancel_jobs(live, whole_arrays=whole_arrays)


def cancel_jobs(futures: Sequence[JobFuture[Any]], *, whole_arrays: bool) -> None:
    ids = job_ids(futures, whole_arrays=whole_arrays)[::-1]  # so that none gets the turn of another
    for start in range(0, len(ids), CANCELS_PER_REQUEST):
        futures[0]._connection.post("/cancellations", {"jobs": ids[start : start + CANCELS_PER_REQUEST]})


def job_ids(futures: Iterable[JobFuture[Any]], *, whole_arrays: bool) -> list[str]:
    return list(dict.fromkeys(x.job.id.partition(".")[0] if whole_arrays else x.job.id for x in futures))
