"""Shows transfers with their rate: as the line of progress on a terminal, and elsewhere as a rare note."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from tidemill.cli.console import BAR_POLL_S, Console, bar
from tidemill.cli.slow_steps import drawing
from tidemill.common.progress import UPLOAD, Meters, Progress
from tidemill.common.records import from_peer
from tidemill.schema.views import JobView

FIRST_NOTE_AFTER_S = 2.0
NOTE_EVERY_S = 10.0


def transfer_in(job: JobView) -> Progress | None:
    """The first that its reason names."""
    fields = job.reason_fields or {}
    for reason in fields.get("reasons") or [{"code": job.reason_code, "fields": fields}]:
        if reason["code"] == "transferring":
            return from_peer(Progress, reason["fields"])
    return None


class TransferDisplay:
    def __init__(self, console: Console, *, may_draw: bool = True) -> None:
        self._console = console
        self._draws = may_draw and console.is_terminal
        self._note_at: float | None = None

    def show(self, text: str, progress: Progress, since: float) -> None:
        now = time.monotonic()
        if self._note_at is None:
            self._note_at = since + FIRST_NOTE_AFTER_S
        if self._draws:
            self._console.progress(f"{text} {bar(progress.done_bytes, progress.total_bytes)}")
        elif now >= self._note_at and (progress.direction, progress.what) != (UPLOAD, "checkpoint"):
            # A job does not wait for its checkpoints, so they would only clutter its log.
            self._note_at = now + NOTE_EVERY_S
            self._console.note(text)

    def end(self) -> None:
        if self._draws and self._note_at is not None:
            self._console.clear()
        self._note_at = None


@contextlib.contextmanager
def showing_transfers(console: Console, meters: Meters) -> Iterator[None]:
    """Those of this process."""
    display = TransferDisplay(console)

    def show(over: threading.Event) -> None:
        while not over.wait(BAR_POLL_S):
            meter = next(iter(meters.active[-1:]), None)
            if meter and (progress := meter.read()).total_bytes:
                display.show(str(progress), progress, meter.began)
            else:
                display.end()

    with drawing(console, show):
        yield
