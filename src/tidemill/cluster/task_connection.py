"""The sessions to one task. They are reused, and opened again when the controller or the network was away."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from tidemill.client.connection import Connection
from tidemill.client.following import look_up
from tidemill.client.local_controller.starting import StoppedError
from tidemill.client.sessions import RefusalError, Session
from tidemill.cluster.errors import ClusterError, TaskLostError
from tidemill.cluster.launcher import Launcher
from tidemill.common.waiting import Backoff
from tidemill.model.errors import ConflictError, TidemillError, UnavailableError
from tidemill.protocol.sessions import OpenTask, TaskFacts

RECONNECT_TIMEOUT_S = 900.0  # with a task that cannot be reached
MAX_IDLE_SESSIONS = 2
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.02, 2.0
_HOW_TO_RESTART = "wait_until_ready() starts it again, with a new shell."

_T = TypeVar("_T")


class _OpenSession(NamedTuple):
    session: Session
    facts: TaskFacts
    pid: int  # a forked child must not use its parent's


class TaskConnection:
    """Safe to share between threads."""

    def __init__(self, machines: Launcher, rank: int) -> None:
        self._machines, self._rank = machines, rank
        self.task_name = f"{rank}.{machines.job_name}"
        self._controller = machines.client.connection.follower()
        self.is_detached = False
        self._life = ""
        self._all: list[_OpenSession] = []
        self._idle: list[_OpenSession] = []
        self._lock = threading.Lock()

    def ask(self, request: object, kind: type[_T]) -> _T:
        return self.use(lambda session: session.ask(request, kind))

    def connect(self, timeout_s: float) -> TaskFacts:
        """Accepts the task as it is now, even if it was started again."""
        self.is_detached = False
        facts = self._use(lambda session: session.ask(OpenTask(), TaskFacts), timeout_s, None)
        self._life = facts.life
        for opened in [opened for opened in self._idle if opened.facts.life != facts.life]:
            self._close(opened)
        return facts

    def use(self, action: Callable[[Session], _T], timeout_s: float = RECONNECT_TIMEOUT_S) -> _T:
        """Repeats `action` after a broken connection, but never on a task that has forgotten it."""
        return self._use(action, timeout_s, self._life)

    def _use(self, action: Callable[[Session], _T], timeout_s: float, life: str | None) -> _T:
        deadline, backoff = None, Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        while True:
            try:
                opened = self._borrow()
                began = time.monotonic()
                try:
                    return self._use_once(opened, action, life)
                finally:
                    if time.monotonic() - began > LONGEST_PAUSE_S:
                        deadline = None
                        backoff.reset()
            except RefusalError as refusal:
                raise ClusterError(f"Task {self.task_name}: {refusal}.") from None
            except UnavailableError as error:
                deadline = deadline or time.monotonic() + timeout_s
                if isinstance(error, StoppedError) or time.monotonic() > deadline:
                    raise self._lost(f"cannot be reached: {error}") from None
            backoff.sleep()

    def _use_once(self, opened: _OpenSession, action: Callable[[Session], _T], life: str | None) -> _T:
        try:
            if life not in (None, opened.facts.life):
                raise self._lost(f"has ended, and was started anew. {_HOW_TO_RESTART}")
            result = action(opened.session)
        except BaseException:
            self._close(opened)
            raise
        self._put_back(opened)
        return result

    @property
    def is_open(self) -> bool:
        return any(opened.session.is_open for opened in list(self._all))

    def keep_open(self) -> None:
        """For a background thread, so it starts no controller and raises nothing."""
        with suppress(TidemillError, OSError):
            self._put_back(self._open(self._controller.without_autostart()))

    def detach(self) -> None:
        """Until the next `connect`, so that no thread of this script keeps the task from expiring."""
        self.is_detached = True
        for opened in list(self._all):
            self._close(opened)

    def _borrow(self) -> _OpenSession:
        if self.is_detached:
            raise self._lost("was stopped or let go. Call wait_until_ready() to use it.")
        with self._lock:
            opened = self._idle.pop() if self._idle else None
        if opened and opened.pid == os.getpid():
            return opened
        try:
            return self._open(self._controller)
        except ConflictError:
            raise self._lost(f"is not running: {self._why_ended()}. {_HOW_TO_RESTART}") from None

    def _open(self, connection: Connection) -> _OpenSession:
        session = Session(connection, self._machines.job_id, self._rank)
        try:
            opened = _OpenSession(session, session.ask(OpenTask(), TaskFacts), os.getpid())
        except BaseException:
            session.close()
            raise
        with self._lock:
            self._all.append(opened)
        return opened

    def _put_back(self, opened: _OpenSession) -> None:
        with self._lock:
            self._idle.append(opened)
            surplus = self._idle[:-MAX_IDLE_SESSIONS]
        for each in surplus:
            self._close(each)

    def _close(self, opened: _OpenSession) -> None:
        with self._lock:
            self._all = [other for other in self._all if other is not opened]
            self._idle = [other for other in self._idle if other is not opened]
        if opened.pid == os.getpid():
            opened.session.close()

    def _lost(self, what: str) -> TaskLostError:
        return TaskLostError(f"Task {self.task_name} {what}")

    def _why_ended(self) -> str:
        job = look_up(self._controller, self._machines.job_id)
        endings = [each for each in job.history if each.rank == self._rank and each.outcome]
        if job.state == "running" and endings:
            return ": ".join(filter(None, [f"it ended as {endings[-1].outcome}", endings[-1].detail]))
        return job.reason or f"its job is {job.state}"
