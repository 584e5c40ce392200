"""The room on the home's disk, which all links share. Nothing is fetched that could not be kept."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from tidemill.common.formatting import describe_bytes
from tidemill.common.waiting import Backoff
from tidemill.files.disk import free_and_total_bytes, is_disk_full, is_disk_full_error

# Transfers leave this share of the disk free for the store, within these bounds.
FLOOR_FRACTION = 0.05
MIN_FLOOR_BYTES = 8 << 20
MAX_FLOOR_BYTES = 64 << 20
POLL_S = 0.5
FIRST_TRIAL_S = 1.0
MAX_TRIAL_GAP_S = 30.0
_LEAST_TRIAL_BYTES = 1 << 20


class NoRoomError(Exception):
    def __init__(self, size_bytes: int) -> None:
        super().__init__(f"the home's disk has no room for {describe_bytes(size_bytes)}")
        self.size_bytes = size_bytes


class HomeSpace:
    """Use it on the event loop only."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reserved_bytes = 0
        # Under a quota, or with no inode left, a write fails on a disk that says it has room.
        self._refused_bytes: int | None = None
        self._trial_at = 0.0
        self._trial_gaps = Backoff(FIRST_TRIAL_S, MAX_TRIAL_GAP_S)

    def room_bytes(self) -> int:
        """What fits must be smaller than this."""
        room_bytes = self._reported_room_bytes()
        return room_bytes if self._refused_bytes is None else min(room_bytes, self._refused_bytes)

    def _reported_room_bytes(self) -> int:
        free_bytes, total_bytes = free_and_total_bytes(self._folder)
        floor_bytes = min(max(int(total_bytes * FLOOR_FRACTION), MIN_FLOOR_BYTES), MAX_FLOOR_BYTES)
        return max(free_bytes - floor_bytes, 0)

    def unreserved_bytes(self) -> int:
        """Beside the transfers that are under way."""
        return self.room_bytes() - self._reserved_bytes

    def fits(self, size_bytes: int) -> bool:
        return size_bytes < self.unreserved_bytes()

    @contextlib.contextmanager
    def claim(self, size_bytes: int, *, may_use_floor: bool = False) -> Iterator[None]:
        """Goes around a transfer. Raises NoRoomError before it, or if the disk refuses a write in it."""
        if not (may_use_floor or self.fits(size_bytes)):
            raise NoRoomError(size_bytes)
        self._reserved_bytes += size_bytes
        try:
            yield
        except OSError as error:
            if not is_disk_full_error(error):
                raise
            self._refused_bytes = min(size_bytes, self._refused_bytes or size_bytes)
            self._trial_gaps.reset()
            self._trial_at = time.monotonic() + self._trial_gaps.next_s()
            raise NoRoomError(size_bytes) from error
        finally:
            self._reserved_bytes -= size_bytes

    @property
    def is_recheck_due(self) -> bool:
        return self._refused_bytes is not None and time.monotonic() >= self._trial_at

    async def recheck(self) -> None:
        """After a refused write, only a trial shows that there is room again. It costs no transfer."""
        size_bytes = self._refused_bytes
        if size_bytes is None or not self.is_recheck_due:
            return
        if size_bytes >= self._reported_room_bytes():
            self._refused_bytes = None  # the disk's own figure explains the refusal
            return
        self._trial_at = float("inf")
        try:
            if not await asyncio.to_thread(is_disk_full, self._folder, size_bytes + _LEAST_TRIAL_BYTES):
                self._refused_bytes = None
        finally:
            self._trial_at = time.monotonic() + self._trial_gaps.next_s()
