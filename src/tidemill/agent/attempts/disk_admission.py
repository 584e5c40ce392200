"""Starts an attempt only when the node's disk has room for it, and decides who is to blame for a full one."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tidemill.agent.context import NodeContext
from tidemill.agent.storage.node_storage import SPARE_SPACE_BYTES, reserve_bytes
from tidemill.agent.storage.workspaces import Workspace
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.formatting import describe_bytes
from tidemill.common.outcome import Outcome
from tidemill.files.disk import bytes_on_disk, free_and_total_bytes
from tidemill.files.manifest import read_manifest
from tidemill.protocol.messages import Start
from tidemill.protocol.wire import WaitsForRoom

if TYPE_CHECKING:
    from tidemill.agent.inputs.supply import InputSupply

POLL_S = 0.2
MAX_CACHED_SIZES = 1024
# Deleting takes time, so a disk counts as full for good only when it has gained no room for this long.
SETTLE_S = 4.0
# No attempt starts with less free space than this, or than the reserve of a small disk.
MAX_FLOOR_BYTES = 64 << 20
# A write has surely failed on a disk with no more free than the spare space, which is given up at that point.
EXHAUSTED_BYTES = SPARE_SPACE_BYTES + (1 << 20)


class DiskFullError(Exception):
    """Waiting on this node would not help."""

    def __init__(self, outcome: str, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


@dataclass
class _Admitted:
    workspace: Workspace
    copy_bytes: int
    at: float


class DiskAdmission:
    def __init__(self, context: NodeContext) -> None:
        self._context = context
        self._admitted: dict[AttemptKey, _Admitted] = {}
        self._sizes: dict[str, int] = {}  # of trees, by manifest
        self._only_attempt: AttemptKey | None = None  # set while no second one has ever started here
        self.short_at = float("-inf")  # when the disk was last seen to be short of space
        # The free space before the first attempt; a file, so that a resumed node does not pass for new.
        self._baseline_file = f"{context.layout.directory}/free-when-new"
        self._baseline_bytes: int | None = None
        with contextlib.suppress(OSError, ValueError), open(self._baseline_file) as file:
            self._baseline_bytes = int(file.read())

    @property
    def is_node_new(self) -> bool:
        return self._baseline_bytes is None

    @functools.cached_property
    def inputs(self) -> InputSupply:
        from tidemill.agent.inputs.supply import InputSupply  # here, as HTTP and TLS are slow to load

        return InputSupply(self._context, lambda: bool(self._admitted), lambda: self.is_node_new)

    async def admit(self, start: Start, workspace: Workspace) -> None:
        """Returns when its working copy fits. A hold never waits: its user may have come to tidy up."""
        need_bytes = await self._copy_bytes(start, workspace)
        await self._free_scratch(start.scratch_bytes)
        told = None
        if not start.hold:
            async for _ in self.until_room(need_bytes):
                if told is not self._context.controller:
                    told = self._context.controller
                    self._context.tell(WaitsForRoom(start.key, need_bytes + self._floor_bytes()))
        if told:
            self._context.tell(WaitsForRoom(start.key, 0))
        self._only_attempt = start.key if self.is_node_new else None
        if self.is_node_new:
            self._baseline_bytes = self._free_bytes_in_all()
            with contextlib.suppress(OSError), open(self._baseline_file, "w") as file:
                file.write(str(self._baseline_bytes))
        self._admitted[start.key] = _Admitted(workspace, need_bytes, time.monotonic())

    async def _free_scratch(self, size_bytes: int) -> None:
        """A job may fill the space that it was promised sooner than unused inputs could make way."""
        context = self._context
        while size_bytes and free_and_total_bytes(context.inputs_disk)[0] < size_bytes:
            if not await context.inputs.free_some():
                return

    def leave(self, key: AttemptKey) -> None:
        self._admitted.pop(key, None)

    async def until_room(self, need_bytes: int) -> AsyncIterator[None]:
        """Yields each time that it finds no room for a job's files. Raises DiskFullError."""
        context, directory = self._context, self._context.layout.directory
        best_bytes, best_at = 0, time.monotonic()
        while True:
            free_bytes, total_bytes = free_and_total_bytes(directory)
            if self._fits(need_bytes, free_bytes):
                return
            if not context.workspaces.scratch_root and await context.inputs.free_some():
                continue
            if 2 * need_bytes > total_bytes:  # they are kept once, and copied once
                raise self._refusal(Outcome.OUT_OF_DISK, need_bytes, free_bytes)
            context.workspaces.drop_spares(is_room_wanted=True)
            context.storage.is_room_wanted = True
            if free_bytes > best_bytes or self._may_come_free(need_bytes, free_bytes):
                best_bytes, best_at = free_bytes, time.monotonic()
            elif time.monotonic() - best_at > SETTLE_S:
                outcome = Outcome.OUT_OF_DISK if self.is_node_new else Outcome.NODE_FULL
                raise self._refusal(outcome, need_bytes, free_bytes)
            yield
            await asyncio.sleep(POLL_S)

    def _fits(self, need_bytes: int, free_bytes: int) -> bool:
        context = self._context
        copying_bytes = sum(a.copy_bytes for a in self._admitted.values() if not a.workspace.is_filled)
        # Running attempts must not be brought under pressure by a newcomer's copy.
        margin_bytes = min(need_bytes, reserve_bytes(context.layout.directory)) if self._admitted else 0
        floor_bytes, store = self._floor_bytes(), context.workspaces.scratch_root
        return free_bytes - copying_bytes >= need_bytes + margin_bytes + floor_bytes and (
            not store or free_and_total_bytes(store)[0] >= floor_bytes
        )

    def _may_come_free(self, need_bytes: int, free_bytes: int) -> bool:
        if not self._context.owns_machine:
            # The next local node would be on the same disk. Only a used one's own files go with it.
            return bool(self._admitted) or self.is_node_new
        copies_bytes = sum(each.copy_bytes for each in self._admitted.values())
        return bool(self._admitted) and free_bytes + copies_bytes >= need_bytes + self._floor_bytes()

    def _floor_bytes(self) -> int:
        return min(reserve_bytes(self._context.layout.directory), MAX_FLOOR_BYTES)

    def _refusal(self, outcome: str, need_bytes: int, free_bytes: int) -> DiskFullError:
        wanted = describe_bytes(need_bytes + self._floor_bytes())
        detail = f"it needs {wanted} to start, and {describe_bytes(free_bytes)} is free"
        cure = "; send fewer files, or give the pool a larger disk" if outcome == Outcome.OUT_OF_DISK else ""
        return DiskFullError(outcome, detail + cure)

    async def _copy_bytes(self, start: Start, workspace: Workspace) -> int:
        digests = filter(None, [start.checkpoint, *(layer.manifest for layer in workspace.layers)])
        return sum([await self._tree_bytes(digest, start.home_blobs) for digest in digests])

    async def _tree_bytes(self, digest: str, home_blobs: str) -> int:
        if digest not in self._sizes:
            storage = self._context.storage
            manifest = storage.small_manifest(digest, home_blobs)
            if manifest is None:
                manifest = await asyncio.to_thread(read_manifest, storage.source(home_blobs), digest)
            if len(self._sizes) >= MAX_CACHED_SIZES:
                self._sizes.clear()
            self._sizes[digest] = bytes_on_disk(entry.size for entry in manifest.entries)
        return self._sizes[digest]

    def _free_bytes_by_disk(self) -> list[int]:
        disks = self._context.layout.directory, self._context.workspaces.scratch_root
        return [free_and_total_bytes(path)[0] for path in disks if path and os.path.exists(path)]

    def _free_bytes_in_all(self) -> int:
        return sum(self._free_bytes_by_disk())

    def explains_failure(self, key: AttemptKey, *, says_disk_full: bool) -> bool:
        """Whether a full disk is why it failed. Many programs delete what they had half written."""
        if self._context.is_short_of_disk():
            return says_disk_full or min(self._free_bytes_by_disk()) < EXHAUSTED_BYTES
        if not says_disk_full or key not in self._admitted:
            return False
        is_half_taken = 2 * self._free_bytes_in_all() < (self._baseline_bytes or 0)
        is_filled_by_leftovers = self._context.owns_machine and is_half_taken
        return is_filled_by_leftovers or self.short_at > self._admitted[key].at

    async def are_others_to_blame(self, start: Start) -> bool:
        """For an attempt that ran out of disk: whether it may do better on a new node, or with fewer jobs."""
        own = self._admitted.get(start.key)
        if own is None or start.hold or start.in_place:
            return False
        if not own.workspace.is_filled and not self._context.owns_machine:
            return True  # something outside this node took the room that it was admitted to
        if self._only_attempt == start.key:
            return False
        taken_bytes = (self._baseline_bytes or 0) - self._free_bytes_in_all()
        own_bytes = sum(self._context.log_sizes(start.key))
        own_bytes += await asyncio.to_thread(own.workspace.grown_bytes)
        return own_bytes < taken_bytes - own_bytes - own.copy_bytes
