"""Takes blobs as they arrive from a link. A large one that is cut short is kept, for its sender to go on."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Container, Iterable

from tidemill.common.filesystem import write_all
from tidemill.files.blobs import BlobError, BlobStore, BlobWriter, check_digest, read_chunks

RESUMABLE_BYTES = 1 << 20
# Small blobs are far quicker to sync together than one by one.
MAX_UNCOMMITTED = 1000

_partials: dict[str, _PartialBlob] = {}  # those in use, by path
_partials_lock = threading.Lock()


class _PartialBlob:
    """Shared by all who send this blob, as the connection that was cut may not know it yet.

    They send the same bytes, so whoever is furthest writes.
    """

    def __init__(self, store: BlobStore, digest: str) -> None:
        self._store, self._digest = store, digest
        self._path = store.partial_path(digest)
        self._lock = threading.Lock()
        self._users = 0
        self._descriptor: int | None = None
        self._hasher = hashlib.sha256()
        self._size = 0
        self._is_whole = self._is_dropped = self.is_unwanted = False

    @classmethod
    def join(cls, store: BlobStore, digest: str) -> _PartialBlob:
        with _partials_lock:
            partial = _partials.setdefault(store.partial_path(digest), cls(store, digest))
            partial._users += 1
            partial.is_unwanted = False
        return partial

    def leave(self) -> None:
        with _partials_lock:
            self._users -= 1
            if not self._users:
                if self.is_unwanted:
                    self._delete()
                self._unlist()
                if self._descriptor is not None:
                    os.close(self._descriptor)

    def _unlist(self) -> None:
        if _partials.get(self._path) is self:
            del _partials[self._path]

    def _open(self) -> int:
        if self._is_dropped:
            raise BlobError(f"the part of {self._digest} that had arrived is gone")
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            for chunk in read_chunks(self._path):
                self._hasher.update(chunk)
                self._size += len(chunk)
        return self._descriptor

    def write_at(self, offset: int, data: bytes) -> None:
        with self._lock:
            if self._is_whole:
                return
            try:
                descriptor = self._open()
                if offset > self._size:
                    raise BlobError(f"only {self._size} bytes of {self._digest} have arrived, not {offset}")
                new = data[self._size - offset :]
                write_all(descriptor, new)
            except (OSError, BlobError):
                self._drop()
                raise
            self._hasher.update(new)
            self._size += len(new)

    def commit(self) -> None:
        with self._lock:
            if self._is_whole:
                return
            try:
                descriptor = self._open()
                check_digest(self._digest, self._hasher.hexdigest())
                if self._store.syncs:
                    os.fsync(descriptor)
                os.replace(self._path, self._store.location(self._digest))
                self._is_whole = True
            finally:
                self._drop()

    def _drop(self) -> None:
        with _partials_lock:
            self._delete()

    def _delete(self) -> None:
        if not self._is_dropped:
            self._is_dropped = True
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
            self._unlist()


def drop_partials(store: BlobStore, digests: Iterable[str]) -> None:
    """One that is arriving just now goes if its senders leave it unfinished."""
    with _partials_lock:
        for path in map(store.partial_path, digests):
            if path in _partials:
                _partials[path].is_unwanted = True
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)


def drop_idle_partials(store: BlobStore, keep: Container[str] = ()) -> None:
    """For want of room."""
    idle = [d for d in store.partial_sizes() if d not in keep and store.partial_path(d) not in _partials]
    drop_partials(store, idle)


class IncomingBlobs:
    """Those of one connection: `begin`, `write` and `end` for each, and `close` in any case."""

    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self._writer: BlobWriter | None = None
        self._partial: _PartialBlob | None = None
        self._finished: list[BlobWriter] = []
        self.position = 0  # in the blob at hand

    @property
    def is_in_blob(self) -> bool:
        return bool(self._writer or self._partial)

    def begin(self, digest: str, size_bytes: int = 0, offset: int = 0) -> None:
        """The size may be unknown."""
        self.position = offset
        if offset or size_bytes >= RESUMABLE_BYTES:
            self._commit()
            self._partial = _PartialBlob.join(self._store, digest)
        else:
            self._writer = self._store.writer(digest)

    def write(self, data: bytes) -> None:
        if self._partial:
            self._partial.write_at(self.position, data)
        elif self._writer:
            self._writer.write(data)
        self.position += len(data)

    def end(self) -> None:
        if self._partial:
            self._partial.commit()
        elif self._writer:
            self._writer.finish()
            self._finished.append(self._writer)
            self._writer = None
        self._leave_blob()
        if len(self._finished) >= MAX_UNCOMMITTED:
            self._commit()

    def close(self, *, keeps_partial: bool = True) -> None:
        """All that have arrived whole are then in the store."""
        if self._partial and not keeps_partial:
            self._partial.is_unwanted = True
        self._leave_blob()
        self._commit()

    def _leave_blob(self) -> None:
        if self._partial:
            self._partial.leave()
        elif self._writer:
            self._writer.abort()
        self._writer = self._partial = None

    def _commit(self) -> None:
        finished, self._finished = self._finished, []
        BlobWriter.commit_all(finished)
