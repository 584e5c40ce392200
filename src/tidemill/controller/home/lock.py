"""One controller owns a home."""

from __future__ import annotations

import contextlib
import os
import signal

from tidemill.common.filesystem import try_lock
from tidemill.common.waiting import polls
from tidemill.config.home import Home
from tidemill.model.errors import StoreError, TidemillError

_POLL_S = 0.05
_EXIT_TIMEOUTS_S = {signal.SIGTERM: 10.0, signal.SIGKILL: 5.0}
_MAX_PID_BYTES = 32


class AlreadyRunningError(TidemillError):
    """Another process holds the home's lock."""


class HomeLock:
    """The kernel drops it when its process ends, however that happens."""

    def __init__(self, home: Home) -> None:
        self._home = home
        try:
            self._descriptor = os.open(home.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StoreError(f"Cannot open {home.lock_file}: {error.strerror}.") from error

    def acquire(self) -> None:
        if not self._try():
            self.release()
            raise AlreadyRunningError(f"A controller is already running for {self._home.path}.")

    def seize(self) -> None:
        """Ends the holder first: for `down`, when the controller does not answer."""
        for number, patience_s in _EXIT_TIMEOUTS_S.items():
            if self._try():
                return
            self._signal_holder(number)
            if any(self._try() for _ in polls(patience_s, _POLL_S)):
                return
        self.acquire()

    def is_in_place(self) -> bool:
        """False once the home has been deleted, moved or replaced."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._home.lock_file.stat())
        except OSError:
            return False

    def release(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _try(self) -> bool:
        if not try_lock(self._descriptor):
            return False
        with contextlib.suppress(OSError):  # `down` must work on a full disk
            os.pwrite(self._descriptor, str(os.getpid()).ljust(_MAX_PID_BYTES).encode(), 0)
        return True

    def _signal_holder(self, number: int) -> None:
        import psutil

        from tidemill.config.lock_holder import lock_holder

        if holder := lock_holder(self._home):
            with contextlib.suppress(psutil.Error):
                holder.send_signal(number)
