"""Runs a destination's rounds to their end, and bears with a store that fails for a while."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tidemill.aws.s3_errors import S3Error
from tidemill.common.progress import Meter
from tidemill.common.waiting import Backoff
from tidemill.controller.buckets.destinations import Destination
from tidemill.controller.context import Context
from tidemill.controller.threads import in_thread
from tidemill.files import uploads
from tidemill.model.errors import StoreError
from tidemill.protocol.objects import ObjectsMoved, Upload

FIRST_PAUSE_S = 0.1
LONGEST_PAUSE_S = 5.0


class Patience(NamedTuple):
    """For how long a transfer may make no headway."""

    outage_s: float
    refusal_s: float


class BucketError(Exception):
    """The transfer was given up. Its text is for the user."""


async def fill(
    destination: Destination,
    send: Callable[[list[Upload]], Awaitable[ObjectsMoved]],
    meter: Meter,
    patience: Callable[[], Patience],
    on_problem: Callable[[str], None] = lambda problem: None,
) -> None:
    """`on_problem` is called before each pause, and with no text once there is headway again."""
    backoff, failing_since = Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S), None
    least_left, result = (math.inf, 0), ObjectsMoved()

    async def pause(problem: str, may_pass: bool) -> None:
        nonlocal failing_since
        failing_since = failing_since or time.monotonic()
        if time.monotonic() - failing_since >= (patience().outage_s if may_pass else patience().refusal_s):
            raise BucketError(problem)
        on_problem(problem)
        await asyncio.sleep(backoff.next_s())

    while True:
        try:
            if not (planned := await destination.plan()):
                return
            meter.skip(destination.total_bytes - destination.missing_bytes - meter.read().done_bytes)
            if (left := (destination.missing_bytes, len(destination.pending))) < least_left:
                least_left, failing_since = left, None
                backoff.reset()
                on_problem("")
            else:
                await pause(result.problem or "the store has not kept what it was sent", result.may_pass)
            result = await send(planned)
            destination.note(result)
        except (S3Error, StoreError) as error:
            result = ObjectsMoved(
                problem=str(error).rstrip("."), may_pass=getattr(error, "is_transient", True)
            )
            await pause(result.problem, result.may_pass)


async def send_from_home(context: Context, planned: list[Upload], meter: Meter) -> ObjectsMoved:
    """Raises BlobError if the home's copy is damaged."""
    requests = await in_thread(lambda: context.buckets.requests(uploads.PATIENCE_S))

    def send() -> ObjectsMoved:
        with contextlib.closing(requests):
            return uploads.send_objects(
                planned, lambda digest: str(context.blobs.path(digest)), requests, meter.advance, verify=True
            )

    try:
        return await in_thread(send)
    finally:
        requests.stop()
