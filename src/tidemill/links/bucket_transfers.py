"""Has a node move blobs to and from a bucket. Only requests, signatures and progress cross the link."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Container, Iterable
from typing import NamedTuple, Protocol

from tidemill.common.attempt_key import AttemptKey
from tidemill.common.progress import Meter
from tidemill.protocol import wire
from tidemill.protocol.channel import Channel, RefusedError, expect
from tidemill.protocol.messages import Ended
from tidemill.protocol.objects import (
    FetchObjects,
    KeepBlobs,
    Location,
    Moved,
    ObjectsMoved,
    SendObjects,
    Upload,
)
from tidemill.protocol.signing import ObjectRequest, Sign, Signed, SigningError

MAX_SESSIONS = 4

Signer = Callable[[list[ObjectRequest]], Awaitable[list[str]]]


class ObjectSession:
    """One rank's use of a connection, which is opened on demand. Raises RefusedError and ConnectionError."""

    def __init__(
        self, key: AttemptKey, open_channel: Callable[[], Awaitable[Channel]], places: asyncio.Semaphore
    ) -> None:
        self.key = key
        self.authorities = ""  # as in SendObjects
        self._open_channel, self._places = open_channel, places
        self._channel: Channel | None = None
        self._kept: list[str] = []

    def close(self) -> None:
        """Also for a pause, so that others need not wait. The next use opens it again."""
        if self._channel:
            self._channel.close()
            self._channel = None
            self._places.release()

    async def keep(self, digests: Iterable[str]) -> set[str]:
        """The node spares these blobs while the connection is open. Returns those that it lacks."""
        self.close()
        self._kept = list(digests)
        return (await self._open())[1]

    async def send(self, uploads: list[Upload], sign: Signer, meter: Meter) -> ObjectsMoved:
        by_url = {upload.url: upload for upload in uploads}

        def allows(request: ObjectRequest) -> bool:
            return request.url in by_url and by_url[request.url].allows(request)

        try:
            return await self._exchange(
                SendObjects(self.key, uploads, self.authorities), allows, sign, meter, lambda _: None
            )
        except RefusedError as error:
            self.close()
            return ObjectsMoved(problem=str(error))

    async def fetch(
        self,
        locations: list[Location],
        patience_s: float,
        sign: Signer,
        meter: Meter,
        on_wait: Callable[[int], None],
    ) -> ObjectsMoved:
        """`on_wait` is as for BlobTransfers."""
        allowed = {each.url: each.request() for each in locations}
        request = FetchObjects(self.key, locations, patience_s, self.authorities)
        return await self._exchange(request, lambda each: allowed.get(each.url) == each, sign, meter, on_wait)

    async def _open(self) -> tuple[Channel, set[str]]:
        await self._places.acquire()
        try:
            self._channel = channel = await self._open_channel()
        except BaseException:
            self._places.release()
            raise
        lacking: set[str] = set()
        for first in range(0, len(self._kept), wire.MAX_DIGESTS_ASKED):
            await channel.send(KeepBlobs(self._kept[first : first + wire.MAX_DIGESTS_ASKED]))
            lacking.update(expect((await channel.receive()).message, wire.Missing).digests)
        return channel, lacking

    async def _exchange(
        self,
        request: SendObjects | FetchObjects,
        allows: Callable[[ObjectRequest], bool],
        sign: Signer,
        meter: Meter,
        on_wait: Callable[[int], None],
    ) -> ObjectsMoved:
        channel = self._channel or (await self._open())[0]
        await channel.send(request)
        before, waits_for_room = Moved(0), False
        while True:
            message = (await channel.receive()).message
            if waits_for_room != isinstance(message, wire.NoRoomYet):
                waits_for_room = not waits_for_room
                on_wait(meter.read().total_bytes if waits_for_room else 0)
            if isinstance(message, Sign):
                await channel.send(
                    await _answer(message, allows, sign, may_wait=isinstance(request, FetchObjects))
                )
            elif isinstance(message, Moved):
                meter.advance(message.moved_bytes - before.moved_bytes)
                meter.skip(message.skipped_bytes - before.skipped_bytes)
                before = message
            elif not waits_for_room:
                return expect(message, ObjectsMoved)


async def _answer(
    message: Sign, allows: Callable[[ObjectRequest], bool], sign: Signer, *, may_wait: bool
) -> Signed:
    """Unless `may_wait`, the node gives up at once, and whoever plans the rounds does the waiting."""
    if not all(map(allows, message.requests)):
        return Signed(message.number, problem="that request is no part of this transfer")
    try:
        return Signed(message.number, await sign(message.requests))
    except SigningError as error:
        return Signed(message.number, problem=str(error), may_pass=may_wait and error.may_pass)


class DownloadFailedError(Exception):
    """Its text is for the user."""


class Collected(NamedTuple):
    stored: Container[str] = ()  # the digests that need not come to the home
    note: str = ""
    problem: str = ""  # why the store has not confirmed them all


class BucketRoute(Protocol):
    """Which of a node's files go through a bucket. What it leaves goes through the link."""

    async def deliver(
        self, session: ObjectSession, manifests: Collection[str], on_wait: Callable[[int], None]
    ) -> None:
        """Raises DownloadFailedError if the node cannot get a file that the home lacks."""

    def collects(self, key: AttemptKey, ended: Ended | None) -> bool:
        """`ended` is given for outputs, and not for a checkpoint."""

    async def collect(self, session: ObjectSession, manifest: str, ended: Ended | None) -> Collected:
        """The home has the manifest."""


class BucketTransfers:
    """For one connection. With no route, nothing goes through a bucket."""

    def __init__(self, route: BucketRoute | None, open_channel: Callable[[], Awaitable[Channel]]) -> None:
        self._route, self._open_channel = route, open_channel
        self._places = asyncio.Semaphore(MAX_SESSIONS)

    async def deliver(
        self, key: AttemptKey, manifests: Collection[str], on_wait: Callable[[int], None]
    ) -> None:
        if self._route:
            with contextlib.closing(ObjectSession(key, self._open_channel, self._places)) as session:
                await self._route.deliver(session, manifests, on_wait)

    def collects(self, key: AttemptKey, ended: Ended | None) -> bool:
        return self._route is not None and self._route.collects(key, ended)

    async def collect(self, key: AttemptKey, manifest: str, ended: Ended | None) -> Collected:
        assert self._route
        with contextlib.closing(ObjectSession(key, self._open_channel, self._places)) as session:
            try:
                return await self._route.collect(session, manifest, ended)
            except RefusedError as error:
                return Collected(problem=f"its outputs could not be read on the node: {error}")
