"""Fetches one input into the node's cache, once, for all the attempts that wait for it."""

from __future__ import annotations

import asyncio
import functools
import os
import shutil
import threading
from collections.abc import Iterator, Mapping

from tidemill.agent.context import CannotStartError, NodeContext
from tidemill.agent.inputs.cache import CachedInput, Fingerprint, fingerprint_of
from tidemill.agent.inputs.errors import InputFailedError
from tidemill.agent.inputs.prefixes import copy_unchanged, objects_in
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.outcome import Outcome
from tidemill.common.progress import DOWNLOAD, Meter
from tidemill.files.downloads import ChangedError, Download, DownloadError, StoppedError, download
from tidemill.files.extract import extract
from tidemill.files.manifest import read_manifest
from tidemill.protocol.inputs import LOCAL, OBJECT_LIST, PinnedInput, SendFiles
from tidemill.protocol.signing import ObjectRequest, SigningError

_READ_ONLY_FILE, _READ_ONLY_FOLDER = 0o444, 0o555


class Fetch:
    """Counts as a user of its entry while it runs, and stops when the last of its `waiters` leaves."""

    def __init__(
        self, context: NodeContext, entry: CachedInput, pin: PinnedInput, variables: Mapping[str, str]
    ) -> None:
        self._context, self._entry, self.pin, self._variables = context, entry, pin, variables
        self._loop = asyncio.get_running_loop()
        self._stop = threading.Event()
        self.meter = Meter(DOWNLOAD, "input", pin.size_bytes)
        self.is_receiving = bool(pin.manifest)  # the link reports that progress
        self.waiters: list[AttemptKey] = []
        entry.users += 1
        entry.prefix = pin.source if pin.is_folder and pin.kind != LOCAL else ""
        self._earlier: CachedInput | None = None
        self.task = asyncio.create_task(self._run())

    def leave(self, key: AttemptKey) -> None:
        self.waiters.remove(key)
        if not self.waiters and not self.task.done():
            self._stop.set()
            self._context.inputs.drop(self._entry)

    async def _run(self) -> Exception | None:
        """Returns what made it fail."""
        cache, entry = self._context.inputs, self._entry
        try:
            if self.pin.manifest:
                await self._receive_files()
            if earlier := cache.latest_of(entry.prefix):
                self._earlier = earlier
                earlier.users += 1
            entry.fingerprint = await self._in_own_thread()
            cache.announce()
        except Exception as error:
            cache.drop(entry)
            return _explained(error)
        finally:
            if self._earlier:
                cache.leave(self._earlier)
            cache.leave(entry)
        return None

    async def _receive_files(self) -> None:
        """The link sends them for one rank, and gives up if that is stopped."""
        stopped: set[AttemptKey] = set()
        while key := next((each for each in self.waiters if each not in stopped), None):
            request = functools.partial(SendFiles, key=key, manifest=self.pin.manifest)
            if (sent := await self._context.requests.ask(request, self._stop)) is None:
                raise InputFailedError("the controller, which has its files, stayed away", Outcome.LOST)
            if sent.problem:
                raise InputFailedError(sent.problem, sent.outcome)
            if sent.outcome != Outcome.STOPPED:
                self.is_receiving = False
                return
            stopped.add(key)
        raise InputFailedError("the job was stopped", Outcome.STOPPED)

    async def _in_own_thread(self) -> Fingerprint:
        """The loop's few threads must stay free for short work."""
        from concurrent.futures import ThreadPoolExecutor

        thread = ThreadPoolExecutor(1)
        try:
            return await self._loop.run_in_executor(thread, self._fill)
        finally:
            thread.shutdown(wait=False)

    def _fill(self) -> Fingerprint:
        pin, content = self.pin, self._entry.content
        os.makedirs(self._entry.folder)
        if pin.kind == LOCAL:
            entries = read_manifest(self._context.storage.blobs, pin.manifest).entries
            extract(entries, self._chunks, self._entry.folder, verify=False)
        else:
            items = self._objects_below() if pin.is_folder else [self._object()]
            download(items, self._sign, self.meter.advance, self._stop, self._variables)
        for folder, _, _ in os.walk(content):
            os.chmod(folder, _READ_ONLY_FOLDER)
        fingerprint = fingerprint_of(content)
        if fingerprint is None or fingerprint.files != pin.files:
            raise CannotStartError("this node's disk takes two of its files' names for the same")
        return fingerprint

    def _chunks(self, digest: str) -> Iterator[bytes]:
        for chunk in self._context.storage.blobs.chunks(digest):
            if self._stop.is_set():
                raise StoppedError
            self.meter.advance(len(chunk))
            yield chunk

    def _object(self) -> Download:
        pin = self.pin
        return Download(
            pin.source,
            self._entry.content,
            pin.size_bytes,
            pin.etag,
            sha256=pin.sha256,
            last_modified=pin.last_modified,
            has_ranges=pin.has_ranges,
            mode=_READ_ONLY_FILE,
        )

    def _objects_below(self) -> Iterator[Download]:
        """Those that an earlier version in the cache does not have."""
        blobs, entry, made = self._context.storage.blobs, self._entry, ""
        listing = read_manifest(blobs, self.pin.manifest).by_path[OBJECT_LIST].digest
        shutil.copyfile(blobs.path(listing), entry.objects)
        has_some = self._earlier and copy_unchanged(self._earlier, entry, self.meter, self._stop)
        for name, size, etag in objects_in(entry):
            path = f"{entry.content}/{name}"
            if (folder := path.rpartition("/")[0]) != made:
                os.makedirs(made := folder, exist_ok=True)
            if not (name.endswith("/") or (has_some and os.path.exists(path))):
                yield Download(self.pin.source + name, path, size, etag, mode=_READ_ONLY_FILE)

    def _sign(self, requests: list[ObjectRequest]) -> list[str]:
        """The controller signs only for a rank that runs, and the one that it is asked for may just end."""
        while waiters := self.waiters.copy():
            try:
                return self._context.requests.signer_for_threads(waiters[0], self._stop, self.pin.id)(
                    requests
                )
            except SigningError:
                if waiters[0] in self.waiters:
                    raise
        raise StoppedError


def _explained(error: Exception) -> Exception:
    if isinstance(error, ChangedError):
        return InputFailedError(
            f"{error} since the job was submitted; submit it again to use what is there now"
        )
    if isinstance(error, SigningError) and error.may_pass:
        return InputFailedError(str(error), Outcome.LOST)
    if isinstance(error, (DownloadError, SigningError, CannotStartError)):
        return InputFailedError(str(error))
    return error
