"""The inputs that a node has fetched: who uses them, whether they are intact, and which go first."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tidemill.common.filesystem import remove_tree, sync_path, write_atomically
from tidemill.protocol.inputs import CONTENT, MAX_CACHED_INPUTS, OBJECT_LIST, InputsCached

KEEP_UNUSED_S = 7 * 86400.0
# By then the kernel has written the files by itself, so a sync costs little.
SAVE_AFTER_S = 40.0
_RECORD = "record"
_SUM_BITS = (1 << 64) - 1


class Fingerprint(NamedTuple):
    """Of a tree's names, sizes and times."""

    files: int
    content: int
    inodes: int  # also changes with a file's mode and links, and cannot be set back


def walk(root: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each folder comes before its content. It holds only the folders that are still to be read."""
    yield root, (status := os.lstat(root))
    folders = [root] if stat.S_ISDIR(status.st_mode) else []
    while folders:
        with os.scandir(folders.pop()) as items:
            for item in items:
                yield item.path, (status := item.stat(follow_symlinks=False))
                if stat.S_ISDIR(status.st_mode):
                    folders.append(item.path)


def fingerprint_of(root: str) -> Fingerprint | None:
    """None if it cannot be read. Python hashes whole numbers alike in every process."""
    files = content = inodes = 0
    try:
        for _, status in walk(root):
            files += stat.S_ISREG(status.st_mode)
            content += hash((status.st_ino, status.st_size, status.st_mtime_ns))
            inodes += hash((status.st_ino, status.st_mode, status.st_ctime_ns))
    except OSError:
        return None
    return Fingerprint(files, content & _SUM_BITS, inodes & _SUM_BITS)


@dataclass(eq=False)
class CachedInput:
    id: str
    folder: str
    disk_bytes: int
    fingerprint: Fingerprint | None = None  # None until it is whole
    used_at: float = 0.0
    users: int = 0
    is_saved: bool = False  # so that it outlasts the agent, and a power cut
    prefix: str = ""  # the source, if that is one; `objects` then lists what was below it
    # How many attempts have had a link to it, through which they could write, and how many left it as it was.
    linkers: int = 0
    harmless_linkers: int = 0

    @property
    def content(self) -> str:
        return f"{self.folder}/{CONTENT}"

    @property
    def objects(self) -> str:
        return f"{self.folder}/{OBJECT_LIST}"


class InputCache:
    """Use it on the event loop only."""

    def __init__(self, folder: str, tell: Callable[[InputsCached], None]) -> None:
        self.folder = folder
        self._tell = tell
        self.entries: dict[str, CachedInput] = {}  # by id
        self._removals: set[asyncio.Future[None]] = set()
        self._saving: asyncio.Future[None] | None = None

    def open(self) -> None:
        """Takes up what an earlier daemon saved, and removes the rest."""
        folder = self.folder
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            entry = _read_record(f"{folder}/{name}")
            if entry is None or self.entries.setdefault(entry.id, entry) is not entry:
                self._remove(f"{folder}/{name}")

    def announce(self) -> None:
        self._tell(InputsCached([entry.id for entry in self.entries.values() if entry.fingerprint]))

    def add(self, input_id: str, disk_bytes: int) -> CachedInput:
        """It has no folder yet."""
        entry = CachedInput(input_id, f"{self.folder}/{input_id}-{os.urandom(3).hex()}", disk_bytes)
        self.entries[input_id] = entry
        return entry

    def latest_of(self, prefix: str) -> CachedInput | None:
        """The version of it that was fetched or used last."""
        whole = (e for e in self.entries.values() if prefix and e.prefix == prefix and e.fingerprint)
        return max(whole, key=lambda entry: entry.used_at, default=None)

    def leave(self, entry: CachedInput) -> None:
        """Undoes one count of `users`."""
        entry.users -= 1
        entry.used_at = time.time()
        if not entry.users and self.entries.get(entry.id) is not entry:
            self._remove(entry.folder)

    def drop(self, entry: CachedInput) -> None:
        """No more jobs get it. Its files go with its last user."""
        if self.entries.get(entry.id) is entry:
            del self.entries[entry.id]
            with contextlib.suppress(OSError):
                os.unlink(f"{entry.folder}/{_RECORD}")
            if not entry.users:
                self._remove(entry.folder)
            self.announce()

    def _remove(self, folder: str) -> None:
        removal = asyncio.get_running_loop().run_in_executor(None, remove_tree, folder)
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    @property
    def total_bytes(self) -> int:
        return sum(entry.disk_bytes for entry in self.entries.values())

    @property
    def is_in_use(self) -> bool:
        return any(entry.users for entry in self.entries.values())

    def unused(self) -> list[CachedInput]:
        """Those that were used longest ago come first."""
        return sorted((e for e in self.entries.values() if not e.users), key=lambda entry: entry.used_at)

    async def free_some(self, spared: Collection[str] = ()) -> bool:
        """Removes one that no job uses. False if there is no room to be gained."""
        if not self._removals and (entry := next((e for e in self.unused() if e.id not in spared), None)):
            self.drop(entry)
        if not self._removals:
            return False
        await asyncio.wait(self._removals)
        return True

    def keep_within(self, limit_bytes: float) -> None:
        """The one that was used last stays whatever its size, since the next job most likely needs it."""
        unused, total_bytes = self.unused(), self.total_bytes
        for entry in unused:
            is_over = total_bytes > limit_bytes or len(self.entries) > MAX_CACHED_INPUTS
            if (is_over and entry is not unused[-1]) or time.time() - entry.used_at > KEEP_UNUSED_S:
                total_bytes -= entry.disk_bytes
                self.drop(entry)

    def save(self, after_s: float = SAVE_AFTER_S) -> asyncio.Future[None] | None:
        """Begins to make those that were fetched this long ago outlast the agent."""
        if self._saving is None or self._saving.done():
            due = [e for e in self.entries.values() if e.fingerprint and not e.is_saved]
            if due := [entry for entry in due if time.time() - entry.used_at >= after_s]:
                self._saving = asyncio.ensure_future(self._save(due))
        return self._saving

    async def _save(self, entries: list[CachedInput]) -> None:
        for entry in entries:
            entry.is_saved = True
            with contextlib.suppress(OSError):
                await asyncio.to_thread(_sync_tree, entry.folder)
                if self.entries.get(entry.id) is entry:
                    record = json.dumps([entry.id, entry.disk_bytes, entry.fingerprint, entry.prefix])
                    write_atomically(f"{entry.folder}/{_RECORD}", record, sync=False)


def _sync_tree(root: str) -> None:
    for path, _ in walk(root):
        sync_path(path)


def _read_record(folder: str) -> CachedInput | None:
    with contextlib.suppress(OSError, ValueError, TypeError), open(f"{folder}/{_RECORD}") as file:
        input_id, disk_bytes, fingerprint, prefix = json.load(file)
        return CachedInput(
            input_id, folder, disk_bytes, Fingerprint(*fingerprint), time.time(), is_saved=True, prefix=prefix
        )
    return None
