"""What a lasting shell has shown, for the job's log and for whoever is attached."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from tidemill.agent.server.session_host import SessionHost
from tidemill.protocol.sessions import CHUNK_BYTES

SCROLLBACK_BYTES = 64 << 10


class Screen:
    def __init__(self, host: SessionHost) -> None:
        self._host = host
        self._recent = bytearray()
        self._total_bytes = 0
        self._viewers: set[asyncio.Event] = set()

    def show(self, data: bytes) -> None:
        if not data:
            return
        self._host.log(data.replace(b"\r\n", b"\n"))
        self._recent += data
        del self._recent[:-CHUNK_BYTES]
        self._total_bytes += len(data)
        for viewer in self._viewers:
            viewer.set()

    async def view(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Never returns. A slow viewer misses output, and holds no command up."""
        seen_bytes, grown = max(0, self._total_bytes - SCROLLBACK_BYTES), asyncio.Event()
        self._viewers.add(grown)
        try:
            while True:
                grown.clear()
                unseen_bytes, seen_bytes = self._total_bytes - seen_bytes, self._total_bytes
                if unseen_bytes:
                    await write(bytes(self._recent[-unseen_bytes:]))
                await grown.wait()
        finally:
            self._viewers.remove(grown)
