"""Moves whole trees of blobs between the home and a node, and only the blobs that the other side lacks."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping

from tidemill.common.attempt_key import AttemptKey
from tidemill.common.outcome import Outcome
from tidemill.common.progress import DOWNLOAD, UPLOAD, Meter
from tidemill.files.blobs import BlobError, BlobStore
from tidemill.files.disk import BLOCK_BYTES, bytes_on_disk
from tidemill.files.incoming import RESUMABLE_BYTES, drop_idle_partials, drop_partials
from tidemill.files.manifest import ManifestError, read_manifest
from tidemill.files.transfer import receive_blobs, send_blobs
from tidemill.links.bucket_transfers import BucketTransfers, DownloadFailedError
from tidemill.links.space import HomeSpace
from tidemill.protocol import wire
from tidemill.protocol.channel import Channel, RefusedError, expect
from tidemill.protocol.messages import Transferring
from tidemill.protocol.progress_reports import reporting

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


class UnfinishedBlobs:
    """The large blobs that began to move for each attempt, over any of a link's connections."""

    def __init__(self) -> None:
        self._by_attempt: dict[AttemptKey, set[str]] = {}

    @contextlib.contextmanager
    def moving(self, key: AttemptKey, sizes: Mapping[str, int]) -> Iterator[None]:
        large = _resumable(sizes)
        self._by_attempt.setdefault(key, set()).update(large)
        yield
        self._by_attempt.get(key, set()).difference_update(large)

    def give_up(self, key: AttemptKey) -> list[str]:
        """Those that no other attempt wants."""
        own = self._by_attempt.pop(key, None)
        return list(own.difference(*self._by_attempt.values())) if own else []


def _resumable(sizes: Mapping[str, int]) -> list[str]:
    return [digest for digest, size_bytes in sizes.items() if size_bytes >= RESUMABLE_BYTES]


@contextlib.contextmanager
def _counting(meter: Meter, sizes: Mapping[str, int], offsets: Mapping[str, int]) -> Iterator[None]:
    """Adds these blobs to the meter's total. If they fail, the next try counts from nothing."""
    meter.expect(sum(sizes.values()))
    meter.skip(sum(offsets.values()))
    try:
        yield
    except Exception:
        meter.reset()
        raise


class BlobTransfers:
    def __init__(
        self,
        blobs: BlobStore,
        open_channel: Callable[[], Awaitable[Channel]],
        space: HomeSpace,
        report: Callable[[Transferring], None],
        unfinished: UnfinishedBlobs,
        buckets: BucketTransfers,
    ) -> None:
        self._buckets = buckets
        self._space = space
        self._blobs = blobs
        self._open_channel = open_channel
        self._report = report
        self._unfinished = unfinished
        self._uploads = asyncio.Semaphore(MAX_UPLOADS)
        self._downloads = asyncio.Semaphore(MAX_DOWNLOADS)
        self._uploading: dict[str, tuple[asyncio.Event, Meter]] = {}
        self._trusted_until: dict[str, float] = {}

    def node_has(self, manifest: str) -> bool:
        return time.monotonic() < self._trusted_until.get(manifest, 0.0)

    async def upload(
        self, key: AttemptKey, what: str, manifests: list[str], on_wait: Callable[[int], None]
    ) -> None:
        """`on_wait` gets the size that waits for room on the node, and 0 when the wait is over."""
        while other := next((self._uploading[name] for name in manifests if name in self._uploading), None):
            with reporting(key, other[1], self._report):
                await other[0].wait()
        manifests = [name for name in dict.fromkeys(manifests) if not self.node_has(name)]
        if not manifests:
            return
        over, meter = asyncio.Event(), Meter(DOWNLOAD, what)  # as the node sees it
        self._uploading.update(dict.fromkeys(manifests, (over, meter)))
        try:
            async with self._uploads:
                await self._buckets.deliver(key, manifests, on_wait)
                with reporting(key, meter, self._report):
                    await _repeating_if_damaged(lambda: self._upload(key, manifests, on_wait, meter))
            now = time.monotonic()
            self._trusted_until = {name: until for name, until in self._trusted_until.items() if until > now}
            self._trusted_until.update(dict.fromkeys(manifests, now + TRUST_NODE_HAS_S))
        except FileNotFoundError as error:
            raise UndeliverableError(f"its files are no longer in the home ({error.filename})") from None
        except DownloadFailedError as error:
            raise UndeliverableError(f"its files could not be read from the bucket: {error}") from None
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

    async def _upload(
        self, key: AttemptKey, manifests: list[str], on_wait: Callable[[int], None], meter: Meter
    ) -> None:
        sizes = {name: self._blobs.path(name).stat().st_size for name in manifests}
        sizes |= await asyncio.to_thread(self._sizes_in, *manifests)
        with contextlib.closing(await self._open_channel()) as channel:
            lacking, offsets = await _ask_missing(channel, sizes)
            if (size_bytes := bytes_on_disk(lacking.values()) - sum(offsets.values())) >= ASK_FOR_ROOM_BYTES:
                await _wait_for_room(channel, size_bytes, on_wait)
            with _counting(meter, lacking, offsets), self._unfinished.moving(key, lacking):
                for batch in _batches(list(lacking)):
                    await channel.send(wire.Put())
                    await send_blobs(channel, batch, self._blobs, offsets, meter.advance)
                    expect((await channel.receive()).message, wire.Done)

    def _sizes_in(self, *manifests: str) -> dict[str, int]:
        entries = (entry for name in manifests for entry in read_manifest(self._blobs, name).entries)
        return {entry.digest: entry.size for entry in entries if entry.digest}

    async def download(
        self, key: AttemptKey, what: str, manifest: str, without: Container[str] | None = ()
    ) -> None:
        """Returns once the manifest and its files are checked and synced in the home.

        Raises NoRoomError before any file is fetched, unless all that the home lacks would fit.
        `without` has the files that stay on the node; None stands for all.
        """
        meter = Meter(UPLOAD, what)  # as the node sees it
        try:
            async with self._downloads:
                with reporting(key, meter, self._report):
                    await _repeating_if_damaged(lambda: self._download(key, manifest, without, meter))
        except (RefusedError, BlobError, ManifestError) as error:
            raise UndeliverableError(str(error)) from None
        await asyncio.to_thread(self._blobs.sync)

    async def _download(
        self, key: AttemptKey, manifest: str, without: Container[str] | None, meter: Meter
    ) -> None:
        with contextlib.closing(await self._open_channel()) as channel:
            await self._fetch(key, channel, {manifest: BLOCK_BYTES}, Meter(UPLOAD, ""))
            if without is not None:
                sizes = await asyncio.to_thread(self._sizes_in, manifest)
                await self._fetch(
                    key, channel, {d: size for d, size in sizes.items() if d not in without}, meter
                )

    async def _fetch(self, key: AttemptKey, channel: Channel, sizes: dict[str, int], meter: Meter) -> None:
        lacking = {digest: sizes[digest] for digest in await asyncio.to_thread(self._blobs.missing, sizes)}
        if not lacking:
            return
        offsets = self._blobs.partial_sizes(_resumable(lacking))
        size_bytes = max(bytes_on_disk(lacking.values()) - sum(offsets.values()), BLOCK_BYTES)
        if not self._space.fits(size_bytes):
            await asyncio.to_thread(drop_idle_partials, self._blobs, lacking)
        with (
            self._space.claim(size_bytes),
            _counting(meter, lacking, offsets),
            self._unfinished.moving(key, lacking),
        ):
            for batch in _batches(list(lacking)):
                await channel.send(wire.Fetch(batch, offsets))
                await receive_blobs(channel, self._blobs, meter.advance)
                if await asyncio.to_thread(self._blobs.missing, batch):
                    raise BlobError("the node did not send all of the files")

    async def abandon(self, digests: list[str]) -> None:
        """Deletes their first parts, on whichever side has them."""
        await asyncio.to_thread(drop_partials, self._blobs, digests)
        async with self._uploads:
            with contextlib.closing(await self._open_channel()) as channel:
                await channel.send(wire.Abandon(digests))
                await channel.receive()


async def _repeating_if_damaged(transfer: Callable[[], Awaitable[None]]) -> None:
    """Once: the damage may have been in a part that was kept, and has been dropped since."""
    try:
        await transfer()
    except (BlobError, RefusedError) as error:
        if isinstance(error, RefusedError) and not error.refusal.is_damaged:
            raise
        await transfer()


async def _ask_missing(channel: Channel, sizes: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """The sizes of those that the node lacks, and how much it has of some."""
    lacking, offsets, resumable = {}, {}, set(_resumable(sizes))
    for batch in _batches(list(sizes)):
        await channel.send(wire.WhichMissing(batch, list(resumable.intersection(batch))))
        answer = expect((await channel.receive()).message, wire.Missing)
        lacking.update({digest: sizes[digest] for digest in answer.digests if digest in sizes})
        offsets.update({digest: size for digest, size in answer.offsets.items() if digest in lacking})
    return lacking, offsets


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
