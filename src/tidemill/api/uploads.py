"""Turns the pieces of a request's body into blobs. Their methods block, and run in a thread."""

from __future__ import annotations

import threading

from tidemill.files.blobs import BlobStore
from tidemill.files.incoming import IncomingBlobs
from tidemill.model.errors import InputError
from tidemill.schema import wire


class BlobUpload:
    """One blob."""

    def __init__(self, blobs: BlobStore, digest: str = "") -> None:
        self._blobs = blobs
        self._incoming = IncomingBlobs(blobs)
        self._busy = threading.Lock()  # a cancelled request's last piece may still be in its thread
        self._is_closed = False
        if digest:
            self._incoming.begin(digest)

    def feed(self, chunk: bytes) -> None:
        with self._busy:
            if not self._is_closed:
                self._take(chunk)

    def finish(self) -> None:
        with self._busy:
            if not self._is_closed:
                self._end()
                self._incoming.close()
                self._blobs.sync()

    def close(self, keeps_partial: bool) -> None:
        with self._busy:
            self._is_closed = True
            self._incoming.close(keeps_partial=keeps_partial)

    def _take(self, chunk: bytes) -> None:
        self._incoming.write(chunk)

    def _end(self) -> None:
        self._incoming.end()


class BatchUpload(BlobUpload):
    """Blobs one after another, each behind its header line."""

    def __init__(self, blobs: BlobStore) -> None:
        super().__init__(blobs)
        self._header = b""
        self._size_bytes = 0
        self._count = 0

    def _take(self, chunk: bytes) -> None:
        incoming, position = self._incoming, 0
        while position < len(chunk):
            if not incoming.is_in_blob:
                position = self._take_header(chunk, position)
            if incoming.is_in_blob:
                piece = chunk[position : position + self._size_bytes - incoming.position]
                incoming.write(piece)
                position += len(piece)
                if incoming.position == self._size_bytes:
                    incoming.end()

    def _take_header(self, chunk: bytes, position: int) -> int:
        line, newline, _ = chunk[position : position + wire.MAX_BLOB_HEADER_BYTES].partition(b"\n")
        self._header += line + newline
        if newline or len(self._header) >= wire.MAX_BLOB_HEADER_BYTES:
            digest, self._size_bytes, offset = wire.parse_blob_header(self._header)
            self._count += 1
            if self._count > wire.MAX_BATCH_BLOBS:
                raise wire.TooLargeError(f"A batch may hold at most {wire.MAX_BATCH_BLOBS:,} blobs.")
            self._header = b""
            self._incoming.begin(digest, self._size_bytes, offset)
        return position + len(line + newline)

    def _end(self) -> None:
        if self._header or self._incoming.is_in_blob:
            raise InputError("The batch ends in the middle of a blob. Send it again.")
