"""Turns the pieces of a request's body into blobs. `feed` and `finish` block, and run in a thread."""

from __future__ import annotations

import threading

from tidemill.files.blobs import BlobStore, BlobWriter
from tidemill.model.errors import InputError
from tidemill.schema import wire


class BlobUpload:
    """One blob."""

    def __init__(self, blobs: BlobStore, digest: str = "") -> None:
        self._blobs = blobs
        self._writer: BlobWriter | None = blobs.writer(digest) if digest else None
        self._busy = threading.Lock()
        self._aborted = False

    def feed(self, chunk: bytes) -> None:
        with self._busy:
            if not self._aborted:
                self._take(chunk)
        if self._aborted:
            self.abort()

    def finish(self) -> None:
        with self._busy:
            if not self._aborted:
                self._end()
                self._blobs.sync()

    def abort(self) -> None:
        """Drops the unfinished blob. Never waits: a thread that is still writing does it on its way out."""
        self._aborted = True
        if self._busy.acquire(blocking=False):
            if self._writer:
                self._writer.abort()
            self._busy.release()

    def _take(self, chunk: bytes) -> None:
        assert self._writer
        self._writer.write(chunk)

    def _end(self) -> None:
        assert self._writer
        self._writer.commit()


class BatchUpload(BlobUpload):
    """Blobs one after another, each behind its header line."""

    def __init__(self, blobs: BlobStore) -> None:
        super().__init__(blobs)
        self._header = b""
        self._size_bytes = 0
        self._count = 0

    def _take(self, chunk: bytes) -> None:
        finished: list[BlobWriter] = []
        try:
            self._split(chunk, finished)
        finally:
            BlobWriter.commit_all(finished)

    def _split(self, chunk: bytes, finished: list[BlobWriter]) -> None:
        position = 0
        while position < len(chunk):
            if self._writer is None:
                position = self._take_header(chunk, position)
            if self._writer is not None:
                piece = chunk[position : position + self._size_bytes - self._writer.size]
                self._writer.write(piece)
                position += len(piece)
                if self._writer.size == self._size_bytes:
                    self._writer.finish()
                    finished.append(self._writer)
                    self._writer = None

    def _take_header(self, chunk: bytes, position: int) -> int:
        line, newline, _ = chunk[position : position + wire.MAX_BLOB_HEADER_BYTES].partition(b"\n")
        self._header += line + newline
        if newline or len(self._header) >= wire.MAX_BLOB_HEADER_BYTES:
            digest, self._size_bytes = wire.parse_blob_header(self._header)
            self._count += 1
            if self._count > wire.MAX_BATCH_BLOBS:
                raise wire.TooLargeError(f"A batch may hold at most {wire.MAX_BATCH_BLOBS:,} blobs.")
            self._header, self._writer = b"", self._blobs.writer(digest)
        return position + len(line + newline)

    def _end(self) -> None:
        if self._header or self._writer:
            raise InputError("The batch ends in the middle of a blob. Send it again.")
