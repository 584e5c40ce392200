"""How far a transfer has come, and how fast it goes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tidemill.common.formatting import describe_bytes, duration

# As the node, or the client, sees it.
UPLOAD = "upload"
DOWNLOAD = "download"
# The rate is that of about this long, so it falls to zero when a transfer stalls.
RATE_WINDOW_S = 5.0
# Of a node's transfers. One that is over sooner is never reported.
REPORT_EVERY_S = 1.0


@dataclass(frozen=True)
class Progress:
    direction: str
    what: str  # such as "snapshot", "inputs", "outputs" or "checkpoint"
    done_bytes: int
    total_bytes: int
    bytes_per_s: int

    def __str__(self) -> str:
        sizes = f"{describe_bytes(self.done_bytes)} of {describe_bytes(self.total_bytes)}"
        text = f"{self.direction}ing the {self.what}: {sizes} at {describe_bytes(self.bytes_per_s)}/s"
        left_bytes = self.total_bytes - self.done_bytes
        return f"{text}, {duration(left_bytes / self.bytes_per_s)} left" if self.bytes_per_s else text


class Meter:
    """Counts the bytes of one transfer. Safe to share between threads."""

    def __init__(self, direction: str, what: str, total_bytes: int = 0) -> None:
        self._direction, self._what, self._total_bytes = direction, what, total_bytes
        self._done_bytes = self._moved_bytes = 0
        self.began = time.monotonic()
        self._readings = deque([(self.began, 0)])
        self._lock = threading.Lock()

    def expect(self, size_bytes: int) -> None:
        """Adds to the total."""
        with self._lock:
            self._total_bytes += size_bytes

    def advance(self, size_bytes: int) -> None:
        """These bytes have moved. A negative size takes back those that must move again."""
        with self._lock:
            self._done_bytes += size_bytes
            self._moved_bytes += max(size_bytes, 0)

    def skip(self, size_bytes: int) -> None:
        """These bytes were there already, so they are no part of the rate."""
        with self._lock:
            self._done_bytes += size_bytes

    def reset(self) -> None:
        """For a new try."""
        with self._lock:
            self._done_bytes = self._total_bytes = 0

    def read(self) -> Progress:
        with self._lock:
            now, readings = time.monotonic(), self._readings
            while len(readings) > 1 and now - readings[1][0] >= RATE_WINDOW_S:
                readings.popleft()
            since, moved_bytes = readings[0]
            readings.append((now, self._moved_bytes))
            rate = int((self._moved_bytes - moved_bytes) / (now - since)) if now > since else 0
            done_bytes = min(self._done_bytes, self._total_bytes)
            return Progress(self._direction, self._what, done_bytes, self._total_bytes, rate)


class Meters:
    """A client's transfers that are under way, for whoever shows them."""

    def __init__(self) -> None:
        self.active: list[Meter] = []

    @contextlib.contextmanager
    def measure(self, direction: str, what: str, total_bytes: int = 0) -> Iterator[Meter]:
        meter = Meter(direction, what, total_bytes)
        self.active.append(meter)
        try:
            yield meter
        finally:
            self.active.remove(meter)
