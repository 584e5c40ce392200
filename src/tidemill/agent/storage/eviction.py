"""Deletes blobs ahead of the hourly pruning, and inputs: superseded checkpoints always, the rest for room."""

from __future__ import annotations

import asyncio
import logging
import math
import time

from tidemill.agent.attempts.attempt_table import AttemptTable

# Reading every manifest in use takes a while with large snapshots, so it gets at most this share of the time.
MAX_SHARE_OF_TIME = 0.1
# A local node shares the home's disk, so results that stay this long may be waiting for room that it holds.
UNCOLLECTED_S = 10.0
# Of the space for jobs, on a machine that has other uses.
MAX_INPUT_SHARE_OF_DISK = 0.5

_log = logging.getLogger(__name__)


class Eviction:
    def __init__(self, table: AttemptTable) -> None:
        self._table = table
        self._storage = table.context.storage
        self._task: asyncio.Task[None] | None = None
        self._not_before = 0.0
        self._checkpoints: set[str] = set()

    def tick(self) -> None:
        self._evict_inputs()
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

    def _evict_inputs(self) -> None:
        context = self._table.context
        unused = context.inputs.unused()
        if unused and context.is_short_of_disk():
            context.inputs.drop(unused[0])
        share = 1.0 if context.owns_machine else MAX_INPUT_SHARE_OF_DISK
        context.inputs.keep_within(share * context.settings.capacity_disk_bytes or math.inf)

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
