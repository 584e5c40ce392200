"""Keeps a copy of a node's logs in the home."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from tidemill.common.attempt_key import AttemptKey
from tidemill.common.filesystem import sync_path
from tidemill.files.disk import BLOCK_BYTES
from tidemill.links.room_waits import RoomWaits
from tidemill.links.space import POLL_S, NoRoomError
from tidemill.protocol import wire
from tidemill.protocol.channel import Channel, expect
from tidemill.protocol.framing import ProtocolError

# Each log gets at most this much in a round, so that a huge one does not hold up the others.
ROUND_BYTES = 8 << 20
MAX_LOGS_IN_ROUND = 256


def log_path(logs_dir: Path, key: AttemptKey, stream: str) -> Path:
    """All files of one job, or of one array, share a folder. An empty stream has no file."""
    if stream not in wire.STREAMS:
        raise ValueError(f"{stream!r} is neither stdout nor stderr")
    return Path(f"{_stem(logs_dir, key)}.{stream}")


def _stem(logs_dir: Path, key: AttemptKey) -> str:
    key.check()
    return f"{logs_dir}/{key.job_id.partition('.')[0]}/{key.job_id}-{key.attempt}-{key.rank}"


def remove_logs(logs_dir: Path, key: AttemptKey) -> None:
    stem = _stem(logs_dir, key)
    for stream in wire.STREAMS:
        with contextlib.suppress(OSError):
            os.unlink(f"{stem}.{stream}")


def log_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _write(path: Path, offset: int, data: bytes) -> None:
    """By position, so that writing the same part twice does no harm."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    finally:
        os.close(descriptor)


class _Backlog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.have_bytes = log_size(path)
        self.want_bytes = 0
        self.given_up_bytes = 0  # for want of room in the home
        self.caught_up = asyncio.Event()


class LogMirror:
    def __init__(
        self,
        logs_dir: Path,
        open_channel: Callable[[], Awaitable[Channel]],
        on_growth: Callable[[AttemptKey], None],
        waits: RoomWaits,
    ) -> None:
        self._waits = waits
        self._logs_dir = logs_dir
        self._open_channel = open_channel
        self._on_growth = on_growth
        self._behind: dict[tuple[AttemptKey, str], _Backlog] = {}
        self._has_work = asyncio.Event()

    def want(self, key: AttemptKey, stdout_bytes: int, stderr_bytes: int) -> None:
        for stream, size in zip(wire.STREAMS, (stdout_bytes, stderr_bytes), strict=True):
            if size:
                log = self._behind.get((key, stream)) or _Backlog(log_path(self._logs_dir, key, stream))
                log.want_bytes = max(log.want_bytes, size)
                if log.have_bytes < log.want_bytes:
                    self._behind[key, stream] = log
                    self._has_work.set()

    async def complete(self, finished: wire.Finished, inline: bytes) -> None:
        """Returns once all of an ended rank's logs are synced in the home. Raises NoRoomError if given up."""
        key = finished.ended.key
        if not inline:
            self.want(key, finished.stdout_bytes, finished.stderr_bytes)
        logs = [log for stream in wire.STREAMS if (log := self._behind.get((key, stream)))]
        for log in () if inline else logs:
            await log.caught_up.wait()

        async def finish() -> None:
            with self._waits.space.claim(wire.INLINE_LOG_BYTES, may_use_floor=True):
                parts = inline[: finished.stdout_bytes], inline[finished.stdout_bytes :]
                await asyncio.to_thread(self._finish, key, *parts)

        await self._waits.transfer(key, finish)
        if inline:
            self._on_growth(key)
        elif lost_bytes := sum(log.given_up_bytes for log in logs):
            raise NoRoomError(lost_bytes)

    def _finish(self, key: AttemptKey, *contents: bytes) -> None:
        for stream, content in zip(wire.STREAMS, contents, strict=True):
            path = log_path(self._logs_dir, key, stream)
            if content:
                _write(path, 0, content)
            if path.exists():
                sync_path(path)
        if path.parent.exists():
            sync_path(path.parent)
            sync_path(self._logs_dir)

    async def run(self) -> None:
        channel = None
        while True:
            await self._has_work.wait()
            while self._behind:
                channel = channel or await self._open_channel()
                requests = await self._next_requests()
                try:
                    with self._waits.space.claim(sum(each.size for each in requests), may_use_floor=True):
                        await self._copy_round(channel, requests)
                except NoRoomError:
                    channel.close()  # the rest of the round is still on its way
                    channel = None
            self._has_work.clear()

    async def _next_requests(self) -> list[wire.ReadLog]:
        """As many as the home has room for. With no room, none, after a pause."""
        space = self._waits.space
        await space.recheck()
        # Half, so that after a refused write the next try is much smaller.
        budget_bytes = space.unreserved_bytes() // 2
        if budget_bytes < BLOCK_BYTES:
            self._note_waits()
            await asyncio.sleep(POLL_S)
            return []
        requests = []
        for (key, stream), log in list(self._behind.items())[:MAX_LOGS_IN_ROUND]:
            if size_bytes := min(log.want_bytes - log.have_bytes, ROUND_BYTES, budget_bytes):
                self._waits.set_wait(key, stream, 0)
                requests.append(wire.ReadLog(key, stream, log.have_bytes, size_bytes))
                budget_bytes -= size_bytes
        return requests

    def _note_waits(self) -> None:
        for (key, stream), log in list(self._behind.items()):
            lacking_bytes = log.want_bytes - log_size(log.path)
            is_waiting = lacking_bytes > 0 and not self._waits.is_given_up(key)
            self._waits.set_wait(key, stream, lacking_bytes if is_waiting else 0)
            if not is_waiting:
                log.given_up_bytes = max(lacking_bytes, 0)
                del self._behind[key, stream]
                log.caught_up.set()

    async def _copy_round(self, channel: Channel, requests: list[wire.ReadLog]) -> None:
        for request in requests:
            channel.post(request)
        for request in requests:
            name = request.key, request.stream
            log = self._behind[name]
            is_whole = await self._copy(channel, request, log)
            del self._behind[name]
            # A node that has less than it announced lost the rest in a power cut.
            if is_whole and log.have_bytes < log.want_bytes:
                self._behind[name] = log
            else:
                log.caught_up.set()

    async def _copy(self, channel: Channel, request: wire.ReadLog, log: _Backlog) -> bool:
        end = request.offset + request.size
        while True:
            message, body = await channel.receive()
            if isinstance(message, wire.Done):
                return log.have_bytes == end
            expect(message, wire.LogPart)
            if log.have_bytes + len(body) > end:
                raise ProtocolError("the agent sent more of a log than was asked for")
            await asyncio.to_thread(_write, log.path, log.have_bytes, body)
            log.have_bytes += len(body)
            self._on_growth(request.key)
