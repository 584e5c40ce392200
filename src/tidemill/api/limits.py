"""How much one client may ask for."""

from __future__ import annotations

import time
from collections.abc import Callable

DEFAULT_REQUESTS_PER_S = 500  # for each token
BURST_S = 30  # a quiet client saves up this many seconds of its rate
REFUSALS_PER_S = 10  # for each address: requests without a valid token
MAX_OPEN_REQUESTS = 1000  # for each token: streams, waits and sessions
MAX_CONNECTIONS = 4000  # for each TCP listener
IDLE_CONNECTION_S = 75  # to finish sending a request's headers
STALLED_BODY_S = 120  # between two pieces of a body
MAX_SMALL_JSON_BYTES = 1 << 20
MAX_UPLOAD_BYTES = 100 << 30
MAX_TRACKED_CLIENTS = 10_000


class RateLimit:
    """A token bucket for each client."""

    def __init__(self, per_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.per_s = per_s
        self._clock = clock
        self._buckets: dict[str, tuple[float, float]] = {}  # level and its time; the longest quiet come first

    def allows(self, client: str) -> bool:
        now, full = self._clock(), self.per_s * BURST_S
        level, then = self._buckets.pop(client, (full, now))
        level = min(full, level + (now - then) * self.per_s)
        if len(self._buckets) >= MAX_TRACKED_CLIENTS:
            del self._buckets[next(iter(self._buckets))]
        self._buckets[client] = (level - 1 if level >= 1 else level, now)
        return level >= 1
