"""The WebSocket pipe and the listener's deadlines, with a stream that the test controls."""

import asyncio
import contextlib
import os
from types import SimpleNamespace

import pytest
from websockets.asyncio.client import unix_connect
from websockets.exceptions import ConnectionClosedError, ConnectionClosedOK

from tidemill.api import limits
from tidemill.api.access import Authenticator
from tidemill.api.app import create_app
from tidemill.api.calls import AppState
from tidemill.api.listeners import Listeners, bind_private
from tidemill.api.middleware import Middleware
from tidemill.api.tokens import TokenFile
from tidemill.common.timeouts import within
from tidemill.config.home import Home

FRAME = os.urandom(64 << 10)
FLOOD_FRAMES = 500


class Echo:
    """Gives back what it was written, and holds one piece at most."""

    def __init__(self):
        self.pieces, self.closed = asyncio.Queue(1), asyncio.Event()
        self.write, self.close = self.pieces.put, self.closed.set

    async def read(self, max_bytes):
        return await self.pieces.get()

    async def open_session(self, caller, target, rank, at_once):
        self.opened = (target, rank)
        return self


@contextlib.asynccontextmanager
async def serving(folder):
    echo, listeners, access = Echo(), Listeners(), Authenticator(TokenFile(folder))
    middleware, path = Middleware(access, 1, lambda: None, ""), Home(folder).socket_path
    app = create_app(AppState(SimpleNamespace(service=echo), access, middleware, None))
    await listeners.add(middleware.wrap(app, trusted=True), bind_private(path))
    try:
        yield echo, str(path)
    finally:
        listeners.stop_accepting()
        await middleware.close()
        await listeners.hang_up()
        path.unlink()


@contextlib.asynccontextmanager
async def session(folder):
    uri = "ws://localhost/api/v1/sessions?target=a%2Fb&rank=2"
    async with serving(folder) as (echo, path), unix_connect(path, uri) as socket:
        yield echo, socket


def run(work):
    asyncio.run(within(work, 30))


def test_a_reader_that_stalls_holds_the_writer_back_and_loses_nothing(tmp_path):
    async def scenario():
        sent = []

        async def flood():
            for number in range(FLOOD_FRAMES):
                await socket.send(FRAME)
                sent.append(number)

        async with session(tmp_path) as (echo, socket):
            flooding, seen = asyncio.create_task(flood()), -1
            while seen != len(sent):
                seen = len(sent)
                await asyncio.sleep(0.1)
            assert len(sent) < FLOOD_FRAMES / 5
            for _ in range(FLOOD_FRAMES):
                assert await socket.recv() == FRAME
            await flooding
            assert echo.opened == ("a/b", 2)
            await socket.close()
            await echo.closed.wait()

    run(scenario())


def test_the_agents_last_bytes_come_before_a_clean_close(tmp_path):
    async def scenario():
        async with session(tmp_path) as (echo, socket):
            await echo.write(b"last")
            await echo.write(b"")
            assert await socket.recv() == b"last"
            with pytest.raises(ConnectionClosedOK):
                await socket.recv()

    run(scenario())


def test_a_text_frame_ends_the_session(tmp_path):
    async def scenario():
        async with session(tmp_path) as (echo, socket):
            await socket.send("text")
            with pytest.raises(ConnectionClosedError, match="1003"):
                await socket.recv()
            assert echo.closed.is_set()

    run(scenario())


def test_unfinished_requests_are_dropped_but_a_quiet_session_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IDLE_CONNECTION_S", 0.5)
    monkeypatch.setattr(limits, "STALLED_BODY_S", 0.1)

    async def answer_to(request):
        reader, writer = await asyncio.open_unix_connection(Home(tmp_path).socket_path)
        with contextlib.closing(writer):
            writer.write(request)
            return await reader.read()

    async def scenario():
        async with session(tmp_path) as (_, socket):
            no_body = b"POST /api/v1/jobs HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n"
            answers = await asyncio.gather(answer_to(b"GET /healthz HTTP/1.1\r\n"), answer_to(no_body))
            assert (answers[0], answers[1][:12]) == (b"", b"HTTP/1.1 400")
            await socket.send(b"still here")
            assert await socket.recv() == b"still here"

    run(scenario())
