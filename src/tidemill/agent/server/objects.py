"""Moves the node's blobs to and from a bucket, as one connection asks, by the addresses that it signs."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tidemill.agent.attempts.disk_admission import DiskAdmission
from tidemill.agent.context import NodeContext
from tidemill.agent.layout import short_hash
from tidemill.agent.requests import Requests
from tidemill.common.filesystem import write_atomically
from tidemill.files import uploads
from tidemill.files.blobs import BlobError, BlobStore
from tidemill.files.disk import bytes_on_disk
from tidemill.files.downloads import DownloadError
from tidemill.files.incoming import RESUMABLE_BYTES, IncomingBlobs
from tidemill.files.object_reading import read_objects
from tidemill.files.signed_requests import SignedRequests
from tidemill.protocol import wire
from tidemill.protocol.channel import Channel, expect
from tidemill.protocol.objects import FetchObjects, Location, Moved, ObjectsMoved, SendObjects
from tidemill.protocol.signing import Signed, SigningError

REPORT_EVERY_S = 0.25


class _Count:
    def __init__(self) -> None:
        self.moved_bytes = self.skipped_bytes = 0
        self._lock = threading.Lock()

    def advance(self, size_bytes: int) -> None:
        with self._lock:
            self.moved_bytes += size_bytes


class ObjectServer:
    def __init__(self, context: NodeContext, disk: DiskAdmission, channel: Channel) -> None:
        self._context, self._disk, self._channel = context, disk, channel
        self._requests = Requests(lambda: channel)

    async def serve(self, request: SendObjects | FetchObjects) -> None:
        blobs, count = self._context.storage.blobs, _Count()
        work: Callable[[SignedRequests], ObjectsMoved]
        if isinstance(request, SendObjects):
            patience_s = uploads.PATIENCE_S
            work = functools.partial(
                uploads.send_objects, request.uploads, blobs.location, on_progress=count.advance, verify=False
            )
        else:
            patience_s, sizes = request.patience_s, {each.digest: each.size for each in request.locations}
            size_bytes = bytes_on_disk(sizes.values()) - sum(blobs.partial_sizes(_resumable(sizes)).values())
            async for _ in self._disk.until_room(size_bytes):
                await self._channel.send(wire.NoRoomYet())
            work = functools.partial(_fetch_objects, blobs, request.locations, count)
        stop = threading.Event()
        sign = self._requests.signer_for_threads(request.key, stop)
        signed = SignedRequests(sign, self._variables(request.authorities), patience_s)

        def run() -> ObjectsMoved:
            with contextlib.closing(signed):
                try:
                    return work(signed)
                finally:
                    stop.set()

        # A thread of its own, since the loop's few are needed for jobs to start and end.
        thread = ThreadPoolExecutor(1)
        try:
            result = await self._report_until(asyncio.wrap_future(thread.submit(run)), count)
        finally:
            stop.set()
            signed.stop()
            thread.shutdown(wait=False)
        await self._channel.send(result)

    def _variables(self, authorities: str) -> dict[str, str]:
        if not authorities:
            return self._context.base_env
        path = f"{self._context.layout.directory}/authorities-{short_hash(authorities)}.pem"
        if not os.path.exists(path):
            write_atomically(path, authorities)
        return {**self._context.base_env, "AWS_CA_BUNDLE": path}

    async def _report_until(self, working: asyncio.Future[ObjectsMoved], count: _Count) -> ObjectsMoved:
        listening = asyncio.ensure_future(self._take_signatures())
        either: list[asyncio.Future[Any]] = [working, listening]
        try:
            while not working.done():
                await asyncio.wait(either, timeout=REPORT_EVERY_S, return_when=asyncio.FIRST_COMPLETED)
                if listening.done():
                    listening.result()
                await self._channel.send(Moved(count.moved_bytes, count.skipped_bytes))
            return working.result()
        finally:
            working.cancel()
            listening.cancel()
            await asyncio.gather(listening, return_exceptions=True)

    async def _take_signatures(self) -> None:
        while True:
            # On a slow network, one signature lasts for longer than a connection may otherwise be silent.
            with contextlib.suppress(asyncio.TimeoutError):
                signed = expect((await self._channel.receive()).message, Signed)
                self._requests.answer(signed.number, signed)


def _resumable(sizes: dict[str, int]) -> list[str]:
    return [digest for digest, size_bytes in sizes.items() if size_bytes >= RESUMABLE_BYTES]


def _fetch_objects(
    blobs: BlobStore, locations: list[Location], count: _Count, requests: SignedRequests
) -> ObjectsMoved:
    """An object that does not match its digest is read again, as the fault may have been on the way."""
    damaged: set[str] = set()
    while True:
        lacking = set(blobs.missing(each.digest for each in locations))
        wanted = [each for each in locations if each.digest in lacking]
        offsets = blobs.partial_sizes(_resumable({each.digest: each.size for each in wanted}))
        left_bytes = sum(each.size - offsets.get(each.digest, 0) for each in wanted)
        count.skipped_bytes = sum(each.size for each in locations) - left_bytes - count.moved_bytes
        try:
            url = _receive(
                blobs, [(x, min(offsets.get(x.digest, 0), x.size)) for x in wanted], requests, count
            )
        except (DownloadError, SigningError) as error:
            return ObjectsMoved(problem=str(error))
        if not url:
            return ObjectsMoved()
        if url in damaged:
            return ObjectsMoved(problem=f"{url} is damaged: it does not match its digest")
        damaged.add(url)


def _receive(
    blobs: BlobStore, wanted: list[tuple[Location, int]], requests: SignedRequests, count: _Count
) -> str:
    """Returns the url of the first that arrives damaged, if one does."""
    with contextlib.closing(IncomingBlobs(blobs)) as incoming:
        for piece, chunks in read_objects(wanted, requests, count.advance):
            try:
                if not incoming.is_in_blob:
                    incoming.begin(piece.location.digest, piece.location.size, piece.start)
                for chunk in chunks:
                    incoming.write(chunk)
                if piece.is_last:
                    incoming.end()
            except BlobError:
                return piece.location.url
    return ""
