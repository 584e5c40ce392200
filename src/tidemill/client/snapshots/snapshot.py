"""Turns a workdir into a manifest, and sends the controller the content that it lacks."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tidemill.client import blobs
from tidemill.client.connection import Connection
from tidemill.client.folder_cache import FolderCache
from tidemill.client.snapshots.symlinks import Symlink, read_link
from tidemill.client.snapshots.walk import WorkdirListing, list_workdir, unreadable
from tidemill.config.home import Home
from tidemill.files.blobs import CHUNK_BYTES, digest_of
from tidemill.files.file_systems import tmpfs_devices
from tidemill.files.manifest import FILE, FOLDER, SYMLINK, Entry, Manifest, ManifestError
from tidemill.model.errors import InputError

# A file this fresh could change again without its times changing, so its digest is not cached.
STABLE_AFTER_NS = 2_000_000_000
# Opening a file, and saving a row of the cache, take about as long as hashing this much.
_FILE_COST_BYTES, _ROW_COST_BYTES = 32 << 10, 2 << 10
_DEPENDENCY_FILE = (
    r"(.*/)?([^/]*(requirements|constraints)[^/]*\.(txt|in)|requirements/[^/]+|[^/]+\.lock|[^/]+-lock\.[a-z]+"
    r"|pylock[^/]*\.toml|pyproject\.toml|setup\.(py|cfg)|Pipfile|environment\.ya?ml|package\.json|go\.sum)"
)


class ChangedError(InputError):
    """A file no longer holds what it held when the snapshot was taken."""


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    manifest: Manifest
    manifest_bytes: bytes
    digest: str
    listing: WorkdirListing  # what the walk saw, and left out
    links: dict[str, Symlink]

    def missing(self, connection: Connection) -> list[blobs.OutgoingBlob]:
        """What the controller lacks of it."""
        files = {entry.digest: entry for entry in self.manifest.entries if entry.kind == FILE}
        return [
            blobs.OutgoingBlob(
                digest,
                files[digest].size,
                partial(self._content, files[digest]),
                os.path.join(self.folder, files[digest].path),
            )
            if digest in files
            else blobs.OutgoingBlob(digest, len(self.manifest_bytes), lambda: [self.manifest_bytes])
            for digest in blobs.missing(connection, [*files, self.digest])
        ]

    def _content(self, entry: Entry) -> Iterator[bytes]:
        """Holds the last piece back until the whole has proved unchanged."""
        hasher, held = hashlib.sha256(), b""
        for chunk in _first_bytes(self.folder / entry.path, entry.size):
            if held:
                yield held
            hasher.update(held := chunk)
        if hasher.hexdigest() != entry.digest:
            raise _changed(self.folder / entry.path)
        yield held

    @cached_property
    def setup_key(self) -> str:
        """A digest of the files that list dependencies."""
        entries = [entry for entry in self.manifest.entries if lists_dependencies(entry.path)]
        return digest_of(repr((e.path, e.digest, e.target)).encode() for e in entries if e.kind != FOLDER)


def take_snapshot(
    folder: Path, home: Home, secret_files: Collection[Path] = (), replaced: Collection[str] = ()
) -> Snapshot:
    """`secret_files` are not sent, unless git tracks them or .tidemillignore sends them.

    Nor are the paths in `replaced`, where inputs will be.
    """
    folder = folder.resolve()
    listing = list_workdir(folder, home, secret_files, replaced)
    return snapshot_of(folder, listing, FolderCache(home, "digests", folder))


def snapshot_of(folder: Path, listing: WorkdirListing, cache: FolderCache) -> Snapshot:
    known = cache.load()
    in_memory = tmpfs_devices()  # there, a write through mmap can leave a file's times as they were
    stable: dict[str, list[Any]] = {}
    stable_before_ns = time.time_ns() - STABLE_AFTER_NS
    entries = []
    links = {}
    uncached_bytes = 0
    for path, status in listing.found.items():
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISDIR(status.st_mode):
            entries.append(Entry(path, FOLDER, mode, modified_ns=status.st_mtime_ns))
        elif stat.S_ISLNK(status.st_mode):
            links[path] = read_link(folder, path)
            entries.append(Entry(path, SYMLINK, target=links[path].target, modified_ns=status.st_mtime_ns))
        else:
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
            row, is_trusted = known.get(path, []), status.st_dev not in in_memory
            if is_trusted and row[:-1] == stamp:
                stable[path] = row
            else:
                row = [*stamp, digest_of(_first_bytes(f"{folder}/{path}", status.st_size))]
                if is_trusted and status.st_ctime_ns < stable_before_ns:
                    stable[path] = row
                    uncached_bytes += status.st_size + _FILE_COST_BYTES
            entries.append(Entry(path, FILE, mode, status.st_size, row[-1], "", status.st_mtime_ns))
    if uncached_bytes > len(stable) * _ROW_COST_BYTES or len(known) > 2 * len(stable):
        cache.save(stable)
    try:
        manifest = Manifest(entries)
        data = manifest.to_bytes()
    except ManifestError as error:
        raise InputError(f"Cannot take a snapshot of {folder}: {error}.") from None
    return Snapshot(folder, manifest, data, digest_of([data]), listing, dict(sorted(links.items())))


def lists_dependencies(path: str) -> bool:
    return re.fullmatch(_DEPENDENCY_FILE, path) is not None


def key_of_files(paths: Iterable[Path]) -> str:
    """A digest of these files' contents."""
    try:
        return digest_of(digest_of(_first_bytes(path, path.stat().st_size)).encode() for path in paths)
    except OSError as error:
        raise InputError(f"Cannot read the setup key {error.filename}: {error.strerror}.") from None


def _first_bytes(path: str | Path, size_bytes: int) -> Iterator[bytes]:
    """A file that only grows, such as a log, thus reads the same each time."""
    try:
        with open(path, "rb", buffering=0) as file:
            while size_bytes:
                if not (chunk := file.read(min(size_bytes, CHUNK_BYTES))):
                    raise _changed(path)
                size_bytes -= len(chunk)
                yield chunk
    except FileNotFoundError:
        raise _changed(path) from None
    except OSError as error:
        error.filename = os.fspath(path)
        raise unreadable(error) from None


def _changed(path: str | Path) -> ChangedError:
    return ChangedError(f"{path} keeps changing while it is read. Wait, or list it in .tidemillignore.")
