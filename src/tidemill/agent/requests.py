"""What the agent asks of the controller, which may be away for a while."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

from tidemill.common.attempt_key import AttemptKey
from tidemill.protocol.channel import Channel
from tidemill.protocol.signing import MAX_SIGNED_AT_ONCE, ObjectRequest, Sign, SigningError, SignRequests

# A rented node is paid for while it waits.
MAX_WAIT_S = 900.0
RETRY_S = 5.0
POLL_S = 0.1


class Requests:
    def __init__(self, controller: Callable[[], Channel | None]) -> None:
        self._controller = controller
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, request_with: Callable[[int], object], stop: threading.Event | None = None) -> Any:
        """Numbers the request, and repeats it to each new controller. None if none comes, or at `stop`."""
        number = next(self._numbers)
        answer = self._answers[number] = self._loop.create_future()
        asked, seen_at = None, time.monotonic()
        try:
            while not answer.done():
                if stop and stop.is_set():
                    return None
                if controller := self._controller():
                    if controller is not asked:
                        controller.post(request_with(number))
                    asked, seen_at = controller, time.monotonic()
                elif time.monotonic() - seen_at > MAX_WAIT_S:
                    return None
                await asyncio.wait([answer], timeout=POLL_S)
            return answer.result()
        finally:
            del self._answers[number]

    def answer(self, number: int, message: object) -> None:
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(message)

    async def sign(self, key: AttemptKey, requests: list[ObjectRequest], input_id: str = "") -> list[str]:
        """Raises SigningError. With `may_pass`, it has already waited for as long as it should."""
        addresses = []
        for first in range(0, len(requests), MAX_SIGNED_AT_ONCE):
            addresses += await self._sign(key, requests[first : first + MAX_SIGNED_AT_ONCE], input_id)
        return addresses

    async def _sign(self, key: AttemptKey, requests: list[ObjectRequest], input_id: str) -> list[str]:
        deadline = time.monotonic() + MAX_WAIT_S
        while signed := await self.ask(lambda number: Sign(number, key, requests, input_id)):
            if not signed.problem:
                return list(signed.addresses)
            if not signed.may_pass or time.monotonic() > deadline:
                raise SigningError(signed.problem, may_pass=signed.may_pass)
            await asyncio.sleep(RETRY_S)
        raise SigningError("the controller, which signs a node's requests, stayed away", may_pass=True)

    def signer_for_threads(self, key: AttemptKey, stop: threading.Event, input_id: str = "") -> SignRequests:
        def sign(requests: list[ObjectRequest]) -> list[str]:
            signing = asyncio.run_coroutine_threadsafe(self.sign(key, requests, input_id), self._loop)
            while not stop.is_set():
                with contextlib.suppress(concurrent.futures.TimeoutError):
                    return signing.result(POLL_S)
            signing.cancel()
            raise SigningError("the transfer was stopped")

        return sign
