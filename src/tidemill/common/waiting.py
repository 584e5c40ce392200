"""Pauses that grow, and polling until a deadline."""

from __future__ import annotations

import time
from collections.abc import Iterator


class Backoff:
    """Pauses that grow from `first_s` to `longest_s`."""

    def __init__(self, first_s: float, longest_s: float, growth: float = 2.0) -> None:
        self._first_s = first_s
        self._longest_s = longest_s
        self._growth = growth
        self.pause_s = first_s  # the next one

    def next_s(self) -> float:
        pause_s, self.pause_s = self.pause_s, min(self._growth * self.pause_s, self._longest_s)
        return pause_s

    def sleep(self) -> None:
        time.sleep(self.next_s())

    def reset(self) -> None:
        self.pause_s = self._first_s


def polls(timeout_s: float, every: float | Backoff) -> Iterator[None]:
    """Yields at once, and then at each interval, until the timeout has passed."""
    deadline = time.monotonic() + timeout_s
    while True:
        began = time.monotonic()
        yield
        if time.monotonic() >= deadline:
            return
        interval_s = every.next_s() if isinstance(every, Backoff) else every
        time.sleep(max(0.0, began + interval_s - time.monotonic()))
