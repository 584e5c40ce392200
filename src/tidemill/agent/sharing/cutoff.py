"""When this host's attempts must end for want of a controller. `protocol.silence` explains the times."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import signal
import sys
import time
from pathlib import Path

from tidemill.agent.sharing.clock import at_most_since_boot_s, boot_date, since_boot_s
from tidemill.agent.system.spawning import Child, Spawner
from tidemill.protocol import silence

CUT_OFF_DETAIL = "its host was out of touch for longer than lost_after"
# So that a stream of short jobs does not start a watchdog for each.
KEEP_WATCHDOG_S = 10.0
_RUN_WATCHDOG = (
    "import sys; sys.path.insert(0, sys.argv[1]); from tidemill.agent.sharing.watchdog import main; main()"
)

_log = logging.getLogger(__name__)


class CutOffError(Exception):
    """The attempt may have been killed by the watchdog, and may be running elsewhere."""


class Cutoff:
    """With no `lost_after`, it never passes, and no watchdog runs."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._ends_at = math.inf
        self._booted_at = boot_date()  # as of when it was last put off
        self._watched: dict[int, list[str]] = {}  # each attempt's container, by its mark
        self._watched_at = 0.0
        self._watchdog: Child | None = None
        self._pipe = -1
        self.env = dict(os.environ)  # in which the watchdog runs a container engine

    @property
    def has_passed(self) -> bool:
        return at_most_since_boot_s(self._booted_at) >= self._ends_at

    @property
    def grace_left_s(self) -> float:
        return max(self._ends_at + silence.GRACE_S - at_most_since_boot_s(self._booted_at), 0.0)

    def check(self) -> None:
        if self.has_passed:
            raise CutOffError

    def limit(self, lost_after_s: float | None) -> None:
        """At a new connection, which may be a late one from long ago, and so can only bring it forward."""
        if lost_after_s is not None:
            if self._ends_at == math.inf:
                self._booted_at = boot_date()
            self._move_to(min(self._ends_at, since_boot_s() + silence.ends_after_s(lost_after_s)))

    def renew(self, stamp_s: float, lost_after_s: float | None) -> None:
        self._booted_at = boot_date()
        self._move_to(math.inf if lost_after_s is None else stamp_s + silence.ends_after_s(lost_after_s))

    def watch(self, mark: int, container: list[str]) -> None:
        """Before an attempt has any process, and again once its container has a name."""
        self._watched[mark] = container
        self._tell("watch", mark, container)

    def forget(self, mark: int) -> None:
        del self._watched[mark]
        self._watched_at = time.monotonic()
        self._tell("forget", mark)

    def tend_watchdog(self) -> None:
        """Replaces one that was killed, and ends one that is not needed."""
        is_unused = not self._watched and time.monotonic() - self._watched_at > KEEP_WATCHDOG_S
        if self._watchdog and (self._watchdog.exited.is_set() or is_unused or self._ends_at == math.inf):
            self._end_watchdog()
        if self._watchdog is None and self._watched and self._ends_at < math.inf:
            self._start_watchdog()

    def _move_to(self, ends_at: float) -> None:
        self._ends_at = ends_at
        self._tell(*self._kill_order)

    @property
    def _kill_order(self) -> tuple[object, ...]:
        return "kill_at", self._ends_at + silence.GRACE_S + silence.WATCHDOG_DELAY_S, self._booted_at

    def _tell(self, *words: object) -> None:
        if self._watchdog and not self._write([words]):
            self._end_watchdog()
        self.tend_watchdog()

    def _write(self, orders: list[tuple[object, ...]]) -> bool:
        data = "".join(f"{json.dumps(order)}\n" for order in orders).encode()
        with contextlib.suppress(OSError):
            return os.write(self._pipe, data) == len(data)
        return False

    def _start_watchdog(self) -> None:
        source = str(Path(__file__).parents[3])  # the archive
        command = [sys.executable, "-I", "-S", "-c", _RUN_WATCHDOG, source]
        try:
            read_end, self._pipe = os.pipe()
            os.set_blocking(self._pipe, False)
            with open(read_end, "rb") as orders:
                self._watchdog = self._spawner.spawn(command, env=self.env, stdin=orders, stderr=None)
            self._write([self._kill_order, *(("watch", *each) for each in self._watched.items())])
        except OSError as error:
            _log.error("the watchdog could not be started: %s", error)
            self._end_watchdog()

    def _end_watchdog(self) -> None:
        """Killed first, since it takes a closed pipe for the agent's death."""
        if self._watchdog:
            self._watchdog.signal_group(signal.SIGKILL)
        if self._pipe >= 0:
            os.close(self._pipe)
        self._watchdog, self._pipe = None, -1
