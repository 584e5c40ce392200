"""Says what a command is waiting for, while a call that may take minutes blocks it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from tidemill.cli.console import Console
from tidemill.common.formatting import duration

QUIET_FOR_S = 2.0
LOOK_EVERY_S = 1.0
# Away from a terminal, a line is written when the text changes, and again this often.
REPEAT_EVERY_S = 30.0


@contextlib.contextmanager
def drawing(console: Console, show: Callable[[threading.Event], None]) -> Iterator[None]:
    """Runs `show` in a thread. It must return once its event is set."""
    over = threading.Event()
    thread = threading.Thread(target=show, args=(over,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        console.clear()


@contextlib.contextmanager
def showing_progress(describe: Callable[[], str]) -> Iterator[None]:
    console, began = Console(), time.monotonic()

    def show(over: threading.Event) -> None:
        said, said_at = "", began
        over.wait(QUIET_FOR_S)
        while not over.is_set():
            text, now = describe(), time.monotonic()
            is_shown = bool(text) and not over.is_set()
            if is_shown and console.is_terminal:
                console.progress(f"{text} ({duration(now - began)})")
            elif is_shown and (text != said or now - said_at >= REPEAT_EVERY_S):
                console.note(f"{text} ({duration(now - began)})")
                said, said_at = text, now
            over.wait(LOOK_EVERY_S)

    with drawing(console, show):
        yield
