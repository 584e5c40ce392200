"""Repeats a transfer into the home when, and only when, the home has room for it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tidemill.common.attempt_key import AttemptKey
from tidemill.links.space import POLL_S, HomeSpace, NoRoomError
from tidemill.model.disks import DiskWaitKind


class RoomWait(NamedTuple):
    key: AttemptKey
    what: DiskWaitKind | None  # None when it no longer waits
    size_bytes: int


class RoomWaits:
    """For one connection."""

    def __init__(self, space: HomeSpace, report: Callable[[RoomWait], None]) -> None:
        self.space = space
        self._report = report
        self._ended: set[AttemptKey] = set()
        self._stopped: set[AttemptKey] = set()
        self._waits: dict[AttemptKey, dict[object, int]] = {}

    def note_ended(self, key: AttemptKey) -> None:
        self._ended.add(key)
        if key in self._waits:
            self._announce(key)

    def note_stopped(self, key: AttemptKey) -> None:
        """What does not fit of a stopped rank is given up, or else a cancel could never end."""
        self._stopped.add(key)

    def forget(self, key: AttemptKey) -> None:
        self._ended.discard(key)
        self._stopped.discard(key)

    def is_given_up(self, key: AttemptKey) -> bool:
        return key in self._stopped and key in self._ended

    def set_wait(self, key: AttemptKey, subject: object, size_bytes: int) -> None:
        """A size of 0 ends the wait."""
        waits = self._waits.setdefault(key, {})
        has_changed = bool(size_bytes) != (subject in waits)
        waits[subject] = size_bytes
        if not size_bytes:
            del waits[subject]
        if not waits:
            del self._waits[key]
        if has_changed:
            self._announce(key)

    def _announce(self, key: AttemptKey) -> None:
        what = DiskWaitKind.RESULTS if key in self._ended else DiskWaitKind.PROGRESS
        sizes = self._waits.get(key, {}).values()
        self._report(RoomWait(key, what if sizes else None, max(sizes, default=0)))

    async def transfer(
        self, key: AttemptKey, attempt: Callable[[], Awaitable[None]], is_outdated: Callable[[], bool] = bool
    ) -> None:
        """Raises NoRoomError only once the transfer is outdated or given up."""
        while True:
            try:
                return await attempt()
            except NoRoomError as error:
                self.set_wait(key, attempt, error.size_bytes)
                while not (is_over := is_outdated() or self.is_given_up(key)):
                    await asyncio.sleep(POLL_S)
                    await self.space.recheck()
                    if self.space.fits(error.size_bytes):
                        break
                self.set_wait(key, attempt, 0)
                if is_over:
                    raise
