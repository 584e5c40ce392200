"""Waking those who wait for a job, without polling."""

from __future__ import annotations

import asyncio


class JobWaiters:
    def __init__(self) -> None:
        self._waiters: dict[str, set[asyncio.Future[None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiters)

    def fire(self, key: str) -> None:
        for waiter in self._waiters.pop(key, ()):
            _wake(waiter)

    def fire_all(self) -> None:
        for key in list(self._waiters):
            self.fire(key)

    async def wait(self, key: str, timeout_s: float) -> None:
        """Returns at the next signal or at the timeout; callers look for themselves what changed."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        waiters = self._waiters.setdefault(key, set())
        waiters.add(waiter)
        timer = loop.call_later(timeout_s, _wake, waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            waiters.discard(waiter)
            if not waiters and self._waiters.get(key) is waiters:
                del self._waiters[key]


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
