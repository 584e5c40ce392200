"""The client at the other end of a session, and whether it still keeps the attempt from expiring."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable

from tidemill.agent.server.session_host import SessionHost
from tidemill.protocol import wire
from tidemill.protocol.framing import Decoder, Frame, encode
from tidemill.protocol.sessions import CHUNK_BYTES, PING_EVERY_S

# A laptop that falls asleep closes nothing, so only a client that is heard from counts as activity.
SILENT_AFTER_S = 4 * PING_EVERY_S
GONE_AFTER_S = 600.0
MAX_QUEUED_FRAMES = 8


class RequestError(Exception):
    """A request that cannot be served. Its text is for the user."""


class Activity:
    """One reason for an attempt not to expire."""

    def __init__(self, host: SessionHost) -> None:
        self._host = host
        self._busy: contextlib.ExitStack | None = None

    def set(self, is_active: bool) -> None:
        if is_active and self._busy is None:
            self._busy = contextlib.ExitStack()
            self._busy.enter_context(self._host.busy())
        elif self._busy is not None and not is_active:
            self._busy.close()
            self._busy = None


async def first_of(*works: Awaitable[object]) -> None:
    """Runs them until one ends, and raises what that raised."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def is_set_within(event: asyncio.Event, timeout_s: float) -> bool:
    if not event.is_set():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(event.wait(), timeout_s)
    return event.is_set()


class SessionClient:
    def __init__(self, host: SessionHost, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.is_waiting = False  # for an answer, and so for pings
        self._activity = Activity(host)
        self._reader = reader
        self._writer = writer
        self._frames: asyncio.Queue[Frame] = asyncio.Queue(MAX_QUEUED_FRAMES)
        self._sending = asyncio.Lock()
        self._heard_at = time.monotonic()

    async def receive(self) -> Frame:
        return await self._frames.get()

    async def send(self, message: object, body: bytes = b"") -> None:
        """The message is on its way before the first wait, so cancelling this loses nothing."""
        self._writer.write(encode(message, body))
        async with self._sending:
            await self._writer.drain()

    async def until_gone(self) -> None:
        self._activity.set(True)
        try:
            await first_of(self._listen(), self._watch())
        finally:
            self._activity.set(False)

    async def _listen(self) -> None:
        decoder = Decoder()
        while data := await self._reader.read(2 * CHUNK_BYTES):
            self._heard_at = time.monotonic()
            self._activity.set(True)
            for frame in decoder.feed(data):
                if not isinstance(frame.message, wire.Ping):
                    await self._frames.put(frame)

    async def _watch(self) -> None:
        while time.monotonic() - self._heard_at < GONE_AFTER_S and not self._writer.is_closing():
            await asyncio.sleep(PING_EVERY_S)
            if self._frames.full():  # its pings are stuck behind data that nothing here is reading
                self._heard_at = time.monotonic()
            self._activity.set(time.monotonic() - self._heard_at < SILENT_AFTER_S)
            if self.is_waiting and not self._sending.locked():
                self._writer.write(encode(wire.Ping()))
