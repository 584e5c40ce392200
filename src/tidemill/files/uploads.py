"""Sends files to signed addresses, in parallel. The store holds each request to a checksum."""

from __future__ import annotations

import base64
import functools
import hashlib
import http.client
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from tidemill.files.blobs import BlobError
from tidemill.files.checksums import Hasher, new_hasher
from tidemill.files.http_client import Connections, HttpError, broken, error_of
from tidemill.files.signed_requests import MAX_CONNECTIONS, SignedRequests
from tidemill.protocol.objects import Location, ObjectsMoved, Upload
from tidemill.protocol.signing import SigningError

# Whoever plans the uploads then asks the store what it has, and decides whether to go on.
PATIENCE_S = 3.0
# What is under way is lost at a break, so there is only more of it on a network that has proved quick.
FIRST_PARTS_AT_ONCE = 2
MAX_PARTS_AT_ONCE = 16
QUICK_PART_S = 2.0
QUICK_PARTS_PER_STEP = 2
PART_BYTES = 8 << 20
BUFFER_BYTES = 128 << 10
# A whole object is there already, or on its way from someone else.
_TAKEN = (409, 412)


class _Piece(NamedTuple):
    upload: Upload
    part: int  # 0 for a whole object
    checksum: str = ""
    address: str = ""

    @property
    def share(self) -> float:
        """Of a part."""
        return min(1.0, len(self.upload.extent(self.part)) / PART_BYTES)


def send_objects(
    uploads: Sequence[Upload],
    path_of: Callable[[str], str],
    requests: SignedRequests,
    on_progress: Callable[[int], None],
    *,
    verify: bool,
) -> ObjectsMoved:
    """Blocks. `path_of` takes a digest. With `verify`, a file that differs from its digest raises BlobError.

    `on_progress` is called from many threads, with a negative size for a request that starts again.
    """
    sender = _Sender(path_of, requests, on_progress, verify)
    try:
        sender.run(uploads)
    except (HttpError, SigningError) as error:
        code = getattr(error, "code", "")
        return ObjectsMoved(sender.stored[:], sender.taken[:], str(error), code, error.may_pass)
    return ObjectsMoved(sender.stored, sender.taken)


class _Sender:
    def __init__(
        self,
        path_of: Callable[[str], str],
        requests: SignedRequests,
        on_progress: Callable[[int], None],
        verify: bool,
    ) -> None:
        self._path_of, self._requests, self._on_progress = path_of, requests, on_progress
        self._verify = verify
        self._parts_at_once = float(FIRST_PARTS_AT_ONCE)
        self._gone: set[str] = set()  # multipart uploads that someone else has completed or aborted
        self.stored: list[Location] = []
        self.taken: list[str] = []

    def run(self, uploads: Sequence[Upload]) -> None:
        running: dict[Future[None], float] = {}

        def reap() -> None:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                del running[future]
                future.result()

        for piece in self._pieces(uploads):
            while (
                len(running) >= 2 * MAX_CONNECTIONS
                or sum(running.values()) + piece.share > self._parts_at_once
            ):
                reap()
            running[self._requests.submit(self._send, piece)] = piece.share
        while running:
            reap()

    def _pieces(self, uploads: Sequence[Upload]) -> Iterator[_Piece]:
        if whole := [each for each in uploads if not each.upload_id]:
            for upload, address in zip(whole, self._requests.sign([each.request() for each in whole])):
                yield _Piece(upload, 0, address=address)
        for upload in (each for each in uploads if each.upload_id):
            checksums = self._verified_checksums(upload) if self._verify else {}
            yield from (_Piece(upload, part, checksums.get(part, "")) for part in upload.parts)

    def _verified_checksums(self, upload: Upload) -> dict[int, str]:
        """By part. If the file changes afterwards, the store refuses the parts that differ."""
        whole, count = hashlib.sha256(), -(-upload.size // upload.part_bytes) if upload.upload_id else 0
        checksums = {part: self._checksum(upload, part, whole) for part in range(bool(count), count + 1)}
        if whole.hexdigest() != upload.digest:
            raise BlobError(f"{self._path_of(upload.digest)} has changed")
        return checksums

    def _checksum(self, upload: Upload, part: int, whole: Hasher | None = None) -> str:
        hasher = new_hasher(upload.algorithm)
        for chunk in self._chunks(upload, part):
            hasher.update(chunk)
            if whole:
                whole.update(chunk)
        return base64.b64encode(hasher.digest()).decode()

    def _chunks(self, upload: Upload, part: int) -> Iterator[memoryview]:
        """Each is overwritten by the next."""
        path, extent = self._path_of(upload.digest), upload.extent(part)
        buffer = memoryview(bytearray(min(BUFFER_BYTES, len(extent))))
        try:
            with open(path, "rb", buffering=0) as file:
                file.seek(extent.start)
                left_bytes = len(extent)
                while left_bytes:
                    self._requests.check_stopped()
                    if not (chunk := buffer[: file.readinto(buffer[:left_bytes])]):
                        raise BlobError(f"{path} has changed")
                    left_bytes -= len(chunk)
                    yield chunk
        except OSError as error:  # or else it would pass for a fault of the network
            raise BlobError(f"{path} cannot be read: {error.strerror}") from None

    def _send(self, piece: _Piece) -> None:
        upload, part, began = piece.upload, piece.part, time.monotonic()
        if upload.upload_id in self._gone:
            return
        checksum = piece.checksum or (
            self._verified_checksums(upload)[0] if self._verify else self._checksum(upload, part)
        )
        request = upload.request(part, checksum)
        headers = {**request.headers, "Content-Length": str(len(upload.extent(part)))}
        if upload.algorithm == "md5":
            headers["Content-MD5"] = checksum
        try:
            reply = self._requests.perform(
                request, piece.address, functools.partial(self._put, headers, piece)
            )
        except HttpError as error:
            if part and error.code == "NoSuchUpload":
                self._gone.add(upload.upload_id)
            elif not part and error.status in _TAKEN:
                self.taken.append(upload.url)
            else:
                raise
            return
        if not part:
            version = reply.getheader("x-amz-version-id", "null")
            etag = reply.getheader("ETag", "")
            self.stored.append(
                Location(upload.digest, upload.url, upload.size, etag, "" if version == "null" else version)
            )
        if time.monotonic() - began < QUICK_PART_S:
            step = piece.share / QUICK_PARTS_PER_STEP
            self._parts_at_once = min(self._parts_at_once + step, MAX_PARTS_AT_ONCE)

    def _put(
        self, headers: dict[str, str], piece: _Piece, connections: Connections, address: str
    ) -> http.client.HTTPResponse:
        sent_bytes = 0

        def body() -> Iterator[Any]:
            nonlocal sent_bytes
            for chunk in self._chunks(piece.upload, piece.part):
                yield chunk
                sent_bytes += len(chunk)
                self._on_progress(len(chunk))

        try:
            reply = connections.request("PUT", address, headers, body())
            if reply.status != 200:
                raise error_of(reply)
            if not reply.getheader("ETag"):  # as from the sign-in page of a network
                raise HttpError("the answer did not come from the store", may_pass=True)
            try:
                reply.read()
            except (OSError, http.client.HTTPException) as error:
                raise broken(error) from None
        except HttpError:
            self._on_progress(-sent_bytes)
            raise
        return reply
