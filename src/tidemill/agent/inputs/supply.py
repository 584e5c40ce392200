"""Gets an attempt its inputs: it waits for room, and until the cache holds them all, intact."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable

from tidemill.agent.context import NodeContext
from tidemill.agent.inputs.cache import CachedInput, fingerprint_of
from tidemill.agent.inputs.errors import InputFailedError
from tidemill.agent.inputs.fetching import Fetch
from tidemill.agent.storage.node_storage import reserve_bytes
from tidemill.common.formatting import describe_bytes
from tidemill.common.outcome import Outcome
from tidemill.common.progress import DOWNLOAD
from tidemill.files.disk import free_and_total_bytes
from tidemill.protocol.inputs import LOCAL, PinnedInput
from tidemill.protocol.messages import Start
from tidemill.protocol.wire import WaitsForRoom

POLL_S = 0.2
# Deleting takes time, so a disk counts as full for good only when nobody has used it for this long.
SETTLE_S = 4.0


class InputSupply:
    """The node's fetches. `has_attempts` says whether jobs run whose end may free some disk."""

    def __init__(
        self, context: NodeContext, has_attempts: Callable[[], bool], is_new: Callable[[], bool]
    ) -> None:
        self._context, self._cache = context, context.inputs
        self._has_attempts, self._is_node_new = has_attempts, is_new
        self._fetches: dict[CachedInput, Fetch] = {}

    async def get(self, start: Start, held: dict[str, CachedInput], say: Callable[[str], None]) -> None:
        """Fills `held`, by id. Whatever happens, the caller must `leave` each entry in it."""
        pins = {pin.id: pin for pin in start.inputs.values()}
        for pin in pins.values():
            if not await self._is_intact(pin):
                say(f"this node's copy of {pin.source} was changed, so it is fetched again")
        await self._until_room(start, pins)
        with contextlib.ExitStack() as waiting:
            fetches = []
            for pin in pins.values():
                entry = held[pin.id] = self._cache.entries.get(pin.id) or self._begin(pin, start)
                entry.users += 1
                if fetch := self._fetches.get(entry):
                    fetch.waiters.append(start.key)
                    waiting.callback(fetch.leave, start.key)
                    fetches.append(fetch)
            if fetches:
                await self._wait_for(start, fetches)

    async def _is_intact(self, pin: PinnedInput) -> bool:
        entry = self._cache.entries.get(pin.id)
        if entry is None or entry.fingerprint is None:
            return True
        entry.users += 1
        try:
            is_intact = await asyncio.to_thread(fingerprint_of, entry.content) == entry.fingerprint
            if not is_intact:
                self._cache.drop(entry)
        finally:
            self._cache.leave(entry)
        return is_intact

    def _begin(self, pin: PinnedInput, start: Start) -> CachedInput:
        entry = self._cache.add(pin.id, pin.disk_bytes)
        variables = {**self._context.base_env, **start.inherited}
        self._fetches[entry] = fetch = Fetch(self._context, entry, pin, variables)
        fetch.task.add_done_callback(lambda _: self._fetches.pop(entry))
        return entry

    async def _wait_for(self, start: Start, fetches: list[Fetch]) -> None:
        while running := [fetch.task for fetch in fetches if fetch.is_receiving and not fetch.task.done()]:
            await asyncio.wait(running, timeout=POLL_S)
        shown_bytes = _done_bytes(fetches)
        total_bytes = sum(fetch.pin.size_bytes for fetch in fetches)
        with self._context.measuring(start.key, DOWNLOAD, "inputs", total_bytes) as meter:
            meter.skip(shown_bytes)
            while running := [fetch.task for fetch in fetches if not fetch.task.done()]:
                await asyncio.wait(running, timeout=POLL_S, return_when=asyncio.FIRST_COMPLETED)
                _raise_any_failure(start, fetches)
                done_bytes = _done_bytes(fetches)
                meter.advance(done_bytes - shown_bytes)
                shown_bytes = done_bytes
        _raise_any_failure(start, fetches)

    async def _until_room(self, start: Start, pins: dict[str, PinnedInput]) -> None:
        """It holds nothing meanwhile, so two attempts never wait for each other."""
        cache, context, told, busy_at = self._cache, self._context, None, time.monotonic()
        while need_bytes := sum(pin.disk_bytes for pin in pins.values() if pin.id not in cache.entries):
            limit_bytes = context.settings.capacity_disk_bytes or float("inf")
            if cache.total_bytes + need_bytes > limit_bytes and await cache.free_some(pins):
                continue
            free_bytes, need_bytes = self._free_bytes(), need_bytes + self._blob_bytes(pins.values())
            if need_bytes <= free_bytes:
                break
            if await cache.free_some(pins):
                continue
            context.workspaces.drop_spares(is_room_wanted=True)
            context.storage.is_room_wanted = True
            if cache.is_in_use or self._has_attempts():
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at > SETTLE_S:
                raise self._refusal(need_bytes, max(free_bytes, 0))
            if told is not context.controller:
                told = context.controller
                context.tell(WaitsForRoom(start.key, need_bytes))
            await asyncio.sleep(POLL_S)
        if told:
            context.tell(WaitsForRoom(start.key, 0))

    def _free_bytes(self) -> int:
        disk = self._context.inputs_disk
        promised_bytes = sum(e.disk_bytes - _done_bytes([f]) for e, f in self._fetches.items())
        return free_and_total_bytes(disk)[0] - reserve_bytes(disk) - promised_bytes

    def _blob_bytes(self, pins: Iterable[PinnedInput]) -> int:
        """What the link is about to send of local inputs to the cache's disk."""
        context = self._context
        if context.is_controller_host or context.workspaces.scratch_root:
            return 0
        return sum(pin.disk_bytes for pin in pins if pin.kind == LOCAL and pin.id not in self._cache.entries)

    def _refusal(self, need_bytes: int, free_bytes: int) -> InputFailedError:
        detail = f"its inputs need {describe_bytes(need_bytes)}, and {describe_bytes(free_bytes)} is free"
        if self._is_node_new():
            return InputFailedError(f"{detail}; give the pool a larger disk", Outcome.OUT_OF_DISK)
        return InputFailedError(detail, Outcome.NODE_FULL)


def _done_bytes(fetches: list[Fetch]) -> int:
    return sum(fetch.meter.read().done_bytes for fetch in fetches)


def _raise_any_failure(start: Start, fetches: list[Fetch]) -> None:
    for fetch in fetches:
        error = fetch.task.result() if fetch.task.done() else None
        if isinstance(error, InputFailedError):
            path = next(path for path, pin in start.inputs.items() if pin.id == fetch.pin.id)
            raise InputFailedError(f"its input {path} could not be fetched: {error}", error.outcome)
        if error:
            raise error
