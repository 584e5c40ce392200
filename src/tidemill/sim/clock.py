"""A virtual clock, and the actions that are scheduled on it."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable


class VirtualClock:
    def __init__(self, now: float) -> None:
        self.now = now
        self._heap: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._numbers = itertools.count()  # actions at one time run in the order of their scheduling

    def at(self, time_s: float, action: Callable[..., object], *arguments: object) -> None:
        heapq.heappush(self._heap, (max(self.now, time_s), next(self._numbers), action, arguments))

    def after(self, delay_s: float, action: Callable[..., object], *arguments: object) -> None:
        self.at(self.now + delay_s, action, *arguments)

    def next_at(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def run_next(self) -> None:
        self.now, _, action, arguments = heapq.heappop(self._heap)
        action(*arguments)
