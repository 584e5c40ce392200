"""Writes a manifest's tree into a folder, and nowhere else.

Every step opens one name relative to an open folder without following symlinks, so neither the manifest
nor what is already in the folder can lead it outside.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Optional

from tidemill.files.blobs import BlobError
from tidemill.files.manifest import FILE, FOLDER, MAX_NAME_BYTES, Entry, ManifestError, check_path

# A digest's content, in pieces: for example `BlobStore.chunks`.
BlobSource = Callable[[str], Iterable[bytes]]
# Asked when something is already at an entry's place, other than a folder where a folder is wanted. It gets
# the entry, and the thing in the way, which may be a symlink. It returns a name
# in the same folder: the same one to replace the thing, another to try beside it, or None to leave it be.
ConflictHook = Callable[[Entry, Path], Optional[str]]

MAX_NAMES_TRIED = 1000
_MAX_SUFFIX_CHARS = 12
_LARGE_BYTES = 1 << 20
_DESCRIPTORS = "/proc/self/fd"
_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class ContentGoneError(Exception):
    """A source has lost this one file for good. Its text is for the user."""


def set_time(file: int | str | Path, modified_ns: int | None, folder: int | None = None) -> None:
    """Follows no symlink. Some mounts, such as those of object stores, refuse; the content still counts."""
    if modified_ns is not None:
        with contextlib.suppress(OSError):
            os.utime(
                file, ns=(time.time_ns(), modified_ns), dir_fd=folder, follow_symlinks=isinstance(file, int)
            )


def tagged_name(name: str, tag: str, number: int) -> str:
    """model.pt becomes model.TAG.pt, then model.TAG-2.pt."""
    stem, suffix = os.path.splitext(name)
    if len(suffix) > _MAX_SUFFIX_CHARS:
        stem, suffix = name, ""
    ending = f".{tag}{f'-{number}' if number > 1 else ''}{suffix}"
    while len(os.fsencode(stem + ending)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending


def extract(
    entries: Iterable[Entry],
    source: BlobSource,
    folder: str | os.PathLike[str],
    *,
    on_conflict: ConflictHook = lambda entry, existing: existing.name,
    on_gone: Callable[[Entry, ContentGoneError], None] | None = None,
    verify: bool = True,
) -> list[str]:
    """Returns where the files and symlinks landed. The entries come from manifests, in a manifest's order.

    Makes `folder` if need be. Each file appears whole or not at all; folders stay open to their owner. A
    folder that is already there keeps its mode, and is not given the entry's time. With `on_gone`, it goes on
    without a file that the source has lost.
    """
    os.makedirs(folder, exist_ok=True)
    with contextlib.closing(_Extraction(Path(folder), source, on_conflict, verify)) as extraction:
        for entry in entries:
            try:
                extraction.add(entry)
            except ContentGoneError as error:
                if on_gone is None:
                    raise
                on_gone(entry, error)
    return extraction.written


@contextlib.contextmanager
def _new_file(name: str, folder: int, *, is_large: bool) -> Iterator[BinaryIO]:
    """Where it can, a large one has no name until it is written, so that even a kill leaves nothing of it."""
    unnamed = None
    if is_large and os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError, AttributeError):
            unnamed = os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o600, dir_fd=folder)
    if unnamed is None:
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
            yield file
        return
    with open(unnamed, "wb") as file:
        yield file
        file.flush()
        os.link(f"{_DESCRIPTORS}/{unnamed}", name, dst_dir_fd=folder)


@dataclass
class _Level:
    listed_name: str
    path: str  # where it really is, below the root, with a final "/"
    descriptor: int | None  # None if the hook declined it
    modified_ns: int | None = None  # to be set once it is filled


class _Extraction:
    def __init__(self, root: Path, source: BlobSource, on_conflict: ConflictHook, verify: bool) -> None:
        self._root = root
        self._source = source
        self._on_conflict = on_conflict
        self._verify = verify
        self._levels = [_Level("", "", os.open(root, os.O_RDONLY | os.O_DIRECTORY))]
        self.written: list[str] = []

    def close(self, keep_levels: int = 0) -> None:
        while len(self._levels) > keep_levels:
            level = self._levels.pop()
            if level.descriptor is not None:
                set_time(level.descriptor, level.modified_ns)
                os.close(level.descriptor)

    def add(self, entry: Entry) -> None:
        names = entry.path.split("/")
        for depth, parent_name in enumerate(names[:-1], 1):
            if depth >= len(self._levels) or self._levels[depth].listed_name != parent_name:
                self.close(keep_levels=depth)
                self._enter(Entry("/".join(names[:depth]), FOLDER, 0o755), parent_name)
        self.close(keep_levels=len(names))
        if entry.kind == FOLDER:
            self._enter(entry, names[-1])
            return
        parent = self._levels[-1]
        name, existing_mode = self._choose_name(entry, names[-1])
        if name is None or parent.descriptor is None:
            return
        partial = f".tidemill-{uuid.uuid4().hex}"
        try:
            self._write(entry, partial, parent.descriptor)
            set_time(partial, entry.modified_ns, parent.descriptor)
            if stat.S_ISDIR(existing_mode):
                shutil.rmtree(self._root / parent.path / name)
            os.replace(partial, name, src_dir_fd=parent.descriptor, dst_dir_fd=parent.descriptor)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial, dir_fd=parent.descriptor)
            raise
        self.written.append(parent.path + name)

    def _choose_name(self, entry: Entry, name: str) -> tuple[str | None, int]:
        """The name to write to, and the mode of what is there (0 for nothing)."""
        parent = self._levels[-1]
        if parent.descriptor is None:
            return None, 0
        for _ in range(MAX_NAMES_TRIED):
            try:
                mode = os.lstat(name, dir_fd=parent.descriptor).st_mode
            except FileNotFoundError:
                return name, 0
            if entry.kind == FOLDER and stat.S_ISDIR(mode):
                return name, mode
            chosen = self._on_conflict(entry, self._root / parent.path / name)
            if chosen is None or chosen == name:
                return chosen, mode
            check_path(chosen)
            if "/" in chosen:
                raise ManifestError(f"{chosen!r} is not a name in the same folder")
            name = chosen
        raise ManifestError(f"found no free name for {entry.path!r}")

    def _enter(self, entry: Entry, listed_name: str) -> None:
        parent = self._levels[-1]
        name, existing_mode = self._choose_name(entry, listed_name)
        if name is None:
            self._levels.append(_Level(listed_name, "", None))
            return
        is_new = not stat.S_ISDIR(existing_mode)
        if is_new:
            if existing_mode:
                os.unlink(name, dir_fd=parent.descriptor)
            os.mkdir(name, 0o700, dir_fd=parent.descriptor)
        descriptor = os.open(name, _OPEN_FOLDER, dir_fd=parent.descriptor)
        self._levels.append(_Level(listed_name, f"{parent.path}{name}/", descriptor))
        if is_new:
            self._levels[-1].modified_ns = entry.modified_ns
            os.fchmod(descriptor, entry.mode | 0o700)

    def _write(self, entry: Entry, name: str, folder: int) -> None:
        if entry.kind != FILE:
            os.symlink(entry.target, name, dir_fd=folder)
            return
        hasher = hashlib.sha256()
        with _new_file(name, folder, is_large=entry.size >= _LARGE_BYTES) as file:
            for chunk in self._source(entry.digest):
                file.write(chunk)
                if self._verify:
                    hasher.update(chunk)
            if self._verify and hasher.hexdigest() != entry.digest:
                raise BlobError(f"the content of {entry.path!r} is damaged: it does not match its digest")
            os.fchmod(file.fileno(), entry.mode)
