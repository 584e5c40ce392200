"""Threads that make requests to signed addresses, and repeat each with a new signature if it fails."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tidemill.common.waiting import Backoff
from tidemill.files.downloads import RENEWAL_PAUSE_S, StoppedError
from tidemill.files.http_client import Connections, HttpError
from tidemill.protocol.signing import ObjectRequest, SignRequests

# A store takes tens of milliseconds to answer each request, and gives one connection some 100 MB/s.
MAX_CONNECTIONS = 32
FIRST_RETRY_S = 0.05
MAX_RETRY_S = 5.0
# An address that is refused has usually expired, and a checksum that is refused met a fault on the way.
MAX_REFUSALS = 3

_T = TypeVar("_T")


class SignedRequests:
    """A request is given up once it has failed for `patience_s`. `variables` are as for Connections."""

    def __init__(self, sign: SignRequests, variables: Mapping[str, str], patience_s: float) -> None:
        self.sign = sign
        self._variables, self._patience_s = variables, patience_s
        self._stopped = threading.Event()
        self._threads = ThreadPoolExecutor(MAX_CONNECTIONS)
        self._idle: list[Connections] = []
        self._all: list[Connections] = []

    def submit(self, work: Callable[..., _T], *arguments: Any) -> Future[_T]:
        return self._threads.submit(work, *arguments)

    def stop(self) -> None:
        """From any thread."""
        self._stopped.set()
        for connections in self._all:
            connections.interrupt()

    def close(self) -> None:
        self.stop()
        self._threads.shutdown(cancel_futures=True)
        for connections in self._all:
            connections.close()

    def check_stopped(self) -> None:
        if self._stopped.is_set():
            raise StoppedError

    def perform(self, request: ObjectRequest, address: str, exchange: Callable[[Connections, str], _T]) -> _T:
        """`address` may be empty. Raises what `exchange` last did."""
        backoff, refusals, deadline = Backoff(FIRST_RETRY_S, MAX_RETRY_S), 0, None
        while True:
            self.check_stopped()
            address = address or self.sign([request])[0]
            try:
                with self._connections() as connections:
                    return exchange(connections, address)
            except HttpError as error:
                deadline = deadline or time.monotonic() + self._patience_s
                refusals += not error.may_pass
                may_be_renewed = error.status in (400, 401, 403) and refusals <= MAX_REFUSALS
                if not (time.monotonic() < deadline if error.may_pass else may_be_renewed):
                    raise
                pause_s = (
                    RENEWAL_PAUSE_S if refusals == MAX_REFUSALS and not error.may_pass else backoff.next_s()
                )
            # A store that refuses an address may hang up before its answer can be read.
            address = ""
            self._stopped.wait(pause_s)

    @contextlib.contextmanager
    def _connections(self) -> Iterator[Connections]:
        try:
            connections = self._idle.pop()
        except IndexError:
            connections = Connections(self._variables)
            self._all.append(connections)
        try:
            yield connections
        except BaseException:
            connections.close()
            raise
        finally:
            self._idle.append(connections)
