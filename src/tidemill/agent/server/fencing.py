"""Keeps a node to one controller, when a copied or restored home makes two with the same keys."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from tidemill.agent.layout import Layout
from tidemill.protocol.wire import Configure

# A controller pings at least every 10 s.
SILENCE_S = 15.0
# The last pings of a dead controller may arrive late, but then they arrive together.
PROOF_OF_LIFE_S = 1.0
POLL_S = 0.1


class ControllerFence:
    def __init__(self, layout: Layout) -> None:
        self._path = layout.epoch
        self._epoch = 0
        self._controller_id = ""
        with contextlib.suppress(OSError, ValueError), open(self._path) as file:
            self._epoch = int(file.read())

    async def admits(self, candidate: Configure, heard_at: Callable[[], float | None]) -> bool:
        """`heard_at` gives when the connected controller last pinged, or None once there is none."""
        is_duplicate = candidate.epoch == self._epoch and candidate.controller_id != self._controller_id
        if (is_duplicate and await _is_alive(heard_at)) or candidate.epoch < self._epoch:
            return False
        if candidate.epoch > self._epoch:
            with contextlib.suppress(OSError), open(self._path, "w") as file:
                file.write(str(candidate.epoch))
        self._epoch, self._controller_id = candidate.epoch, candidate.controller_id
        return True


async def _is_alive(heard_at: Callable[[], float | None]) -> bool:
    """A connection alone proves nothing: that of a crashed laptop stays open."""
    asked_at = time.monotonic()
    first_at = None
    while (last_at := heard_at()) is not None and time.monotonic() - max(last_at, asked_at) < SILENCE_S:
        if last_at > asked_at:
            first_at = first_at or last_at
            if last_at - first_at >= PROOF_OF_LIFE_S:
                return True
        await asyncio.sleep(POLL_S)
    return False
