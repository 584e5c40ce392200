"""An attempt's own folders. If it leaves them untouched, the next attempt with the same files gets them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Iterable, Iterator

from tidemill.agent.layout import Layout
from tidemill.agent.storage.listing import Listing, TooManyFilesError, disk_bytes, is_empty, list_tree
from tidemill.agent.storage.node_storage import NodeStorage
from tidemill.common.filesystem import remove_tree
from tidemill.files.checkpoints import split_checkpoint
from tidemill.files.extract import extract
from tidemill.files.layers import Entries, apply_layer, is_within, merge_layers
from tidemill.files.manifest import Entry, Manifest, in_order, read_manifest
from tidemill.files.times import STEP_NS, ClockShift, newest_time
from tidemill.protocol.messages import Overlay, Start

MAX_SPARES = 16
KEEP_SPARE_S = 10.0
# Up to these sizes a tree is handled on the event loop, which is quicker than handing it to a thread.
SMALL_TREE_ITEMS = 32
SMALL_TREE_BYTES = 256 << 10
# Where in the outputs they come back, if a job writes files beside its copy.
OUTSIDE_FOLDER = "outside-workdir"


class AbandonedError(Exception):
    """The attempt was stopped while its files were being copied."""


def _layers(start: Start) -> tuple[Overlay, ...]:
    if start.in_place:
        return ()
    return (*([Overlay(start.snapshot)] if start.snapshot else []), *start.overlays)


def _may_reuse(start: Start) -> bool:
    return not (start.hold or start.checkpoint or start.setup or start.engine or start.inputs)


class Workspace:
    def __init__(self, root: str, scratch: str, start: Start) -> None:
        self.root = root
        self.copy = f"{root}/work"
        self.checkpoint = f"{root}/checkpoint"
        self.scratch = scratch
        self.user = start.user
        self.layers = _layers(start)
        self.baseline: Listing = {}
        self.submitted: Entries = {}  # the snapshot and the overlays
        self.given: Entries = {}  # the same, with the checkpoint's paths put back
        self.restored = split_checkpoint(Manifest())
        self.shift = ClockShift()
        self.as_of_ns: int | None = None  # the newest time in the snapshot
        self.input_bytes = 0  # in the copy, and not the job's doing
        self.is_filled = False
        self.is_reusable = _may_reuse(start)
        self.is_abandoned = False
        self.idle_since = 0.0
        self._names: set[str] = set()
        self._has_snapshot = bool(start.snapshot and self.layers)

    def is_small(self, storage: NodeStorage) -> bool:
        if len(self.layers) > SMALL_TREE_ITEMS:
            return False
        manifests = [storage.small_manifest(layer.manifest) for layer in self.layers]
        small = [manifest for manifest in manifests if manifest is not None]
        return (
            len(small) == len(manifests)
            and sum(len(manifest.entries) for manifest in small) <= SMALL_TREE_ITEMS
            and sum(manifest.total_bytes for manifest in small) <= SMALL_TREE_BYTES
        )

    def fill(self, storage: NodeStorage, folder: str, checkpoint: str) -> None:
        """Lays the layers into `folder`, which is the copy unless this is a hold."""
        for path in (self.root, self.copy, self.checkpoint, self.scratch):
            os.mkdir(path)
        self._names = set(os.listdir(self.root))
        layers = [(read_manifest(storage.blobs, layer.manifest), layer.prefix) for layer in self.layers]
        snapshot = layers.pop(0)[0] if self._has_snapshot else Manifest()
        self.as_of_ns = newest_time(snapshot.entries)
        self.given = self.submitted = merge_layers(snapshot, layers)
        if checkpoint:
            self.restored = split_checkpoint(read_manifest(storage.blobs, checkpoint))
        if self.restored.prefix and folder == self.copy:  # in place, the files are still there, or newer ones
            self.given = dict(self.submitted)
            apply_layer(self.given, self.restored.paths.entries, self.restored.paths.deleted)
        # By the file system's own clock, so that a write shows however coarse that is.
        now_ns = os.stat(self.root).st_mtime_ns
        self.shift = ClockShift([*self.given.values(), *self.restored.folder.entries], now_ns)
        self._extract(storage, self.given.values(), folder, now_ns)
        self._extract(storage, self.restored.folder.entries, self.checkpoint, now_ns)
        self.take_baseline()
        self.is_filled = True

    def _extract(self, storage: NodeStorage, entries: Iterable[Entry], folder: str, now_ns: int) -> None:
        def source(digest: str) -> Iterator[bytes]:
            for chunk in storage.blobs.chunks(digest):
                if self.is_abandoned:
                    raise AbandonedError
                yield chunk

        dated = [
            entry._replace(modified_ns=now_ns - STEP_NS) if entry.modified_ns is None else entry
            for entry in self.shift.to_node(entries)
        ]
        if dated:
            extract(in_order(dated), source, folder, verify=False)

    def take_baseline(self) -> None:
        self.baseline = list_tree(self.copy, unlock=True)

    def forget(self, root: str) -> None:
        """An input takes this path. What was submitted there has then not been deleted by the job."""
        self.submitted = {path: each for path, each in self.submitted.items() if not is_within(path, [root])}
        self.given = {path: each for path, each in self.given.items() if not is_within(path, [root])}

    def names_around_copy(self) -> set[str]:
        try:
            return set(os.listdir(self.root))
        except OSError:
            return set()

    def move_into_copy(self, names: Iterable[str]) -> str:
        """Things beside the copy thus become outputs. Returns the folder that they are then in."""
        folder = OUTSIDE_FOLDER
        # An earlier job's files there are inputs of this one, and stay as they are.
        while os.path.lexists(f"{self.copy}/{folder}"):
            folder = f"{OUTSIDE_FOLDER}-{os.urandom(3).hex()}"
        os.mkdir(f"{self.copy}/{folder}")
        for name in names:
            os.rename(f"{self.root}/{name}", f"{self.copy}/{folder}/{name}")
        return folder

    def is_plainly_untouched(self) -> bool:
        """Quick enough for the event loop, and so false for every large tree."""
        try:
            return (
                len(self.baseline) <= SMALL_TREE_ITEMS
                and self.is_bare_around_copy()
                and list_tree(self.copy, len(self.baseline)) == self.baseline
            )
        except (OSError, TooManyFilesError):
            return False

    def is_bare_around_copy(self) -> bool:
        try:
            for folder in (self.copy, self.checkpoint, self.scratch):
                mode = os.lstat(folder).st_mode
                if not stat.S_ISDIR(mode) or mode & stat.S_IRWXU != stat.S_IRWXU:
                    return False
            if not (is_empty(self.checkpoint) and is_empty(self.scratch)):
                return False
            return set(os.listdir(self.root)) == self._names
        except OSError:
            return False

    def grown_bytes(self) -> int:
        """How much more disk it takes than when it was filled."""
        used = sum(disk_bytes(folder) for folder in (self.copy, self.checkpoint, self.scratch))
        return used - self.input_bytes - sum(stamp.disk_bytes for stamp in self.baseline.values())

    def remove(self) -> None:
        remove_tree(self.scratch)
        remove_tree(self.root)


class Workspaces:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._spares: list[Workspace] = []
        self.scratch_root = ""  # on the instance store, where there is one

    def take(self, start: Start) -> Workspace:
        if _may_reuse(start):
            layers = _layers(start)
            for spare in reversed(self._spares):
                if spare.layers == layers and spare.user == start.user:
                    self._spares.remove(spare)
                    return spare
        name = os.urandom(6).hex()
        root = f"{self._layout.work}/{name}"
        return Workspace(
            root, f"{self.scratch_root}/{name}" if self.scratch_root else f"{root}/scratch", start
        )

    def give_back(self, workspace: Workspace, *, is_untouched: bool) -> None:
        if is_untouched and workspace.is_reusable and workspace.is_filled:
            workspace.idle_since = time.monotonic()
            self._spares.append(workspace)
            if len(self._spares) <= MAX_SPARES:
                return
            workspace = self._spares.pop(0)
        asyncio.get_running_loop().run_in_executor(None, workspace.remove)

    def drop_spares(self, idle_s: float = KEEP_SPARE_S) -> None:
        while self._spares and time.monotonic() - self._spares[0].idle_since >= idle_s:
            self.give_back(self._spares.pop(0), is_untouched=False)

    def clear(self, folder: str) -> None:
        """Removes what an earlier daemon left in it."""
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                asyncio.get_running_loop().run_in_executor(None, remove_tree, f"{folder}/{name}")
