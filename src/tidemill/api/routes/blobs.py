"""Files by their SHA-256: snapshots on the way in, outputs on the way out. Disk work stays off the loop."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Path
from starlette.responses import Response

from tidemill.api import limits
from tidemill.api.calls import BodyTooLargeError, Call, Routes
from tidemill.api.replies import BYTES, Streamed, attachment, done, reply
from tidemill.api.tokens import USER, VIEWER
from tidemill.api.uploads import BatchUpload, BlobUpload
from tidemill.common.formatting import describe_bytes
from tidemill.files.blobs import CHUNK_BYTES, BlobError, BlobStore, is_digest
from tidemill.files.disk import is_disk_full_error
from tidemill.model.errors import InputError, NotFoundError
from tidemill.schema import wire

Digest = Annotated[str, Path(pattern=f"^{wire.DIGEST_PATTERN}$")]
_Source = tuple[int, Callable[[int], Iterator[bytes]]]  # a size, and the content from an offset on

routes = Routes("blobs")


@dataclass
class Digests:
    digests: list[str]


@dataclass
class PartialBlobs:
    sizes: dict[str, int]


async def _read_digests(call: Call) -> list[str]:
    digests = (await call.read(Digests)).digests
    if len(digests) > wire.MAX_BATCH_BLOBS:
        raise wire.TooLargeError(f"Ask for at most {wire.MAX_BATCH_BLOBS:,} blobs at a time.")
    if not all(map(is_digest, digests)):
        raise InputError("Each digest must be a SHA-256 in lower-case hex.")
    return digests


@routes.add("POST /blobs/missing", USER, takes=Digests, gives=Digests)
async def find_missing_blobs(call: Call) -> Response:
    """Which of these must be uploaded."""
    return reply(Digests(await asyncio.to_thread(call.service.blobs.missing, await _read_digests(call))))


@routes.add("POST /blobs/partial", USER, takes=Digests, gives=PartialBlobs)
async def find_partial_blobs(call: Call) -> Response:
    """How many bytes have arrived of those among these whose upload was cut short."""
    sizes = await asyncio.to_thread(call.service.blobs.partial_sizes, await _read_digests(call))
    return reply(PartialBlobs(sizes))


@routes.add("POST /blobs/download", VIEWER, takes=Digests, gives=BYTES)
async def download_blobs(call: Call) -> Response:
    """A batch, in the order asked for. Each blob follows a line with its digest, a space and its size."""
    digests = await _read_digests(call)
    sources = await _sources(call, digests)

    def pieces() -> Iterator[bytes]:
        for digest, (size_bytes, chunks) in zip(digests, sources, strict=True):
            yield wire.blob_header(digest, size_bytes)
            yield from chunks(0)

    return Streamed(await _read_in_threads(pieces()))


@routes.add("POST /blobs", USER, takes=BYTES)
async def upload_blobs(call: Call) -> Response:
    """Takes a batch. Each blob follows a line with its digest, its size and, to resume it, an offset."""
    return await _receive(call, lambda: BatchUpload(call.service.blobs))


@routes.add("PUT /blobs/{digest}", USER, takes=BYTES)
async def upload_blob(call: Call, digest: Digest) -> Response:
    """Takes one blob, which must match its digest."""
    return await _receive(call, lambda: BlobUpload(call.service.blobs, digest))


@routes.add("GET /blobs/{digest}", VIEWER, gives=BYTES)
async def download_blob(call: Call, digest: Digest) -> Response:
    """One blob, or with `Range: bytes=N-` the rest of it."""
    return await blob_reply(call, digest, digest)


async def blob_reply(call: Call, digest: str, name: str, manifest: str = "") -> Response:
    tag = f'"{digest}"'
    ((size_bytes, chunks),) = await _sources(call, [digest], manifest)
    # Any other kind of range is ignored, as HTTP allows.
    wanted = re.fullmatch(r"bytes=([0-9]{1,19})-", call.headers.get("range", ""))
    offset = int(wanted[1]) if wanted and call.headers.get("if-range", tag) == tag else 0
    if offset >= max(size_bytes, 1):
        return Response(status_code=416, headers={"Content-Range": f"bytes */{size_bytes}"})
    headers = {"Content-Length": str(size_bytes - offset), "ETag": tag, **attachment(name)}
    response = Streamed(await _read_in_threads(chunks(offset)), headers=headers)
    if offset:
        response.status_code = 206
        response.headers["Content-Range"] = f"bytes {offset}-{size_bytes - 1}/{size_bytes}"
    return response


async def _sources(call: Call, digests: list[str], manifest: str = "") -> list[_Source]:
    """From the home, or else from a bucket."""
    blobs, buckets = call.service.blobs, call.service.buckets
    found = await asyncio.to_thread(_sources_in_home, blobs, digests)
    for digest, location in buckets.find(set(digests) - found.keys(), manifest).items():
        found[digest] = location.size, partial(buckets.chunks, location)
    if absent := next((digest for digest in digests if digest not in found), None):
        raise NotFoundError(f"The file {absent} was never uploaded, or is no longer kept.")
    return [found[digest] for digest in digests]


def _sources_in_home(blobs: BlobStore, digests: list[str]) -> dict[str, _Source]:
    found: dict[str, _Source] = {}
    for digest in digests:
        with contextlib.suppress(FileNotFoundError):
            found[digest] = blobs.path(digest).stat().st_size, partial(blobs.chunks, digest)
    return found


async def _read_in_threads(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Reads the first at once, so that a failure there can still be the reply."""

    def gather() -> bytes:
        chunk = bytearray()
        while len(chunk) < 2 * CHUNK_BYTES and (piece := next(pieces, b"")):
            chunk += piece
        return bytes(chunk)

    async def from_here(chunk: bytes) -> AsyncIterator[bytes]:
        while chunk:
            yield chunk
            chunk = await asyncio.to_thread(gather)

    return from_here(await asyncio.to_thread(gather))


async def _receive(call: Call, begin: Callable[[], BlobUpload]) -> Response:
    # A full disk would stop the controller from recording anything.
    room_bytes = max(0, call.service.space.unreserved_bytes())
    try:
        await _feed(call, begin(), min(room_bytes, limits.MAX_UPLOAD_BYTES))
    except BlobError as error:
        raise InputError(f"{error}. Did the file change while it was sent?") from None
    except BodyTooLargeError:
        if room_bytes < limits.MAX_UPLOAD_BYTES:
            raise _no_room(f"it can take only {describe_bytes(room_bytes)} more") from None
        raise
    except OSError as error:
        if is_disk_full_error(error):
            raise _no_room(str(error.strerror)) from None
        raise
    return done()


async def _feed(call: Call, upload: BlobUpload, max_bytes: int) -> None:
    keeps_partial = True
    try:
        async for chunk in call.chunks(max_bytes):
            await asyncio.to_thread(upload.feed, chunk)
        await asyncio.to_thread(upload.finish)
    except BodyTooLargeError:
        keeps_partial = False
        raise
    finally:
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, upload.close, keeps_partial))


def _no_room(detail: str) -> wire.TooLargeError:
    return wire.TooLargeError(
        f"The disk of the controller's home is too full for these files ({detail}). "
        "Free some space on that disk, or send fewer files."
    )
