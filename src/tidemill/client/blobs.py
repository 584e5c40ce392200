"""Moves file contents to and from the controller: small ones in batches, large ones as streams."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tidemill.client.connection import Connection, LinkError
from tidemill.files.blobs import CHUNK_BYTES
from tidemill.files.manifest import FILE, Entry
from tidemill.model.resources import MIB
from tidemill.schema import wire

BATCH_BYTES = 8 * MIB
BATCH_BLOBS = 1000
LARGE_BLOB_BYTES = MIB
UPLOAD_TIMEOUT_S = 300.0
MAX_RESUMES = 20
_BINARY = {"Content-Type": "application/octet-stream"}

OnProgress = Callable[[int, int], None]  # takes the bytes sent so far, and all that are to be sent


class OutgoingBlob(NamedTuple):
    digest: str
    size_bytes: int
    content: Callable[[], Iterable[bytes]]


def missing(connection: Connection, digests: Sequence[str]) -> list[str]:
    absent: list[str] = []
    for start in range(0, len(digests), wire.MAX_BATCH_BLOBS):
        question = {"digests": digests[start : start + wire.MAX_BATCH_BLOBS]}
        absent += connection.post("/blobs/missing", question)["digests"]
    return absent


def upload(
    connection: Connection, uploads: Sequence[OutgoingBlob], on_progress: OnProgress = lambda *_: None
) -> None:
    total_bytes = sum(blob.size_bytes for blob in uploads)

    def send(batch: Sequence[OutgoingBlob], sent_bytes: int) -> None:
        def body() -> Iterator[bytes]:
            buffer, done_bytes = bytearray(), sent_bytes
            for blob in batch:
                buffer += wire.blob_header(blob.digest, blob.size_bytes)
                for chunk in blob.content():
                    buffer += chunk
                    done_bytes += len(chunk)
                    if len(buffer) >= CHUNK_BYTES:
                        yield bytes(buffer)
                        buffer.clear()
                        on_progress(done_bytes, total_bytes)
            yield bytes(buffer)

        with connection.open("POST", "/blobs", body(), headers=_BINARY, timeout_s=UPLOAD_TIMEOUT_S) as reply:
            reply.read()

    start = sent_bytes = batch_bytes = 0
    for end, blob in enumerate(uploads, 1):
        batch_bytes += blob.size_bytes
        if end == len(uploads) or end - start == BATCH_BLOBS or batch_bytes >= BATCH_BYTES:
            connection.retrying(partial(send, uploads[start:end], sent_bytes))
            start, sent_bytes, batch_bytes = end, sent_bytes + batch_bytes, 0


def download(connection: Connection, digests: Iterable[str]) -> dict[str, bytes]:
    """For blobs that fit in memory together."""
    wanted = list(dict.fromkeys(digests))
    question, headers = wire.dumps({"digests": wanted}), {"Content-Type": "application/json"}

    def receive() -> dict[str, bytes]:
        found = {}
        with connection.open("POST", "/blobs/download", question, headers=headers) as reply:
            for _ in wanted:
                digest, size_bytes = wire.parse_blob_header(reply.read_line(wire.MAX_BLOB_HEADER_BYTES))
                found[digest] = reply.read(size_bytes)
            reply.read()
        return found

    return connection.retrying(receive) if wanted else {}


class ReadAhead:
    """A source for `extract`, which asks for the files of `entries` in their order, skipping some."""

    def __init__(self, connection: Connection, entries: Iterable[Entry]) -> None:
        self._connection = connection
        self._small = [entry for entry in entries if entry.kind == FILE and entry.size < LARGE_BLOB_BYTES]
        self._small_digests = {entry.digest for entry in self._small}
        self._position = 0
        self._held: dict[str, bytes] = {}

    def __call__(self, digest: str) -> Iterable[bytes]:
        if digest not in self._small_digests:
            return self._stream(digest)
        if digest not in self._held:
            self._held = download(self._connection, [digest, *self._following(digest)])
        return [self._held[digest]]

    def _following(self, digest: str) -> Iterator[str]:
        while self._position < len(self._small) and self._small[self._position].digest != digest:
            self._position += 1
        room_bytes = BATCH_BYTES
        for entry in self._small[self._position : self._position + BATCH_BLOBS]:
            room_bytes -= entry.size
            if room_bytes < 0:
                return
            yield entry.digest

    def _stream(self, digest: str) -> Iterator[bytes]:
        given_bytes = 0
        for _ in range(MAX_RESUMES):
            try:
                with self._connection.open("GET", f"/blobs/{digest}") as reply:
                    seen_bytes = 0
                    for chunk in reply.chunks():
                        seen_bytes += len(chunk)
                        if seen_bytes > given_bytes:
                            yield chunk[given_bytes - seen_bytes :]
                            given_bytes = seen_bytes
                return
            except LinkError:
                self._connection.get("/me")  # returns once the controller is back
        raise LinkError(f"A download broke off {MAX_RESUMES} times. Check the network, and fetch again.")
