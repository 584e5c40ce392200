"""Deletes blobs ahead of the hourly pruning: superseded checkpoints always, and the rest for want of room."""

from __future__ import annotations

import asyncio
import logging
import time

from tidemill.agent.attempts.attempt_table import AttemptTable

# Reading every manifest in use takes a while with large snapshots, so it gets at most this share of the time.
MAX_SHARE_OF_TIME = 0.1
# A local node shares the home's disk, so results that stay this long may be waiting for room that it holds.
UNCOLLECTED_S = 10.0

_log = logging.getLogger(__name__)


class Eviction:
    def __init__(self, table: AttemptTable) -> None:
        self._table = table
        self._storage = table.context.storage
        self._task: asyncio.Task[None] | None = None
        self._not_before = 0.0
        self._checkpoints: set[str] = set()

    def tick(self) -> None:
        if self._task or time.monotonic() < self._not_before:
            return
        storage, overdue = self._storage, time.time() - UNCOLLECTED_S
        if not self._table.context.owns_machine:
            storage.is_room_wanted |= any(
                r.outputs and r.ended_at < overdue for r in self._table.records.values()
            )
        checkpoints = {record.checkpoint for record in self._table.records.values() if record.checkpoint}
        if storage.is_room_wanted or storage.has_loose_checkpoint_files or checkpoints != self._checkpoints:
            self._checkpoints = checkpoints
            self._task = asyncio.create_task(self._evict())

    async def _evict(self) -> None:
        storage, began = self._storage, time.monotonic()
        everything, storage.is_room_wanted = storage.is_room_wanted, False
        try:
            manifests, cutoff = self._table.manifests_in_use(), storage.settled_before()
            await asyncio.to_thread(storage.evict, manifests, cutoff, everything=everything)
        except OSError as error:
            _log.error("blobs could not be deleted: %s", error)
        finally:
            self._not_before = began + (time.monotonic() - began) / MAX_SHARE_OF_TIME
            self._task = None
