"""A `concurrent.futures.Executor` whose calls are jobs."""

from __future__ import annotations

import atexit
import concurrent.futures
import logging
import os
import sys
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

from tidemill.client.client import Client
from tidemill.client.following import look_up
from tidemill.client.job import Job
from tidemill.client.submitting import PendingSubmission
from tidemill.common import notices
from tidemill.common.formatting import some_of
from tidemill.config.jobs.parsing import CheckedJob
from tidemill.executor import calls
from tidemill.executor.future import JobFuture, cancel_all
from tidemill.executor.own_modules import remember_modules
from tidemill.executor.pickling import Call
from tidemill.executor.results import Outcome
from tidemill.executor.termination import TerminationHandler
from tidemill.executor.watcher import Watcher
from tidemill.model.errors import ForbiddenError, InputError

_P = ParamSpec("_P")
_T = TypeVar("_T")

_log = logging.getLogger("tidemill")
# One with a live job is kept alive by its watcher's thread.
_executors: weakref.WeakSet[Executor] = weakref.WeakSet()
_termination = TerminationHandler(lambda: [executor._own_futures() for executor in list(_executors)])


class Executor(concurrent.futures.Executor):
    """Runs each call as a job with these job options. `max_workers` is another name for `max_parallel`."""

    notes_files = True  # whether to say that a call wrote files, which stay with its job

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        client: Client | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        **options: object,
    ) -> None:
        if max_workers is not None:
            if not isinstance(max_workers, int) or max_workers < 1:
                raise InputError(f"max_workers must be greater than 0, and whole, not {max_workers!r}.")
            if "max_parallel" in options:
                raise InputError("max_workers is another name for max_parallel. Give only one of the two.")
            options["max_parallel"] = max_workers
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._template = calls.job_template(options)
        self._initializer = initializer, tuple(initargs)
        self._connection = (client or Client()).connection
        self._watcher = Watcher(self._connection, self._note_outcome)
        self._submitting = threading.RLock()
        self._is_shut_down = False
        self._noted: set[str] = set()
        remember_modules()
        _executors.add(self)
        _termination.install()

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> JobFuture[_T]:
        """Returns once the job is safely stored."""
        [future] = self._submit(fn, [[(args, kwargs)]], as_array=False)
        return future

    def submit_array(self, fn: Callable[..., _T], /, *iterables: Iterable[Any]) -> list[JobFuture[_T]]:
        """As `map`, but returns a future for each call."""
        return self._submit(fn, [[(args, {})] for args in zip(*iterables, strict=False)], as_array=True)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[_T]:
        """One array, each of whose members makes `chunksize` calls. Stopping early cancels the rest."""
        if not isinstance(chunksize, int) or chunksize < 1:
            raise InputError(f"chunksize must be a whole number from 1 up, not {chunksize!r}.")
        deadline = None if timeout is None else time.monotonic() + timeout
        every: list[Call] = [(args, {}) for args in zip(*iterables, strict=False)]
        chunks = [every[start : start + chunksize] for start in range(0, len(every), chunksize)]
        is_chunk = chunksize > 1
        return _in_order(
            deque(self._submit(fn, chunks, as_array=True, is_chunk=is_chunk)), deadline, is_chunk
        )

    def future(self, job: str | int | Job) -> JobFuture[Any]:
        """Takes up a call that this user submitted earlier, from any program."""
        view = look_up(self._connection, str(job))
        if view.user != (user := self._connection.get("/me")["user"]):
            raise ForbiddenError(
                f"Job {view.id} is {view.user}'s, and you are {user}. Reading a result can run any code, so "
                "only its owner may."
            )
        if tuple(view.command[:2]) != calls.COMMAND:
            raise InputError(f"Job {view.id} is not a call of an Executor. Use Client.job for it.")
        if view.members is not None:
            raise InputError(f"Job {view.id} is an array. Take up each of its members, such as {view.id}.0.")
        with self._submitting:
            self._check_open()
            known = [each for each in self._watcher.futures() if each.job.id == view.id]
            future = known[0] if known else JobFuture(self._connection, view.id, "", is_own=False)
            self._watcher.add([future])
        return future

    def detach(self) -> None:
        """Shuts down at once and lets the jobs go on, for `future` to take up later."""
        with self._submitting:
            self._is_shut_down = True
        self._let_go(self._watcher.futures())
        _release_signals()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """`cancel_futures` cancels the jobs that have not started. Ctrl-C during the wait cancels all."""
        try:
            with self._submitting:
                self._is_shut_down = True
            if cancel_futures:
                self._watcher.note_starts()
                cancel_all(each for each in self._own_futures() if not each._has_started)
            if wait:
                self._watcher.join()
        except KeyboardInterrupt:
            self._abort()
            raise
        _release_signals()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: object
    ) -> Literal[False]:
        if error is not None:
            self._abort()
        self.shutdown()
        return False

    def _own_futures(self) -> list[JobFuture[Any]]:
        return [each for each in self._watcher.futures() if each._is_own]

    def _abort(self) -> None:
        with self._submitting:
            self._is_shut_down = True
        futures = self._watcher.futures()
        cancel_all((each for each in futures if each._is_own), whole_arrays=True)
        self._let_go(each for each in futures if not each._is_own)

    def _let_go(self, futures: Iterable[JobFuture[Any]]) -> None:
        self._watcher.give_up(futures, "goes on, but this executor has let go of it. Use Executor.future.")

    def _check_open(self) -> None:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _submit(
        self, fn: object, chunks: Sequence[Sequence[Call]], *, as_array: bool, is_chunk: bool = False
    ) -> list[JobFuture[Any]]:
        self._check_open()
        if not callable(fn):
            raise TypeError(f"{fn!r:.100} is not callable. Give the function, and then its arguments.")
        if not chunks:
            return []
        token, head = os.urandom(16).hex(), (fn, *self._initializer, is_chunk)
        futures: list[JobFuture[Any]] = []
        with tempfile.TemporaryDirectory(prefix="tidemill-call-") as folder:
            jobs = calls.write_calls(
                self._template, Path(folder), head, chunks, token=token, as_array=as_array
            )
            try:
                for job in jobs:
                    self._send(job, token, futures)
            except BaseException:
                cancel_all(futures, whole_arrays=True)
                raise
        return futures

    def _send(self, job: CheckedJob, token: str, futures: list[JobFuture[Any]]) -> None:
        """Adds to `futures`, even if Ctrl-C comes while the request is under way."""
        submission = PendingSubmission(self._connection, [job])
        submission.upload()

        def send() -> None:
            with _termination.sending:
                receipt = submission.send()
                [number] = receipt.ids
                ids = [f"{number}.{index}" for index in range(job.spec.array)] or [number]
                made: list[JobFuture[Any]] = [JobFuture(self._connection, each, token) for each in ids]
                futures.extend(made)
                self._watcher.add(made)
            for text in (*submission.environment_notes, *receipt.notes):
                if text in (receipt.warnings or ()):
                    self._note(text, text)
                else:
                    _log.info("%s", text)
            if "first" not in self._noted:  # they are slow to work out, and would be the same again
                self._noted.add("first")
                for text in (*submission.file_notes(), *submission.variable_notes(receipt)):
                    notices.announce(text)

        with self._submitting:
            self._check_open()
            _uninterrupted(send)

    def _note(self, text: str, key: str) -> None:
        if key not in self._noted:
            self._noted.add(key)
            notices.announce(text)

    def _note_outcome(self, future: JobFuture[Any], outcome: Outcome) -> None:
        job_id = future.job.id
        if isinstance(outcome.error, SystemExit):  # raised here, it ends the program without a word
            self._note(f"the call of job {job_id} raised {outcome.error!r}, and gave no value.", "exit")
        if outcome.files and self.notes_files and not self._template.spec.output_to:
            self._note(
                f"job {job_id} wrote {some_of(list(outcome.files))}. A call's files stay with its job: get "
                f"them with future.job.fetch(), or `tidemill fetch {job_id.partition('.')[0]}`.",
                "files",
            )


def _release_signals() -> None:
    """A handler in Python cannot run during a long call into C, and so would delay the signal."""
    if all(each._is_shut_down and not each._own_futures() for each in list(_executors)):
        _termination.remove()


def _uninterrupted(action: Callable[[], None]) -> None:
    """Holds back the first Ctrl-C until `action` has ended. Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread():
        action()
        return
    errors: list[BaseException] = []
    has_ended = threading.Event()

    def run() -> None:
        try:
            action()
        except BaseException as error:
            errors.append(error)
        has_ended.set()

    thread = threading.Thread(target=run, daemon=True)
    try:
        thread.start()
        has_ended.wait()
    finally:
        if thread.ident:
            has_ended.wait()
    if errors:
        raise errors[0]


def _in_order(futures: deque[JobFuture[Any]], deadline: float | None, is_chunk: bool) -> Iterator[Any]:
    try:
        while futures:
            futures[0].result(None if deadline is None else deadline - time.monotonic())
            values = deque(futures.popleft()._take_value() if is_chunk else [futures.popleft()._take_value()])
            while values:  # so that one that was yielded can be freed
                yield values.popleft()
    finally:
        cancel_all(futures, whole_arrays=True)


@atexit.register
def _finish_at_exit() -> None:
    """Waits as the standard executors do, unless an exception is what ends the program."""
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    executors = list(_executors)
    try:
        for executor in () if has_crashed else executors:
            executor._let_go(each for each in executor._watcher.futures() if not each._is_own)
            executor._watcher.join()
    finally:
        for executor in executors:
            executor._abort()


os.register_at_fork(after_in_child=_executors.clear)
