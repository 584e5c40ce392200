"""Streams blobs over a channel. All disk work happens in threads, a batch at a time."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Iterable, Iterator

from tidemill.files.blobs import BlobStore, BlobWriter
from tidemill.protocol.channel import Channel, expect
from tidemill.protocol.framing import Frame, ProtocolError, encode
from tidemill.protocol.wire import BlobPart, Done

BATCH_BYTES = 1 << 20


def _batches(digests: Iterable[str], store: BlobStore) -> Iterator[bytes]:
    batch = bytearray()
    for digest in digests:
        held = b""
        for chunk in store.chunks(digest):
            if held:
                batch += encode(BlobPart(digest, last=False), held)
            held = chunk
            if len(batch) >= BATCH_BYTES:
                yield bytes(batch)
                batch.clear()
        batch += encode(BlobPart(digest, last=True), held)
    yield bytes(batch) + encode(Done())


async def send_blobs(channel: Channel, digests: Iterable[str], store: BlobStore) -> None:
    batches = _batches(digests, store)
    while batch := await asyncio.to_thread(next, batches, b""):
        await channel.send_encoded(batch)


class _Receiver:
    def __init__(self, store: BlobStore) -> None:
        self._store = store
        self.unfinished: BlobWriter | None = None
        self._lock = threading.Lock()  # a cancelled transfer's last batch may still be in its thread

    def take(self, frames: list[Frame]) -> None:
        finished: list[BlobWriter] = []
        with self._lock:
            try:
                for message, body in frames:
                    part = expect(message, BlobPart)
                    self.unfinished = self.unfinished or self._store.writer(part.digest)
                    self.unfinished.write(body)
                    if part.last:
                        writer, self.unfinished = self.unfinished, None
                        writer.finish()
                        finished.append(writer)
            finally:
                BlobWriter.commit_all(finished)

    def abort(self) -> None:
        with self._lock:
            if self.unfinished is not None:
                self.unfinished.abort()


async def receive_blobs(channel: Channel, store: BlobStore) -> None:
    receiver = _Receiver(store)
    try:
        while True:
            frames = await channel.receive_run(BlobPart)
            if isinstance(frames[0].message, Done):
                break
            await asyncio.to_thread(receiver.take, frames)
        if receiver.unfinished:
            raise ProtocolError("a transfer ended in the middle of a file")
    except BaseException:
        asyncio.get_running_loop().run_in_executor(None, receiver.abort)
        raise
