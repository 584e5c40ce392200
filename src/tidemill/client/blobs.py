"""Moves file contents to and from the controller: small ones in batches, large ones as streams."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tidemill.client.connection import Connection, LinkError
from tidemill.common.progress import UPLOAD, Meter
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


def upload(connection: Connection, uploads: Sequence[OutgoingBlob], what: str = "snapshot") -> None:
    """`what` names them in the progress that is shown."""
    with connection.meters.measure(UPLOAD, what, sum(blob.size_bytes for blob in uploads)) as meter:
        start = batch_bytes = 0
        for end, blob in enumerate(uploads, 1):
            batch_bytes += blob.size_bytes
            if end == len(uploads) or end - start == BATCH_BLOBS or batch_bytes >= BATCH_BYTES:
                connection.retrying(partial(_send_batch, connection, uploads[start:end], meter))
                start, batch_bytes = end, 0


def _send_batch(connection: Connection, batch: Sequence[OutgoingBlob], meter: Meter) -> None:
    sent_bytes = 0

    def body() -> Iterator[bytes]:
        nonlocal sent_bytes
        buffer = bytearray()
        for blob in batch:
            buffer += wire.blob_header(blob.digest, blob.size_bytes)
            for chunk in blob.content():
                buffer += chunk
                sent_bytes += len(chunk)
                meter.advance(len(chunk))
                if len(buffer) >= CHUNK_BYTES:
                    yield bytes(buffer)
                    buffer.clear()
        yield bytes(buffer)

    try:
        with connection.open("POST", "/blobs", body(), headers=_BINARY, timeout_s=UPLOAD_TIMEOUT_S) as reply:
            reply.read()
    except BaseException:
        meter.advance(-sent_bytes)
        raise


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
