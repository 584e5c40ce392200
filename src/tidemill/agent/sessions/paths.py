"""Requests about a node's files. The disk is used in threads, as it may be a network file system."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import itertools
import os

from tidemill.agent.server.session_host import SessionHost
from tidemill.agent.sessions.client import SessionClient
from tidemill.protocol import sessions, trees, wire

FOLLOW_EVERY_S = 0.1
FOLLOW_BACKLOG_BYTES = 1 << 20
MAX_FOLDER_NUMBER = 100_000
FRAMES_AT_ONCE = 8


async def upload(host: SessionHost, client: SessionClient, request: sessions.Upload) -> None:
    path = await asyncio.to_thread(trees.place_of, host.resolve(request.path), request.name)
    exists = await asyncio.to_thread(os.path.lexists, path)
    await client.send(sessions.PathFound(path, exists))
    if exists and request.keep_existing:
        return
    unpacker = trees.Unpacker(path)
    feeding: asyncio.Future[bool] | None = None
    try:
        while not (feeding and feeding.result()):
            feeding = asyncio.ensure_future(asyncio.to_thread(unpacker.feed, await client.receive()))
            await asyncio.shield(feeding)
    finally:
        if feeding:
            await asyncio.wait([feeding])
        unpacker.close()
    await client.send(wire.Done())


async def download(host: SessionHost, client: SessionClient, request: sessions.Download) -> None:
    frames = trees.pack(host.resolve(request.path))
    while batch := await asyncio.to_thread(list, itertools.islice(frames, FRAMES_AT_ONCE)):
        for frame in batch:
            await client.send(*frame)


async def find(host: SessionHost, client: SessionClient, request: sessions.FindPath) -> None:
    path = host.resolve(request.path)
    await client.send(sessions.PathFound(path, await asyncio.to_thread(os.path.exists, path)))


async def make_folder(host: SessionHost, client: SessionClient, request: sessions.MakeFolder) -> None:
    path = host.resolve(request.path)
    if request.must_be_new:
        path = await asyncio.to_thread(_make_new_folder, path)
    else:
        await asyncio.to_thread(os.makedirs, path, exist_ok=True)
    await client.send(sessions.PathFound(path, True))


def _make_new_folder(path: str) -> str:
    """Of several who race for one name, mkdir lets just one have it, also over NFS."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    for number in range(MAX_FOLDER_NUMBER):
        candidate = f"{path}.{number:02}" if number else path
        with contextlib.suppress(FileExistsError):
            os.mkdir(candidate)
            return candidate
    raise OSError(errno.EEXIST, "Every numbered form of this name is taken", path)


async def begin_following(host: SessionHost, client: SessionClient, request: sessions.BeginFollowing) -> None:
    size_bytes = await asyncio.to_thread(_size_once_created, host.resolve(request.path))
    await client.send(sessions.FilePart(max(0, size_bytes - FOLLOW_BACKLOG_BYTES)))


def _size_once_created(path: str) -> int:
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        open(path, "ab").close()
    if not os.path.isfile(path):
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return os.path.getsize(path)


async def follow(host: SessionHost, client: SessionClient, request: sessions.FollowFile) -> None:
    """Goes by its name, so that a file that is replaced or emptied is read from its start."""
    path, offset, inode = host.resolve(request.path), request.offset, None

    def read_more() -> bytes:
        nonlocal offset, inode
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if inode not in (None, status.st_ino) or status.st_size < offset:
                offset = 0
            inode = status.st_ino
            return os.pread(file.fileno(), sessions.CHUNK_BYTES, offset)
        return b""

    while True:
        if data := await asyncio.to_thread(read_more):
            offset += len(data)
            await client.send(sessions.FilePart(offset), data)
        else:
            await asyncio.sleep(FOLLOW_EVERY_S)
