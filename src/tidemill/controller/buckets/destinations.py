"""Gets blobs into a bucket in rounds: ask the store what it lacks, have that sent, and ask again."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from abc import ABC, abstractmethod

from tidemill.aws.s3_errors import S3Error
from tidemill.controller.buckets import multipart
from tidemill.controller.buckets.multipart import TakenError, Target
from tidemill.controller.context import Context
from tidemill.files.uploads import PART_BYTES
from tidemill.model.errors import StoreError
from tidemill.protocol.objects import MAX_OBJECTS_AT_ONCE, Location, ObjectsMoved, Upload
from tidemill.store.objects import OpenUpload

MAX_MULTIPARTS_AT_ONCE = 16
MAX_LOOKS = 10_000


class Destination(ABC):
    """`pending` holds what the store has not confirmed, under a name that a subclass chooses."""

    def __init__(self, context: Context, pending: dict[str, Target]) -> None:
        self._context = context
        self.pending = pending
        self.total_bytes = self._pending_bytes = sum(target.size for target in pending.values())
        self.missing_bytes = self.total_bytes  # as of the last `plan`
        self.stored: set[str] = set()  # the digests that the store has confirmed
        self._opened: set[OpenUpload] = set()
        self._sent: dict[str, str] = {}  # the names of the last round, by url
        self._taken: set[str] = set()  # urls at which someone else seems to have written an object

    @abstractmethod
    async def _look(self, names: list[str]) -> None:
        """Settles those that are in the bucket already, and makes the others' targets free to write."""

    @abstractmethod
    def _record(self, locations: list[Location]) -> None: ...

    def _settle(self, stored: dict[str, Location]) -> None:
        self._record(list(stored.values()))
        self.stored.update(each.digest for each in stored.values())
        self._pending_bytes -= sum(self.pending.pop(name).size for name in stored)

    async def plan(self) -> list[Upload]:
        """The next round. Empty once the store has confirmed everything. Raises S3Error and StoreError."""
        for _ in range(MAX_LOOKS):
            if not (names := self._next_names()):
                self.missing_bytes = 0
                return []
            await self._look(names)
            if uploads := await self._uploads_of([name for name in names if name in self.pending]):
                self._sent = {upload.url: name for name, upload in uploads.items()}
                sent_bytes = sum(upload.size - upload.missing_bytes for upload in uploads.values())
                self.missing_bytes = self._pending_bytes - sent_bytes
                return list(uploads.values())
        raise S3Error("The store keeps refusing objects that it does not list.", "Inconsistent")

    def _next_names(self) -> list[str]:
        names, large = [], 0
        for name, target in itertools.islice(self.pending.items(), MAX_OBJECTS_AT_ONCE):
            large += target.size > PART_BYTES
            if large > MAX_MULTIPARTS_AT_ONCE:
                break
            names.append(name)
        return names

    async def _uploads_of(self, names: list[str]) -> dict[str, Upload]:
        targets = {name: self.pending[name] for name in names}
        large = [name for name, target in targets.items() if target.size > PART_BYTES]
        uploads = {
            name: multipart.whole_upload(self._context, target)
            for name, target in targets.items()
            if target.size <= PART_BYTES
        }
        steps = (multipart.advance(self._context, targets[name], self._opened) for name in large)
        results = dict(zip(large, await asyncio.gather(*steps, return_exceptions=True), strict=True))
        self._settle({name: result for name, result in results.items() if isinstance(result, Location)})
        for name, result in results.items():
            if isinstance(result, Upload):
                uploads[name] = result
            elif isinstance(result, TakenError):
                self._taken.add(str(targets[name].address))
            elif isinstance(result, BaseException):
                raise result
        return uploads

    def note(self, result: ObjectsMoved) -> None:
        """Of the last round."""
        stored = {}
        for location in result.stored:
            if target := self.pending.get(name := self._sent.get(location.url, "")):
                stored[name] = Location(
                    target.digest, location.url, target.size, location.etag, location.version
                )
        self._settle(stored)
        self._taken.update(result.taken)
        if result.code == multipart.NOT_IMPLEMENTED:
            self._context.buckets.unconditional.update(each.address.bucket for each in self.pending.values())

    async def abort_uploads(self) -> None:
        """Those that will not be completed. What cannot be aborted now is left to the pruning."""
        with contextlib.suppress(S3Error, StoreError):
            for upload in list(self._opened):
                await multipart.abort(self._context, upload, self._opened)
