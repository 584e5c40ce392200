"""A file or a folder as a run of session messages, for uploads and downloads alike."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import BinaryIO

from tidemill.protocol.framing import Frame, ProtocolError
from tidemill.protocol.sessions import CHUNK_BYTES, Arrived, Data, EndOfData, FileDigest, TreeEntry

_PERMISSIONS = 0o777


def pack(root: str, arrived: Arrived | None = None) -> Generator[Frame, None, None]:
    """Follows links. Within a folder, leaves out broken and circular links, sockets, pipes and devices."""
    status = os.stat(root)
    if not _is_plain(status):
        raise OSError(errno.EINVAL, "Neither a file nor a folder", root)
    first = arrived.path.split("/") if arrived else []
    for path, entry in _walk(root, "", status, frozenset()):
        if entry.path.split("/") < first:
            continue
        if entry.is_folder:
            yield Frame(entry)
            continue
        with open(path, "rb") as file:
            yield from pack_file(file, entry, arrived)
    yield Frame(EndOfData())


def pack_file(file: BinaryIO, entry: TreeEntry, arrived: Arrived | None) -> Iterator[Frame]:
    """Leaves out what has arrived, if the file still begins with that."""
    hasher = hashlib.sha256()
    if arrived and arrived.path == entry.path:
        while chunk := file.read(min(CHUNK_BYTES, arrived.size_bytes - file.tell())):
            hasher.update(chunk)
        if hasher.hexdigest() == arrived.digest:
            entry = replace(entry, offset=arrived.size_bytes)
        else:
            hasher = hashlib.sha256()
            file.seek(0)
    yield Frame(entry)
    while chunk := file.read(CHUNK_BYTES):
        hasher.update(chunk)
        yield Frame(Data(), chunk)
    yield Frame(FileDigest(hasher.hexdigest()))


def _is_plain(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)


def _walk(
    path: str, name: str, status: os.stat_result, above: frozenset[tuple[int, int]]
) -> Iterator[tuple[str, TreeEntry]]:
    mode, identity = status.st_mode & _PERMISSIONS, (status.st_dev, status.st_ino)
    if stat.S_ISREG(status.st_mode):
        yield path, TreeEntry(name, False, mode)
    elif stat.S_ISDIR(status.st_mode) and identity not in above:
        yield path, TreeEntry(name, True, mode)
        for child in sorted(os.listdir(path)):
            child_path = os.path.join(path, child)
            if os.path.exists(child_path):
                yield from _walk(
                    child_path, os.path.join(name, child), os.stat(child_path), above | {identity}
                )


def check_file(sent: FileDigest, found: str, path: str) -> None:
    if sent.digest != found:
        raise OSError(errno.EIO, "It was damaged on the way, so try again", path)


def place_of(path: str, name: str) -> str:
    """Where a file called `name` goes when it is sent to `path`, which may be a folder."""
    return os.path.join(path, name) if name and (path.endswith("/") or os.path.isdir(path)) else path


class Unpacker:
    """Writes a tree at `root`, beside what is there. A file appears only when it is whole."""

    def __init__(self, root: str) -> None:
        self._root = os.path.realpath(root)
        self._file: BinaryIO | None = None
        self._path = self._partial = ""
        self._entry: TreeEntry | None = None
        self._hasher, self._size_bytes = hashlib.sha256(), 0
        self._cut_file: BinaryIO | None = None  # it has no name, so no crash can leave it behind

    def feed(self, frame: Frame) -> bool:
        """Whether the tree is complete."""
        message = frame.message
        if isinstance(message, Data) and self._file:
            self._file.write(frame.body)
            self._hasher.update(frame.body)
            self._size_bytes += len(frame.body)
            return False
        if isinstance(message, FileDigest):
            check_file(message, self._hasher.hexdigest(), self._path)
            return False
        if not isinstance(message, (TreeEntry, EndOfData)):
            raise ProtocolError(f"a tree cannot hold {type(message).__name__}")
        self._finish_file()
        if isinstance(message, TreeEntry):
            self._begin(message)
            self._take_over(message)
        return isinstance(message, EndOfData)

    def pause(self) -> Arrived | None:
        """After a break. The sender can then go on from what this returns."""
        if self._file:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._partial)
            self._cut_file, self._file = self._file, None
        return Arrived(self._entry.path, self._size_bytes, self._hasher.hexdigest()) if self._entry else None

    def _take_over(self, entry: TreeEntry) -> None:
        """Goes on from the file that was cut short, or drops it."""
        cut_file, self._cut_file, self._entry = self._cut_file, None, entry
        with cut_file or contextlib.nullcontext():
            if not entry.offset:
                self._hasher, self._size_bytes = hashlib.sha256(), 0
            elif cut_file and self._file and entry.offset == self._size_bytes:
                cut_file.seek(0)
                shutil.copyfileobj(cut_file, self._file, CHUNK_BYTES)
            else:
                raise ProtocolError(f"the first {entry.offset} bytes of {entry.path!r:.200} have not arrived")

    def _begin(self, entry: TreeEntry) -> None:
        parts = entry.path.split("/") if entry.path else []
        if "\0" in entry.path or any(part in ("", ".", "..") for part in parts):
            raise ProtocolError(f"the path {entry.path!r:.200} leads out of its tree")
        path, mode = os.path.join(self._root, *parts), entry.mode
        if entry.is_folder:
            os.makedirs(path, (mode or 0) & _PERMISSIONS | stat.S_IRWXU, exist_ok=True)
            return
        if os.path.exists(path):
            if not os.path.isfile(path):
                number = errno.EISDIR if os.path.isdir(path) else errno.EINVAL
                raise OSError(number, os.strerror(number), path)
            mode = os.stat(path).st_mode if mode is None else mode
        folder = os.path.dirname(path)
        os.makedirs(folder, exist_ok=True)
        self._path, self._partial = path, os.path.join(folder, f".tidemill-{os.urandom(6).hex()}")
        try:
            self._file = open(self._partial, "x+b")  # noqa: SIM115
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None
        if mode is not None:
            os.fchmod(self._file.fileno(), mode & _PERMISSIONS)

    def _finish_file(self) -> None:
        if self._file:
            self._file.close()
            os.replace(self._partial, self._path)
            self._file = None

    def close(self) -> None:
        """Removes a file that is not whole."""
        with contextlib.suppress(OSError):
            self.pause()
            if self._cut_file:
                self._cut_file.close()
        self._file = self._cut_file = self._entry = None
