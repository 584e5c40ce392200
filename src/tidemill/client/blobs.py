"""Moves file contents to and from the controller, and goes on where a broken link left off."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tidemill.client.connection import Connection, LinkError
from tidemill.client.local_controller.starting import StoppedError
from tidemill.common.progress import UPLOAD, Meter
from tidemill.common.waiting import Backoff
from tidemill.files.blobs import CHUNK_BYTES
from tidemill.files.incoming import RESUMABLE_BYTES
from tidemill.model.errors import InputError, StoreError, UnavailableError
from tidemill.model.resources import MIB
from tidemill.schema import wire

BATCH_BYTES = 8 * MIB
BATCH_BLOBS = 1000
UPLOAD_TIMEOUT_S = 300.0
MAX_TRIES_WITHOUT_PROGRESS = 20
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 2.0
_PARTIAL_CONTENT = 206
_BINARY = {"Content-Type": "application/octet-stream"}


class OutgoingBlob(NamedTuple):
    digest: str
    size_bytes: int
    content: Callable[[], Iterable[bytes]]
    path: str = ""  # of the file that holds it, if one does


class _Retries:
    """A transfer may break any number of times, as long as it gets further."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection.follower()
        self._backoff = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        self._position = self._tries = 0

    def wait(self, error: UnavailableError, position: int) -> None:
        """Returns once the controller is back."""
        if isinstance(error, (StoreError, StoppedError)):
            raise error
        if position > self._position:
            self._position, self._tries = position, 0
            self._backoff.reset()
        self._tries += 1
        if self._tries == MAX_TRIES_WITHOUT_PROGRESS:
            raise LinkError(
                f"A transfer broke off {self._tries} times at the same place ({error}). "
                "Check the network, and repeat the command to go on from there."
            )
        self._backoff.sleep()
        self._connection.get("/me")


def missing(connection: Connection, digests: Sequence[str]) -> list[str]:
    absent: list[str] = []
    for start in range(0, len(digests), wire.MAX_BATCH_BLOBS):
        question = {"digests": digests[start : start + wire.MAX_BATCH_BLOBS]}
        absent += connection.post("/blobs/missing", question)["digests"]
    return absent


def upload(connection: Connection, uploads: Sequence[OutgoingBlob], what: str = "snapshot") -> None:
    """`what` names them in the progress that is shown."""
    with connection.meters.measure(UPLOAD, what, sum(blob.size_bytes for blob in uploads)) as meter:
        small = [blob for blob in uploads if blob.size_bytes < RESUMABLE_BYTES]
        large = [blob for blob in uploads if blob.size_bytes >= RESUMABLE_BYTES]
        _send_two_at_once([_Batch(connection, batch, meter) for batch in _batches(small)])
        for batch in _batches(large):
            _Batch(connection, batch, meter).send()


def _batches(blobs: Sequence[OutgoingBlob]) -> Iterator[Sequence[OutgoingBlob]]:
    start = batch_bytes = 0
    for end, blob in enumerate(blobs, 1):
        batch_bytes += blob.size_bytes
        if end == len(blobs) or end - start == BATCH_BLOBS or batch_bytes >= BATCH_BYTES:
            yield blobs[start:end]
            start, batch_bytes = end, 0


def _send_two_at_once(batches: Sequence[_Batch]) -> None:
    """The controller writes one while it waits for the disk with the other."""
    waiting, errors = deque(batches), []

    def send() -> None:
        try:
            while batch := next_batch():
                batch.send()
        except BaseException as error:
            waiting.clear()
            errors.append(error)

    def next_batch() -> _Batch | None:
        with contextlib.suppress(IndexError):
            return waiting.popleft()
        return None

    other = threading.Thread(target=send, daemon=True)  # so that Ctrl-C need not wait for it
    if len(batches) > 1:
        other.start()
    send()
    if other.is_alive() and not errors:
        other.join()
    if errors:
        raise errors[0]


class _Batch:
    def __init__(self, connection: Connection, blobs: Sequence[OutgoingBlob], meter: Meter) -> None:
        self._connection, self._blobs, self._meter = connection, blobs, meter
        self._total_bytes = sum(blob.size_bytes for blob in blobs)
        self._counted_bytes = 0  # by the meter

    def send(self) -> None:
        retries, has_started_again = _Retries(self._connection), False
        while self._blobs:
            offsets = self._offsets()
            arrived_bytes = self._total_bytes - sum(
                b.size_bytes - offsets.get(b.digest, 0) for b in self._blobs
            )
            self._meter.skip(arrived_bytes - self._counted_bytes)
            self._counted_bytes = arrived_bytes
            try:
                self._post(offsets)
                return
            except UnavailableError as error:
                retries.wait(error, arrived_bytes)
            except InputError as error:
                # A plain one says that the content was damaged, and the controller has dropped what it had.
                if has_started_again or type(error) is not InputError:
                    raise
                has_started_again = True
            lacking = set(missing(self._connection, [blob.digest for blob in self._blobs]))
            self._blobs = [blob for blob in self._blobs if blob.digest in lacking]

    def _offsets(self) -> dict[str, int]:
        sizes = {blob.digest: blob.size_bytes for blob in self._blobs if blob.size_bytes >= RESUMABLE_BYTES}
        try:
            found = self._connection.post("/blobs/partial", {"digests": [*sizes]})["sizes"] if sizes else {}
        except InputError:  # a server of the first release
            return {}
        return {digest: min(found[digest], sizes[digest]) for digest in sizes if found.get(digest)}

    def _post(self, offsets: dict[str, int]) -> None:
        body = self._body(offsets)
        first = next(body)  # reading up to an offset may take longer than the server waits
        with self._connection.open(
            "POST", "/blobs", itertools.chain([first], body), headers=_BINARY, timeout_s=UPLOAD_TIMEOUT_S
        ) as reply:
            reply.read()

    def _body(self, offsets: dict[str, int]) -> Iterator[bytes]:
        buffer, content_bytes = bytearray(), 0
        for blob in sorted(self._blobs, key=lambda blob: -offsets.get(blob.digest, 0)):
            offset = offsets.get(blob.digest, 0)
            buffer += wire.blob_header(blob.digest, blob.size_bytes, offset)
            for chunk in _after(offset, blob.content()):
                buffer += chunk
                content_bytes += len(chunk)
                if len(buffer) >= CHUNK_BYTES:
                    yield bytes(buffer)
                    self._count(content_bytes)
                    buffer, content_bytes = bytearray(), 0
        yield bytes(buffer)
        self._count(content_bytes)

    def _count(self, sent_bytes: int) -> None:
        self._counted_bytes += sent_bytes
        self._meter.advance(sent_bytes)


def _after(offset: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if offset < len(chunk):
            yield chunk[offset:]
        offset = max(offset - len(chunk), 0)


def download(connection: Connection, digests: Iterable[str]) -> dict[str, bytes]:
    """For blobs that fit in memory together."""
    wanted, retries = list(dict.fromkeys(digests)), _Retries(connection)
    found: dict[str, bytes] = {}
    while rest := wanted[len(found) :]:
        question, headers = wire.dumps({"digests": rest}), {"Content-Type": "application/json"}
        try:
            with connection.open("POST", "/blobs/download", question, headers=headers) as reply:
                for digest in rest:
                    _, size_bytes, _ = wire.parse_blob_header(reply.read_line(wire.MAX_BLOB_HEADER_BYTES))
                    found[digest] = reply.read(size_bytes)
                reply.read()
        except UnavailableError as error:
            retries.wait(error, len(found))
    return found


def stream(connection: Connection, digest: str, offset: int = 0) -> Iterator[bytes]:
    """A blob from the offset on. Each byte comes once, however often the link breaks."""
    retries = _Retries(connection)
    while True:
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        try:
            with connection.open("GET", f"/blobs/{digest}", headers=headers) as reply:
                # A server of the first release sends it whole.
                for chunk in _after(0 if reply.status == _PARTIAL_CONTENT else offset, reply.chunks()):
                    offset += len(chunk)
                    yield chunk
            return
        except UnavailableError as error:
            retries.wait(error, offset)
