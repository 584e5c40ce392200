"""Moves whole trees of blobs between the home and a node, and only the blobs that the other side lacks."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from tidemill.common.outcome import Outcome
from tidemill.files.blobs import BlobError, BlobStore
from tidemill.files.disk import BLOCK_BYTES, bytes_on_disk
from tidemill.files.manifest import ManifestError, read_manifest
from tidemill.files.transfer import receive_blobs, send_blobs
from tidemill.links.space import HomeSpace
from tidemill.protocol import wire
from tidemill.protocol.channel import Channel, RefusedError, expect

# Shorter than the least time for which an agent keeps a blob that it was asked about.
TRUST_NODE_HAS_S = 15.0
# With control and logs, these stay within the 10 sessions that an sshd allows a relay.
MAX_UPLOADS = 2
MAX_DOWNLOADS = 4
# An upload of at least this size first waits until the node has room for it.
ASK_FOR_ROOM_BYTES = 1 << 20


class UndeliverableError(Exception):
    """Trying again would not help."""

    def __init__(self, detail: str, outcome: str = Outcome.ERROR) -> None:
        super().__init__(detail)
        self.outcome = outcome


def _batches(digests: list[str]) -> Iterator[list[str]]:
    for first in range(0, len(digests), wire.MAX_DIGESTS_ASKED):
        yield digests[first : first + wire.MAX_DIGESTS_ASKED]


class BlobTransfers:
    def __init__(
        self, blobs: BlobStore, open_channel: Callable[[], Awaitable[Channel]], space: HomeSpace
    ) -> None:
        self._space = space
        self._blobs = blobs
        self._open_channel = open_channel
        self._uploads = asyncio.Semaphore(MAX_UPLOADS)
        self._downloads = asyncio.Semaphore(MAX_DOWNLOADS)
        self._uploading: dict[str, asyncio.Event] = {}
        self._trusted_until: dict[str, float] = {}

    def node_has(self, manifest: str) -> bool:
        return time.monotonic() < self._trusted_until.get(manifest, 0.0)

    async def upload(self, manifests: list[str], on_wait: Callable[[int], None]) -> None:
        """`on_wait` gets the size that waits for room on the node, and 0 when the wait is over."""
        while other := next((self._uploading[name] for name in manifests if name in self._uploading), None):
            await other.wait()
        manifests = [name for name in dict.fromkeys(manifests) if not self.node_has(name)]
        if not manifests:
            return
        over = asyncio.Event()
        self._uploading.update(dict.fromkeys(manifests, over))
        try:
            async with self._uploads:
                await self._upload(manifests, on_wait)
            now = time.monotonic()
            self._trusted_until = {name: until for name, until in self._trusted_until.items() if until > now}
            self._trusted_until.update(dict.fromkeys(manifests, now + TRUST_NODE_HAS_S))
        except FileNotFoundError as error:
            raise UndeliverableError(f"its files are no longer in the home ({error.filename})") from None
        except (BlobError, ManifestError) as error:
            raise UndeliverableError(f"its files in the home are damaged: {error}") from None
        except RefusedError as error:
            detail = f"its files could not be stored on the node: {error}"
            outcome = Outcome.OUT_OF_DISK if error.refusal.disk_full else Outcome.ERROR
            raise UndeliverableError(
                detail, Outcome.NODE_FULL if error.refusal.node_full else outcome
            ) from None
        finally:
            for name in manifests:
                del self._uploading[name]
            over.set()

    async def _upload(self, manifests: list[str], on_wait: Callable[[int], None]) -> None:
        sizes = dict.fromkeys(manifests, BLOCK_BYTES) | await asyncio.to_thread(self._sizes_in, *manifests)
        with contextlib.closing(await self._open_channel()) as channel:
            for batch in _batches(list(sizes)):
                await channel.send(wire.WhichMissing(batch))
                lacking = set(expect((await channel.receive()).message, wire.Missing).digests)
                digests = [digest for digest in batch if digest in lacking]
                if (size_bytes := bytes_on_disk(sizes[digest] for digest in digests)) >= ASK_FOR_ROOM_BYTES:
                    await _wait_for_room(channel, size_bytes, on_wait)
                if digests:
                    await channel.send(wire.Put())
                    await send_blobs(channel, digests, self._blobs)
                    expect((await channel.receive()).message, wire.Done)

    def _sizes_in(self, *manifests: str) -> dict[str, int]:
        entries = (entry for name in manifests for entry in read_manifest(self._blobs, name).entries)
        return {entry.digest: entry.size for entry in entries if entry.digest}

    async def download(self, manifest: str) -> None:
        """Returns once the manifest and all its files are checked and synced in the home.

        Raises NoRoomError before any file is fetched, unless all that the home lacks would fit.
        """
        try:
            async with self._downloads:
                with contextlib.closing(await self._open_channel()) as channel:
                    await self._fetch(channel, {manifest: BLOCK_BYTES})
                    await self._fetch(channel, await asyncio.to_thread(self._sizes_in, manifest))
        except (RefusedError, BlobError, ManifestError) as error:
            raise UndeliverableError(str(error)) from None
        await asyncio.to_thread(self._blobs.sync)

    async def _fetch(self, channel: Channel, sizes: dict[str, int]) -> None:
        lacking = await asyncio.to_thread(self._blobs.missing, sizes)
        if not lacking:
            return
        with self._space.claim(max(bytes_on_disk(sizes[digest] for digest in lacking), BLOCK_BYTES)):
            for batch in _batches(lacking):
                await channel.send(wire.Fetch(batch))
                await receive_blobs(channel, self._blobs)
                if await asyncio.to_thread(self._blobs.missing, batch):
                    raise BlobError("the node did not send all of the files")


async def _wait_for_room(channel: Channel, size_bytes: int, on_wait: Callable[[int], None]) -> None:
    await channel.send(wire.AskForRoom(size_bytes))
    has_waited = False
    while isinstance(answer := (await channel.receive()).message, wire.NoRoomYet):
        if not has_waited:
            on_wait(size_bytes)
        has_waited = True
    expect(answer, wire.Done)
    if has_waited:
        on_wait(0)
