"""Sockets, and uvicorn's protocols on them. Its main loop is left out, as that wakes ten times a second."""

from __future__ import annotations

import asyncio
import functools
import os
import socket
import ssl
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp
from uvicorn.config import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from tidemill.api import limits
from tidemill.schema import wire

BACKLOG = 1024
PING_EVERY_S = 30.0  # keeps a quiet session alive through NAT and proxies
FLUSH_POLLS = 50
FLUSH_POLL_S = 0.01


class _Protocol(H11Protocol):
    """Also drops a client that never finishes its headers, which uvicorn would keep for ever."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        if len(self.connections) > limits.MAX_CONNECTIONS:
            transport.abort()
        self._set_deadline()

    def on_response_complete(self) -> None:
        self._set_deadline()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    def _set_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = self.loop.call_later(limits.IDLE_CONNECTION_S, self._close_if_idle)

    def _close_if_idle(self) -> None:
        upgraded = self not in self.connections
        if not upgraded and (self.cycle is None or self.cycle.response_complete):
            self.transport.close()


def bind_private(path: Path) -> socket.socket:
    """Call it only with the home's lock held, as it removes whatever is there."""
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(os.fspath(path))
        path.chmod(0o600)  # nobody can connect before `listen`
    except OSError:
        listener.close()
        raise
    return listener


class Listeners:
    def __init__(self) -> None:
        self._servers: list[asyncio.AbstractServer] = []
        self._states: list[ServerState] = []

    async def add(self, app: ASGIApp, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        is_private = listener.family == socket.AF_UNIX
        config = Config(
            app,
            http=_Protocol,
            ws="websockets-sansio",
            ws_max_size=wire.MAX_FRAME_BYTES,
            ws_ping_interval=None if is_private else PING_EVERY_S,
            ws_ping_timeout=None,  # a pong waits behind data that the agent has not taken yet
            ws_per_message_deflate=False,
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=limits.IDLE_CONNECTION_S,
        )
        config.load()
        state = ServerState()
        protocol = functools.partial(_Protocol, config, state, {})
        loop = asyncio.get_running_loop()
        self._servers.append(await loop.create_server(protocol, sock=listener, ssl=tls, backlog=BACKLOG))
        self._states.append(state)

    def stop_accepting(self) -> None:
        for server in self._servers:
            server.close()

    async def hang_up(self) -> None:
        """Gives what is buffered a moment to leave, but waits for no slow reader."""
        transports = [connection.transport for state in self._states for connection in state.connections]
        for _ in range(FLUSH_POLLS):
            if not any(not t.is_closing() and t.get_write_buffer_size() for t in transports):
                break
            await asyncio.sleep(FLUSH_POLL_S)
        for transport in transports:
            transport.abort()
