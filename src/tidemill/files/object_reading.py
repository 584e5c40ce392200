"""Reads objects from signed addresses as one stream, whose next ranges are fetched in parallel.

Since the bytes come in order, a reader can check them as they pass, and go on from what it has kept.
"""

from __future__ import annotations

import http.client
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from tidemill.files.blobs import CHUNK_BYTES
from tidemill.files.downloads import ChangedError, DownloadError, UnreachableError
from tidemill.files.http_client import Connections, HttpError, broken
from tidemill.files.partial_download import extent_of
from tidemill.files.signed_requests import MAX_CONNECTIONS, SignedRequests
from tidemill.protocol.objects import Location

RANGE_BYTES = 4 << 20
# All that is held in memory. It grows from one range, so that a slow network loses little at a break.
MAX_AHEAD_BYTES = 12 * RANGE_BYTES
SIGNED_AHEAD = 128
PATIENCE_S = 300.0


class Piece(NamedTuple):
    location: Location
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        return self.end == self.location.size


def read_objects(
    wanted: Iterable[tuple[Location, int]],
    requests: SignedRequests,
    on_progress: Callable[[int], None],
    on_changed: Callable[[Location, ChangedError], None] | None = None,
) -> Iterator[tuple[Piece, list[bytes]]]:
    """Each object from its offset on, in one piece or more. Raises DownloadError and SigningError.

    With `on_changed`, a piece of an object that is changed or gone comes with no bytes.
    """

    def content_of(piece: Piece, future: Future[list[bytes]]) -> list[bytes]:
        try:
            return future.result()
        except ChangedError as error:
            if on_changed is None:
                raise
            on_changed(piece.location, error)
            return []

    running: deque[tuple[Piece, Future[list[bytes]]]] = deque()
    ahead_bytes, most_bytes = 0, RANGE_BYTES
    for piece, address in _signed_pieces(iter(wanted), requests):
        while ahead_bytes >= most_bytes or len(running) >= 2 * MAX_CONNECTIONS:
            first, future = running.popleft()
            yield first, content_of(first, future)
            ahead_bytes -= first.end - first.start
            most_bytes = min(most_bytes + first.end - first.start, MAX_AHEAD_BYTES)
        running.append((piece, requests.submit(_read, piece, address, requests, on_progress)))
        ahead_bytes += piece.end - piece.start
    while running:
        first, future = running.popleft()
        yield first, content_of(first, future)


def _signed_pieces(
    wanted: Iterator[tuple[Location, int]], requests: SignedRequests
) -> Iterator[tuple[Piece, str]]:
    pieces = (
        Piece(location, start, min(start + RANGE_BYTES, location.size))
        for location, offset in wanted
        for start in range(offset, location.size, RANGE_BYTES) or [offset]
    )
    while batch := list(itertools.islice(pieces, SIGNED_AHEAD)):
        locations = list(dict.fromkeys(piece.location for piece in batch))
        addresses = dict(zip(locations, requests.sign([each.request() for each in locations])))
        yield from ((piece, addresses[piece.location]) for piece in batch)


def _read(
    piece: Piece, address: str, requests: SignedRequests, on_progress: Callable[[int], None]
) -> list[bytes]:
    location, request = piece.location, piece.location.request()
    chunks: list[bytes] = []
    position = piece.start

    def exchange(connections: Connections, address: str) -> None:
        nonlocal position
        reply = connections.get(address, {**request.headers, "Range": f"bytes={position}-{piece.end - 1}"})
        if extent_of(reply) != (position, piece.end, location.size):
            raise ChangedError(f"{location.url} has changed")
        while position < piece.end:
            requests.check_stopped()
            chunks.append(_next_chunk(reply))
            position += len(chunks[-1])
            on_progress(len(chunks[-1]))

    try:
        if position < piece.end:
            requests.perform(request, address, exchange)
    except HttpError as error:
        if error.status in (404, 412, 416):
            change = "been deleted" if error.status == 404 else "changed"
            raise ChangedError(f"{location.url} has {change}") from None
        raise (UnreachableError if error.may_pass else DownloadError)(
            f"{location.url} could not be read: {error}"
        ) from None
    return chunks


def _next_chunk(reply: http.client.HTTPResponse) -> bytes:
    try:
        chunk = reply.read(CHUNK_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise broken(error) from None
    if not chunk:
        raise HttpError("the connection was closed early", may_pass=True)
    return chunk
