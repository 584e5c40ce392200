"""Cancels a program's jobs when SIGTERM or SIGHUP is about to end it, and then lets the signal do so."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tidemill.common import notices
from tidemill.common.formatting import some_of
from tidemill.executor.future import JobFuture, cancel_jobs, job_ids

SIGNALS = (signal.SIGTERM, signal.SIGHUP)
MAX_DELAY_S = 10.0  # for each of: the submissions under way, and the cancellations


class TerminationHandler:
    """It takes only signals that would end the program, so neither nohup nor another handler is undone."""

    def __init__(self, live_futures: Callable[[], Iterable[list[JobFuture[Any]]]]) -> None:
        self._live_futures = live_futures  # a list for each executor
        self.sending = threading.Lock()  # held from a job's submission until its future is among those
        os.register_at_fork(after_in_child=self._forget)

    def install(self) -> None:
        self._replace(signal.SIG_DFL, self._handle)

    def remove(self) -> None:
        self._replace(self._handle, signal.SIG_DFL)

    def _replace(self, old: Any, new: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) == old:
                    signal.signal(number, new)

    def _forget(self) -> None:
        self.sending = threading.Lock()
        self.remove()

    def _handle(self, number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # so a second one ends the program at once
        try:
            self.sending.acquire(timeout=MAX_DELAY_S)
            # The futures are left as they are: the interrupted code may hold their locks.
            left = [futures for futures in self._live_futures() if futures]
            thread = threading.Thread(target=_cancel, args=(left,), daemon=True)
            thread.start()
            thread.join(MAX_DELAY_S)
            if ids := [each for futures in left for each in job_ids(futures, whole_arrays=True)]:
                notices.announce(f"these jobs may still run: {some_of(ids)}. Use `tidemill cancel`.")
        finally:
            signal.raise_signal(number)
            os._exit(128 + number)  # as process 1 of a container, which that signal does not end


def _cancel(left: list[list[JobFuture[Any]]]) -> None:
    while left:
        cancel_jobs(left[-1], whole_arrays=True)
        left.pop()
