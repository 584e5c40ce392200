"""Keeps the unchanged files of an ended attempt's copy, so that a later attempt need not write them.

No two attempts ever have one file at once. A file is passed on only if nothing was done to it and no process
has it open, and it moves into new folders, where a process that is left in the old ones cannot find it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from tidemill.agent.storage import open_files
from tidemill.agent.storage.copies import Copy, open_folder
from tidemill.agent.storage.listing import FileStamp, TooManyFilesError, list_tree, stamp_of
from tidemill.common.filesystem import remove_tree
from tidemill.files.blobs import digest_of_open_file
from tidemill.files.disk import free_and_total_bytes
from tidemill.files.layers import Entries
from tidemill.files.manifest import FOLDER, Entry

MAX_SPARES = 16
# Long enough for the next member of an array.
KEEP_SPARE_S = 10.0
# The newest few wait for the next edit, as long as they are a small matter for memory and for the disk.
LASTING_SPARES = 4
KEEP_LASTING_S = 3600.0
MAX_LASTING_ITEMS = 100_000
MAX_LASTING_SHARE_OF_FREE = 0.1
# Making a file takes about as long as copying this much.
FILE_COST_BYTES = 32 << 10
_OLD_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

_log = logging.getLogger(__name__)


class UsedCopy(NamedTuple):
    copy: Copy  # its folder lies in one whose name is unique
    shows_writes: bool  # any write to a file has moved its change time, which no job can set
    since_boot_s: float  # when the job was given it


def _cost(entry: Entry) -> int:
    return entry.size + FILE_COST_BYTES


class Spare:
    def __init__(self, used: UsedCopy, folder: str, user: str) -> None:
        self.user = user
        self.since = time.monotonic()
        self.offered = used.copy.entries  # at most these are in it
        self.cost_bytes = sum(map(_cost, self.offered.values()))
        self._used: UsedCopy | None = used
        self._copy = Copy(folder)
        self._lock = threading.Lock()

    @property
    def is_ready(self) -> bool:
        return self._used is None

    def prepare(self) -> None:
        """Blocks while the files are moved, by whichever thread asks first."""
        with self._lock:
            if self._used is not None:
                try:
                    os.mkdir(self._copy.folder)
                    _move_unchanged(self._used, self._copy)
                except OSError as error:
                    _log.warning("the files of a working copy could not be kept: %s", error)
                finally:
                    self._used = None

    def move_to(self, folder: str) -> Copy | None:
        """None if anything has changed it since it was prepared."""
        self.prepare()
        with contextlib.suppress(OSError, TooManyFilesError):
            if list_tree(self._copy.folder) == self._copy.stamps:
                self._copy.move(folder)
                return self._copy
        self.remove()
        return None

    def remove(self) -> None:
        with self._lock:
            self._used = None
        remove_tree(self._copy.folder)

    def shared_bytes(self, wanted: Entries) -> int:
        had = self.offered
        return sum(
            entry.size + FILE_COST_BYTES
            for path, entry in wanted.items()
            if path in had and had[path].digest == entry.digest
        )


def _move_unchanged(used: UsedCopy, new: Copy) -> None:
    old = used.copy
    name = os.path.basename(os.path.dirname(old.folder))
    if open_files.is_mounted(name) or (
        not used.shows_writes and open_files.may_be_mapped(name, used.since_boot_s)
    ):
        return
    children: dict[str, list[Entry]] = defaultdict(list)
    for entry in old.entries.values():
        children[entry.path.rpartition("/")[0]].append(entry)
    for folder, entries in children.items():
        with contextlib.ExitStack() as stack:
            try:
                target = stack.enter_context(open_folder(f"{new.folder}/{folder}"))
                source = stack.enter_context(open_folder(os.path.dirname(old.folder)))
                for part in (os.path.basename(old.folder), *filter(None, folder.split("/"))):
                    source = stack.enter_context(open_folder(part, source))
            except OSError:  # the job has removed or replaced it
                continue
            for entry in entries:
                if stamp := _move(entry, old.stamps[entry.path], source, target, used.shows_writes):
                    new.entries[entry.path], new.stamps[entry.path] = entry, stamp


def _move(entry: Entry, written: FileStamp, source: int, target: int, shows_writes: bool) -> FileStamp | None:
    """None for what must be written again."""
    name = entry.path.rpartition("/")[2]
    if entry.kind == FOLDER:
        os.mkdir(name, 0o700, dir_fd=target)
        return stamp_of(os.lstat(name, dir_fd=target))
    try:
        descriptor = os.open(name, _OLD_FILE, dir_fd=source)
    except OSError:  # as for a symlink
        return None
    try:
        try:
            open_files.take_lease(descriptor)
            if stamp_of(os.fstat(descriptor)) != written:
                return None
            if not shows_writes and digest_of_open_file(descriptor) != entry.digest:
                return None
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
        except OSError:
            return None
        # The move has set its change time. All else shows that it is the same file, and has no other name.
        status = os.lstat(name, dir_fd=target)
        moved = stamp_of(status)
        is_same = moved.is_same_but_for_change_time(written) and status.st_nlink == 1
        if is_same and open_files.has_lease(descriptor):
            return moved
        os.unlink(name, dir_fd=target)
        return None
    finally:
        os.close(descriptor)


class Spares:
    """Safe to share between threads."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._spares: list[Spare] = []  # oldest first
        self._lock = threading.Lock()

    def add(self, used: UsedCopy, user: str) -> Spare:
        spare = Spare(used, f"{self._folder}/spare-{os.urandom(6).hex()}", user)
        with self._lock:
            self._spares.append(spare)
        return spare

    def take(self, wanted: Entries, user: str) -> Spare | None:
        """The one that saves the most. One that is mostly other files is left for those."""
        with self._lock:
            own = [spare for spare in reversed(self._spares) if spare.user == user]
        saved = {spare: spare.shared_bytes(wanted) for spare in own}
        with self._lock:
            useful = [s for s in own if s in self._spares and 2 * saved[s] >= s.cost_bytes]
            best = max(useful, key=lambda spare: (saved[spare], spare.is_ready), default=None)
            if best:
                self._spares.remove(best)
            return best

    def take_expired(self, is_room_wanted: bool, max_lasting_bytes: float) -> list[Spare]:
        if not self._spares:
            return []
        room_bytes = 0.0
        with contextlib.suppress(OSError):
            free_bytes = free_and_total_bytes(self._folder)[0]
            room_bytes = min(free_bytes * MAX_LASTING_SHARE_OF_FREE, max_lasting_bytes)
        room_items, now, expired = MAX_LASTING_ITEMS, time.monotonic(), []
        with self._lock:
            for place, spare in enumerate(reversed(self._spares)):
                room_bytes, room_items = room_bytes - spare.cost_bytes, room_items - len(spare.offered)
                is_lasting = place < LASTING_SPARES and room_bytes >= 0 and room_items >= 0
                is_old = now - spare.since >= (KEEP_LASTING_S if is_lasting else KEEP_SPARE_S)
                if is_old or is_room_wanted or place >= MAX_SPARES:
                    expired.append(spare)
            self._spares = [spare for spare in self._spares if spare not in expired]
        return expired
