"""Streams blobs over a channel. All disk work happens in threads, a batch at a time."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping

from tidemill.files.blobs import BlobStore
from tidemill.files.incoming import IncomingBlobs
from tidemill.protocol.channel import Channel, expect
from tidemill.protocol.framing import Frame, ProtocolError, encode
from tidemill.protocol.wire import BlobPart, Done

BATCH_BYTES = 512 << 10

OnBytes = Callable[[int], None]  # takes the size of the content that has just moved


def _parts(store: BlobStore, digest: str, offset: int) -> Iterator[tuple[BlobPart, bytes]]:
    held, size_bytes = b"", 0
    for chunk in store.chunks(digest, offset):
        if held:
            size_bytes = size_bytes or store.path(digest).stat().st_size
            yield BlobPart(digest, False, offset, size_bytes), held
        offset, held = offset + len(held), chunk
    yield BlobPart(digest, True, offset, size_bytes), held


def _batches(
    digests: Iterable[str], store: BlobStore, offsets: Mapping[str, int]
) -> Iterator[tuple[bytes, int]]:
    """Each with the size of its content."""
    batch, content_bytes = bytearray(), 0
    for digest in digests:
        for part, body in _parts(store, digest, offsets.get(digest, 0)):
            batch += encode(part, body)
            content_bytes += len(body)
            if len(batch) >= BATCH_BYTES:
                yield bytes(batch), content_bytes
                batch, content_bytes = bytearray(), 0
    yield bytes(batch) + encode(Done()), content_bytes


async def send_blobs(
    channel: Channel,
    digests: Iterable[str],
    store: BlobStore,
    offsets: Mapping[str, int],
    on_bytes: OnBytes = lambda _: None,
) -> None:
    """`offsets` says how much the other side has of some already."""
    batches = _batches(digests, store, offsets)
    while batch := await asyncio.to_thread(next, batches, None):
        await channel.send_encoded(batch[0])
        on_bytes(batch[1])


class _Receiver:
    def __init__(self, store: BlobStore) -> None:
        self._incoming = IncomingBlobs(store)
        self._lock = threading.Lock()  # a cancelled transfer's last batch may still be in its thread
        self._is_closed = False

    def take(self, frames: list[Frame]) -> None:
        incoming = self._incoming
        with self._lock:
            for message, body in () if self._is_closed else frames:
                part = expect(message, BlobPart)
                if not incoming.is_in_blob:
                    incoming.begin(part.digest, part.size_bytes, part.offset)
                incoming.write(body)
                if part.last:
                    incoming.end()

    def close(self) -> bool:
        """Whether it was between two blobs."""
        with self._lock:
            is_cut, self._is_closed = self._incoming.is_in_blob, True
            self._incoming.close()
        return not is_cut


async def receive_blobs(channel: Channel, store: BlobStore, on_bytes: OnBytes = lambda _: None) -> None:
    receiver = _Receiver(store)
    try:
        while True:
            frames = await channel.receive_run(BlobPart)
            if isinstance(frames[0].message, Done):
                break
            await asyncio.to_thread(receiver.take, frames)
            on_bytes(sum(len(frame.body) for frame in frames))
    finally:
        is_complete = await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, receiver.close))
    if not is_complete:
        raise ProtocolError("a transfer ended in the middle of a file")
