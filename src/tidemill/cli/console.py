"""Shares the terminal between jobs' raw bytes, notes, and one line of progress."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable

from tidemill.cli.output import DEFAULT_COLUMNS, note, printable
from tidemill.common.formatting import duration
from tidemill.schema.views import JobView

BAR_POLL_S = 0.25  # how often the jobs behind a bar are asked about
_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_ERASE_LINE = "\r\x1b[K"
_BAR_CELLS = 20
_REDRAW_S = 0.1


class Console:
    def __init__(self) -> None:
        self.is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._shares_screen = {"stdout": sys.stdout.isatty(), "stderr": True}
        self._lock = threading.RLock()
        self._drawn_at: float | None = None
        self._mid_line = False

    def write(self, stream: str, data: bytes) -> None:
        """Passes a job's bytes on, unchanged."""
        if not (self.is_terminal and self._shares_screen[stream]):
            write_all(_DESCRIPTORS[stream], data)
            return
        with self._lock:
            self.clear()
            self._mid_line = not data.endswith(b"\n")
            write_all(_DESCRIPTORS[stream], data)

    def note(self, text: str) -> None:
        with self._lock:
            self.clear()
            if self._mid_line:
                self._draw("\n")
                self._mid_line = False
            note(text)

    def progress(self, text: str) -> None:
        """Replaces the line of progress, on a terminal only."""
        with self._lock:
            is_due = self._drawn_at is None or time.monotonic() - self._drawn_at > _REDRAW_S
            if self.is_terminal and is_due and not self._mid_line:
                with contextlib.suppress(OSError):
                    columns = os.get_terminal_size(_DESCRIPTORS["stderr"]).columns or DEFAULT_COLUMNS
                    self._drawn_at = time.monotonic()
                    self._draw(_ERASE_LINE + printable(text)[: columns - 1])

    def clear(self) -> None:
        if self._drawn_at is not None:
            with self._lock:
                self._drawn_at = None
                self._draw(_ERASE_LINE)

    def _draw(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # another program left it non-blocking
            select.select([], [descriptor], [])


def bar(done: int, total: int) -> str:
    filled = _BAR_CELLS * done // max(total, 1)
    return f"[{'#' * filled}{'.' * (_BAR_CELLS - filled)}]"


def jobs_progress(jobs: Iterable[JobView], elapsed_s: float) -> str:
    counts: Counter[str] = Counter()
    for job in jobs:
        counts.update(job.members or {job.state: 1})
    total = counts.total()
    done = total - counts["queued"] - counts["running"]
    others = [f"{counts[state]:,} {state}" for state in ("running", "failed", "cancelled") if counts[state]]
    return ", ".join([f"{bar(done, total)} {done:,}/{total:,} ended", *others, duration(elapsed_s)])
