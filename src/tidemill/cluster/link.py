"""The sessions to one task. They are reused, and opened again when the controller or the network was away."""

from __future__ import annotations

import copy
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
from tidemill.cluster.claim import Claim
from tidemill.cluster.errors import ClusterError, TaskLostError
from tidemill.common.waiting import Backoff
from tidemill.model.errors import ConflictError, TidemillError, UnavailableError
from tidemill.protocol.sessions import OpenTask, TaskFacts

PATIENCE_S = 900.0  # with a task that cannot be reached
MAX_IDLE_SESSIONS = 2
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.02, 2.0
_CURE = "wait_until_ready() starts it again, with a new shell."

_T = TypeVar("_T")


class _Line(NamedTuple):
    session: Session
    facts: TaskFacts
    pid: int  # a forked child must not use its parent's


class Link:
    """Safe to share between threads."""

    def __init__(self, claim: Claim, rank: int) -> None:
        self._claim, self._rank = claim, rank
        self._name = f"{rank}.{claim.job_name}"
        self._connection = claim.client.connection.follower()
        self.is_let_go = False
        self._life = ""
        self._lines: list[_Line] = []
        self._idle: list[_Line] = []
        self._lock = threading.Lock()

    def meet(self, patience_s: float) -> TaskFacts:
        """Accepts the task as it is now, even if it was started again."""
        self.is_let_go = False
        facts = self._use(lambda session: session.ask(OpenTask(), TaskFacts), patience_s, None)
        self._life = facts.life
        for line in [line for line in self._idle if line.facts.life != facts.life]:
            self._drop(line)
        return facts

    def use(self, action: Callable[[Session], _T], patience_s: float = PATIENCE_S) -> _T:
        """Repeats `action` after a break in the link, but never on a task that has forgotten it."""
        return self._use(action, patience_s, self._life)

    def _use(self, action: Callable[[Session], _T], patience_s: float, life: str | None) -> _T:
        deadline, backoff = None, Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S)
        while True:
            try:
                line = self._take()
                began = time.monotonic()
                try:
                    return self._use_once(line, action, life)
                finally:
                    if time.monotonic() - began > LONGEST_PAUSE_S:
                        deadline = None
                        backoff.reset()
            except RefusalError as refusal:
                raise ClusterError(f"Task {self._name}: {refusal}.") from None
            except UnavailableError as error:
                deadline = deadline or time.monotonic() + patience_s
                if isinstance(error, StoppedError) or time.monotonic() > deadline:
                    raise TaskLostError(f"Task {self._name} cannot be reached: {error}") from None
            backoff.sleep()

    def _use_once(self, line: _Line, action: Callable[[Session], _T], life: str | None) -> _T:
        try:
            if life not in (None, line.facts.life):
                raise TaskLostError(f"Task {self._name} has ended, and was started anew. {_CURE}")
            result = action(line.session)
        except BaseException:
            self._drop(line)
            raise
        self._put_back(line)
        return result

    @property
    def is_open(self) -> bool:
        return any(line.session.is_open for line in list(self._lines))

    def keep_open(self) -> None:
        """For a background thread, so it starts no controller and raises nothing."""
        with suppress(TidemillError, OSError):
            self._put_back(self._open(without_autostart(self._connection)))

    def let_go(self) -> None:
        """Until the next `meet`, so that no thread of this script keeps the task from expiring."""
        self.is_let_go = True
        for line in list(self._lines):
            self._drop(line)

    def _take(self) -> _Line:
        if self.is_let_go:
            raise TaskLostError(
                f"Task {self._name} was stopped or let go. Call wait_until_ready() to use it."
            )
        with self._lock:
            line = self._idle.pop() if self._idle else None
        if line and line.pid == os.getpid():
            return line
        try:
            return self._open(self._connection)
        except ConflictError:
            raise TaskLostError(f"Task {self._name} is not running: {self._why_ended()}. {_CURE}") from None

    def _open(self, connection: Connection) -> _Line:
        session = Session(connection, self._claim.job_id, self._rank)
        try:
            line = _Line(session, session.ask(OpenTask(), TaskFacts), os.getpid())
        except BaseException:
            session.close()
            raise
        with self._lock:
            self._lines.append(line)
        return line

    def _put_back(self, line: _Line) -> None:
        with self._lock:
            self._idle.append(line)
            surplus = self._idle[:-MAX_IDLE_SESSIONS]
        for each in surplus:
            self._drop(each)

    def _drop(self, line: _Line) -> None:
        with self._lock:
            self._lines = [other for other in self._lines if other is not line]
            self._idle = [other for other in self._idle if other is not line]
        if line.pid == os.getpid():
            line.session.close()

    def _why_ended(self) -> str:
        job = look_up(self._connection, self._claim.job_id)
        endings = [each for each in job.history if each.rank == self._rank and each.outcome]
        if job.state == "running" and endings:
            return ": ".join(filter(None, [f"it ended as {endings[-1].outcome}", endings[-1].detail]))
        return job.reason or f"its job is {job.state}"


def without_autostart(connection: Connection) -> Connection:
    twin = copy.copy(connection)
    twin.autostart = False
    return twin
