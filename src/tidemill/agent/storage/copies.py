"""Writes a working copy, and only as much of it as is not there already."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from tidemill.agent.storage.listing import Listing, stamp_of
from tidemill.common.filesystem import write_all
from tidemill.files.blobs import CHUNK_BYTES, BlobError, BlobStore, digest_of_open_file
from tidemill.files.layers import Entries
from tidemill.files.manifest import FILE, FOLDER, Entry, ManifestError

# An attempt that is stopped waits for at most this much copying.
COPY_STEP_BYTES = 64 << 20
# From this many files on, a second thread gains more than it costs.
MANY_FILES = 500
MAX_CHECKED_BLOBS = 10_000
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@contextlib.contextmanager
def open_folder(path: str, parent: int | None = None) -> Iterator[int]:
    """Refuses a symlink."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class BlobCopier:
    """Checks what it copies: a small blob each time, and a large one when it is not in `checked`."""

    def __init__(self, blobs: BlobStore, checked: set[str], check_wanted: Callable[[], None]) -> None:
        self._blobs, self._checked, self._check_wanted = blobs, checked, check_wanted

    def copy(self, entry: Entry, target: int) -> None:
        self._check_wanted()
        location = self._blobs.location(entry.digest)
        source = os.open(location, os.O_RDONLY)
        try:
            data = os.read(source, entry.size + 1) if entry.size <= CHUNK_BYTES else None
            if data is not None and len(data) == entry.size:
                self._check(entry, hashlib.sha256(data).hexdigest())
                write_all(target, data)
                return
            if location not in self._checked:
                os.lseek(source, 0, os.SEEK_SET)
                self._check(entry, digest_of_open_file(source, self._check_wanted))
                if len(self._checked) >= MAX_CHECKED_BLOBS:
                    self._checked.clear()
                self._checked.add(location)
            self._copy_large(source, target)
        finally:
            os.close(source)

    def chunks(self, digest: str) -> Iterator[bytes]:
        for chunk in self._blobs.chunks(digest):
            self._check_wanted()
            yield chunk

    def _check(self, entry: Entry, found: str) -> None:
        if found != entry.digest:
            self._blobs.path(entry.digest).unlink(missing_ok=True)  # so that it is sent again
            raise BlobError(
                f"the stored content of {entry.path!r:.200} ({entry.digest}) is damaged; submit it again"
            )

    def _copy_large(self, source: int, target: int) -> None:
        offset = 0
        # The kernel shares the blocks where the file system can, as XFS and Btrfs do.
        with contextlib.suppress(OSError, AttributeError):
            while size_bytes := os.copy_file_range(source, target, COPY_STEP_BYTES, offset):
                offset += size_bytes
                self._check_wanted()
        while chunk := os.pread(source, CHUNK_BYTES, offset):
            write_all(target, chunk)
            offset += len(chunk)
            self._check_wanted()


class Copy:
    """A folder, with a record of what the agent put there."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.entries: Entries = {}  # each folder before its content
        self.stamps: Listing = {}  # as they were written

    def move(self, folder: str) -> None:
        os.rename(self.folder, folder)
        self.folder = folder

    def update(self, wanted: Sequence[Entry], copier: BlobCopier) -> None:
        """Only while no job has had it. The entries are in a manifest's order, with every folder and time."""
        had, by_path = self.entries, {entry.path: entry for entry in wanted}
        with open_folder(self.folder) as root:
            for path in reversed([path for path, entry in had.items() if by_path.get(path) != entry]):
                if path not in by_path or by_path[path].content != had[path].content:
                    (os.rmdir if had[path].kind == FOLDER else os.unlink)(path, dir_fd=root)
                    del had[path], self.stamps[path]
            differing = [entry for entry in wanted if had.get(entry.path) != entry]
            new_files = []
            for entry in differing:
                if entry.path in had:
                    self._set_attributes(entry, root)
                    continue
                parent = entry.path.rpartition("/")[0]
                if parent and by_path.get(parent, entry._replace(kind=FILE)).kind != FOLDER:
                    raise ManifestError(f"{entry.path!r} does not lie in a folder")
                if entry.kind == FILE:
                    new_files.append(entry)
                elif entry.kind == FOLDER:
                    os.mkdir(entry.path, 0o700, dir_fd=root)
                else:
                    os.symlink(entry.target, entry.path, dir_fd=root)
                    self._set_attributes(entry, root)
            self._write_files(new_files, root, copier)
            for entry in wanted:
                if entry.kind == FOLDER:
                    self._set_attributes(entry, root)
        self.entries = by_path

    def _set_attributes(self, entry: Entry, root: int) -> None:
        if not entry.target:
            os.chmod(entry.path, entry.mode | (stat.S_IRWXU if entry.kind == FOLDER else 0), dir_fd=root)
        times = time.time_ns(), entry.modified_ns or 0
        os.utime(entry.path, ns=times, dir_fd=root, follow_symlinks=False)
        self.stamps[entry.path] = stamp_of(os.lstat(entry.path, dir_fd=root))

    def _write_files(self, entries: Sequence[Entry], root: int, copier: BlobCopier) -> None:
        now_ns, stamps = time.time_ns(), self.stamps

        def write(share: Sequence[Entry]) -> None:
            for entry in share:
                target = os.open(entry.path, _NEW_FILE, 0o600, dir_fd=root)
                try:
                    copier.copy(entry, target)
                    os.fchmod(target, entry.mode)
                    os.utime(target, ns=(now_ns, entry.modified_ns or 0))
                    stamps[entry.path] = stamp_of(os.fstat(target))
                finally:
                    os.close(target)

        if len(entries) < MANY_FILES:
            write(entries)
            return
        with ThreadPoolExecutor(1) as thread:
            other_half = thread.submit(write, entries[len(entries) // 2 :])
            write(entries[: len(entries) // 2])
            other_half.result()
