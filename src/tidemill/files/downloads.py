"""Downloads objects from signed addresses: in parallel ranges, going on after a break, and checked."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from tidemill.common.waiting import Backoff
from tidemill.files.http_client import Connections, HttpError, broken, is_secure
from tidemill.files.partial_download import (
    ChangedError,
    Download,
    DownloadError,
    NoPartsError,
    PartialDownload,
    Range,
)
from tidemill.protocol.signing import SignRequests

__all__ = ["ChangedError", "Download", "DownloadError", "StoppedError", "UnreachableError", "download"]

# A store takes tens of milliseconds to answer each request, and gives one connection some 100 MB/s.
MAX_CONNECTIONS = 32
MAX_CONNECTIONS_FOR_ONE_FILE = 16
BUFFER_BYTES = 256 << 10
SIGNED_AHEAD = 256
# A range is given up once none of its bytes has arrived for this long.
GIVE_UP_S = 300.0
# Or sooner, where the server has never answered: the node may have no route to it.
GIVE_UP_AT_FIRST_S = 45.0
FIRST_RETRY_S = 0.05
MAX_RETRY_S = 10.0
# An address that is refused has usually expired. This many new ones in a row show that it is no use.
MAX_RENEWALS = 3
# Before each renewal but the first, since signatures of the same second are equal.
RENEWAL_PAUSE_S = 1.0
MAX_ROUNDS = 4
_POLL_S = 0.1


class UnreachableError(DownloadError):
    """The network or the server failed for a long time."""


class StoppedError(Exception):
    """The caller asked for it."""


def download(
    items: Iterable[Download],
    sign: SignRequests,
    on_progress: Callable[[int], None] = lambda size_bytes: None,
    stop: threading.Event | None = None,
    variables: Mapping[str, str] = os.environ,
) -> None:
    """Blocks. Each file appears whole or not at all, and is not synced.

    `on_progress` is called from many threads, with a negative size for a file that starts again.
    """
    _Downloader(sign, on_progress, stop or threading.Event(), variables).run(items)


class _Downloader:
    def __init__(
        self,
        sign: SignRequests,
        on_progress: Callable[[int], None],
        stop: threading.Event,
        variables: Mapping[str, str],
    ) -> None:
        self._sign, self._on_progress, self._stop, self._variables = sign, on_progress, stop, variables
        self._waiting: queue.SimpleQueue[tuple[Range, str] | None] = queue.SimpleQueue()
        self._workers: dict[threading.Thread, Connections] = {}
        self._begun: set[PartialDownload] = set()
        self._unsound: list[PartialDownload] = []
        self._failures: list[BaseException] = []
        self._failed = threading.Event()
        self._wanted = threading.Event()  # set when the workers will soon need more ranges, or are done
        self._by_parts = True
        self._is_secure = True
        self._patience_s = GIVE_UP_AT_FIRST_S
        self._agreed: dict[str, bytes] = {}  # by path: what a download that missed its ETag added up to

    def run(self, items: Iterable[Download]) -> None:
        try:
            for _ in range(MAX_ROUNDS):
                self._fetch_all(items)
                unsound, self._unsound = self._unsound, []
                if not unsound:
                    return
                items = [file.item for file in unsound]
            if unsound[0].item.sha256 and not unsound[0].item.url.startswith("s3:"):
                raise ChangedError(f"{unsound[0].item.url} has changed")
            raise DownloadError(
                f"{unsound[0].item.url} arrived damaged each time: it does not match its checksum"
            )
        finally:
            self._end_workers()
            for file in self._begun:
                file.discard()

    def _fetch_all(self, items: Iterable[Download]) -> None:
        ranges = self._ranges_of(items)
        while batch := list(itertools.islice(ranges, SIGNED_AHEAD)):
            addresses = self._sign([piece.request() for piece in batch])
            self._is_secure &= is_secure(addresses[0])
            for each in zip(batch, addresses):
                self._waiting.put(each)
            most = MAX_CONNECTIONS_FOR_ONE_FILE if batch[0].file is batch[-1].file else MAX_CONNECTIONS
            while len(self._workers) < min(most, len(batch)):
                self._start_worker()
            self._wait_until(lambda: self._waiting.qsize() <= SIGNED_AHEAD // 2)
        self._wait_until(lambda: not self._begun)

    def _ranges_of(self, items: Iterable[Download]) -> Iterator[Range]:
        for item in items:
            file = PartialDownload(item, by_parts=self._by_parts)
            self._begun.add(file)
            yield from file.ranges

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            self._wanted.clear()
            if self._stop.is_set():
                raise StoppedError
            if self._failures:
                raise self._failures[0]
            if condition():
                return
            self._wanted.wait(_POLL_S)

    def _start_worker(self) -> None:
        connections = Connections(self._variables)
        worker = threading.Thread(target=self._work, args=[connections], daemon=True)
        worker.start()
        self._workers[worker] = connections

    def _end_workers(self) -> None:
        self._failed.set()
        for connections in self._workers.values():
            self._waiting.put(None)
            connections.interrupt()
        for worker in self._workers:
            worker.join()

    def _work(self, connections: Connections) -> None:
        buffer = memoryview(bytearray(BUFFER_BYTES))
        with contextlib.closing(connections):
            try:
                while (task := self._waiting.get()) and not self._failed.is_set():
                    if self._waiting.qsize() == SIGNED_AHEAD // 2:
                        self._wanted.set()
                    self._complete(*task, connections, buffer)
            except BaseException as error:
                self._failures.append(error)
                self._wanted.set()

    def _complete(self, piece: Range, address: str, connections: Connections, buffer: memoryview) -> None:
        file = piece.file
        try:
            if not file.lacks_parts:
                self._fetch_pinned(piece, address, connections, buffer)
        except NoPartsError:
            file.lacks_parts = True
        if not file.end():
            return
        if file.is_sound() or self._has_arrived_alike(file):
            file.commit()
        else:
            file.discard()
            self._by_parts &= not file.lacks_parts
            self._on_progress(-sum(each.position - each.start for each in file.ranges))
            self._unsound.append(file)
        self._begun.discard(file)
        if not self._begun:
            self._wanted.set()

    def _has_arrived_alike(self, file: PartialDownload) -> bool:
        """Some stores' ETags only look like an MD5. What arrives twice over TLS is what is stored."""
        if not (self._is_secure and file.digest) or file.item.sha256:
            return False
        earlier, self._agreed[file.item.path] = self._agreed.get(file.item.path), file.digest
        return earlier == file.digest

    def _fetch_pinned(self, piece: Range, address: str, connections: Connections, buffer: memoryview) -> None:
        try:
            self._fetch(piece, address, connections, buffer)
        except ChangedError as change:
            if not piece.may_have_earlier_version:
                raise
            piece.wants_earlier_version = True
            if not (address := self._sign([piece.request()])[0]):
                raise
            try:
                self._fetch(piece, address, connections, buffer)
            except DownloadError as error:
                raise (error if isinstance(error, UnreachableError) else change) from None

    def _fetch(self, piece: Range, address: str, connections: Connections, buffer: memoryview) -> None:
        url, backoff = piece.file.item.url, Backoff(FIRST_RETRY_S, MAX_RETRY_S)
        moved_at, renewals = time.monotonic(), 0
        while not self._failed.is_set():
            arrived_bytes, asked_for_part = piece.position - piece.start, piece.asks_for_part
            try:
                self._receive(piece, connections.get(address, piece.headers()), buffer)
                return
            except HttpError as error:
                connections.close()
                if piece.position - piece.start > arrived_bytes:
                    moved_at, renewals = time.monotonic(), 0
                    backoff.reset()
                is_refused = error.status in (400, 401, 403) and not error.may_pass
                if is_refused and renewals < MAX_RENEWALS:
                    renewals += 1
                elif not error.may_pass:
                    raise _final(error, piece) from None
                elif time.monotonic() - moved_at > (limit_s := self._patience_s):
                    raise UnreachableError(f"{url} could not be read for {limit_s:g}s: {error}") from None
            self._failed.wait(RENEWAL_PAUSE_S if is_refused and renewals > 1 else backoff.next_s())
            if (is_refused or asked_for_part != piece.asks_for_part) and not self._failed.is_set():
                (address,) = self._sign([piece.request()])
        raise StoppedError

    def _receive(self, piece: Range, response: http.client.HTTPResponse, buffer: memoryview) -> None:
        self._patience_s = GIVE_UP_S
        skip_bytes = piece.accept(response)
        while skip_bytes:
            skip_bytes -= len(self._read(response, buffer[:skip_bytes]))
        while left_bytes := piece.end - piece.position:
            data = self._read(response, buffer[:left_bytes])
            piece.write(data)
            self._on_progress(len(data))
        if response.length == 0:
            response.close()  # so that the connection is used again after an empty object
        elif response.length is None and response.status == 200 and piece.end == piece.file.item.size:
            with contextlib.suppress(HttpError):
                self._read(response, buffer)
                raise ChangedError(f"{piece.file.item.url} has changed")

    def _read(self, response: http.client.HTTPResponse, buffer: memoryview) -> memoryview:
        if self._failed.is_set():
            raise StoppedError
        try:
            size_bytes = response.readinto(buffer)
        except (OSError, http.client.HTTPException) as error:
            raise broken(error) from None
        if not size_bytes:
            raise HttpError("the connection was closed early", may_pass=True)
        return buffer[:size_bytes]


def _final(error: HttpError, piece: Range) -> Exception:
    url = piece.file.item.url
    if error.status in (404, 410):
        return ChangedError(f"{url} has been deleted")
    if piece.asks_for_part and error.status in (400, 416, 501):
        return NoPartsError()
    if error.status == 416:
        return ChangedError(f"{url} has changed")
    return DownloadError(f"{url} could not be read: {error}")
