"""Reports an attempt's transfer at intervals, from the agent or from its link."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from tidemill.common.attempt_key import AttemptKey
from tidemill.common.progress import REPORT_EVERY_S, Meter
from tidemill.protocol.messages import Transferring


@contextlib.contextmanager
def reporting(key: AttemptKey, meter: Meter, report: Callable[[Transferring], None]) -> Iterator[Meter]:
    """Enter it on the event loop. Any thread may advance the meter."""
    loop, is_reported = asyncio.get_running_loop(), False
    timer: asyncio.TimerHandle

    def tick() -> None:
        nonlocal timer, is_reported
        timer = loop.call_later(REPORT_EVERY_S, tick)
        if (progress := meter.read()).total_bytes:
            is_reported = True
            report(Transferring(key, progress))

    timer = loop.call_later(REPORT_EVERY_S, tick)
    try:
        yield meter
    finally:
        timer.cancel()
        if is_reported:
            report(Transferring(key, meter.read(), is_over=True))
