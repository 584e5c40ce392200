"""All that passes between a controller and an agent during one control connection."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from tidemill.common.attempt_key import AttemptKey
from tidemill.common.outcome import Outcome
from tidemill.files.blobs import BlobStore
from tidemill.links.blob_transfers import BlobTransfers, UndeliverableError, UnfinishedBlobs
from tidemill.links.bucket_transfers import BucketRoute, BucketTransfers, Collected
from tidemill.links.interface import LinkListener
from tidemill.links.log_mirror import LogMirror
from tidemill.links.room_waits import RoomWait, RoomWaits
from tidemill.links.space import HomeSpace, NoRoomError
from tidemill.links.transport import Transport, UnusableNodeError
from tidemill.model.disks import DiskWaitKind
from tidemill.protocol import wire
from tidemill.protocol.channel import Channel
from tidemill.protocol.inputs import FilesSent, InputsCached, SendFiles
from tidemill.protocol.messages import (
    Checkpointed,
    Ended,
    GpuReport,
    Hello,
    KeepEnded,
    Order,
    Release,
    ScaleWanted,
    SpotNotice,
    Start,
    Stop,
    Transferring,
)
from tidemill.protocol.signing import Sign, Signed, SigningError
from tidemill.protocol.silence import PING_EVERY_S, ping_every_s
from tidemill.protocol.start_sequence import StartSequence
from tidemill.protocol.usage import UsageReport

# Counted in pings, so that time in which the controller was asleep or busy is not held against the node.
MAX_PINGS_UNANSWERED = 4
TRANSFER_STALL_S = 600.0


class RetiredError(Exception):
    """The agent has exited to make way for this controller's own."""


class ControlConnection:
    def __init__(
        self,
        blobs: BlobStore,
        logs_dir: Path,
        listener: LinkListener,
        space: HomeSpace,
        unfinished: UnfinishedBlobs,
        route: BucketRoute | None,
        transport: Transport,
    ) -> None:
        self._transport = transport
        self._listener = listener
        self._waits = RoomWaits(space, listener.waits_for_room)
        self._unfinished = unfinished
        open_blobs = functools.partial(self._open, wire.BLOBS, TRANSFER_STALL_S)
        self._buckets = BucketTransfers(route, open_blobs)
        self._transfers = BlobTransfers(
            blobs, open_blobs, space, listener.transferring, unfinished, self._buckets
        )
        self._mirror = LogMirror(
            logs_dir, lambda: self._open(wire.LOGS, TRANSFER_STALL_S), listener.log_grew, self._waits
        )
        self._control: Channel | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._pings_unanswered = 0
        self._starting: dict[AttemptKey, asyncio.Task[None]] = {}  # whose files are on their way
        self._starts = StartSequence()
        self._sending_files: dict[SendFiles, asyncio.Task[None]] = {}  # of inputs, which the agent asks for
        self._newest_checkpoints: dict[AttemptKey, Checkpointed] = {}
        self._fetching_checkpoints: dict[AttemptKey, asyncio.Task[None]] = {}
        self.is_ready = False

    async def _open(self, purpose: str, stall_s: float | None) -> Channel:
        channel = Channel(*await self._transport.open(), stall_s, self._on_progress)
        channel.post(wire.Open(purpose))
        return channel

    async def run(self, configure: wire.Configure) -> None:
        """Only ever ends by raising what ended it."""
        self._control = control = await self._open(wire.CONTROL, None)
        control.post(configure)
        try:
            self._spawn(self._listen(control))
            self._spawn(self._keep_alive(control, configure.lease_s or configure.lost_after_s))
            self._spawn(self._mirror.run())
            raise await self._failure
        finally:
            self.close()

    def close(self) -> None:
        self.is_ready = False
        for task in self._tasks:
            task.cancel()
        if self._control:
            self._control.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)

    def _on_progress(self) -> None:
        """On a slow network, a transfer that moves may be all that is heard of the agent."""
        self._pings_unanswered = 0

    async def _keep_alive(self, control: Channel, renewed_s: float | None) -> None:
        interval_s = PING_EVERY_S if renewed_s is None else ping_every_s(renewed_s)
        while self._pings_unanswered * interval_s < MAX_PINGS_UNANSWERED * PING_EVERY_S:
            self._pings_unanswered += 1
            control.post(wire.Ping())
            await asyncio.sleep(interval_s)
        raise ConnectionError(f"its agent has not answered for {MAX_PINGS_UNANSWERED * PING_EVERY_S:g}s")

    async def _listen(self, control: Channel) -> None:
        while True:
            self._on_message(*await control.receive())

    def _on_message(self, message: object, body: bytes) -> None:
        if isinstance(message, wire.Finished):
            self._on_finished(message, body)
        elif isinstance(message, wire.LogsGrew):
            if not self._listener.ran_elsewhere(message.key):
                self._mirror.want(message.key, message.stdout_bytes, message.stderr_bytes)
        elif isinstance(message, UsageReport):
            self._listener.usage_reported(message)
        elif isinstance(message, Checkpointed):
            self._on_checkpointed(message)
        elif isinstance(message, wire.WaitsForRoom):
            self._on_start_wait(message.key, message.size_bytes)
        elif isinstance(message, Sign):
            self._spawn(self._sign(message))
        elif isinstance(message, Transferring):
            self._listener.transferring(message)
        elif isinstance(message, SendFiles):
            self._sending_files[message] = self._spawn(self._send_files(message))
        elif isinstance(message, KeepEnded):
            self._listener.keep_ended(message)
        elif isinstance(message, ScaleWanted):
            self._listener.scale_wanted(message)
        else:
            self._on_node_message(message)

    def _on_node_message(self, message: object) -> None:
        """One that is about no attempt."""
        if isinstance(message, Hello):
            self.is_ready = True
            self._renew(message.stamp_s)
            self._listener.ready(message)
        elif isinstance(message, wire.Pong):
            self._renew(message.stamp_s)
        elif isinstance(message, GpuReport):
            self._listener.gpus_reported(message)
        elif isinstance(message, wire.Preparing):
            self._listener.preparing()
        elif isinstance(message, InputsCached):
            self._listener.inputs_cached(message)
        elif isinstance(message, SpotNotice):
            self._listener.spot_notice(message)
        elif isinstance(message, wire.SetupFailed):
            raise UnusableNodeError(message.detail)
        elif isinstance(message, wire.Superseded):
            self._listener.superseded()
        elif isinstance(message, wire.Retiring):
            raise RetiredError

    async def _sign(self, message: Sign) -> None:
        try:
            self._post(Signed(message.number, await self._listener.sign(message)))
        except SigningError as error:
            self._post(Signed(message.number, problem=str(error), may_pass=error.may_pass))

    def _renew(self, stamp_s: float | None) -> None:
        if stamp_s is not None:
            self._post(wire.Renew(stamp_s))

    async def _send_files(self, message: SendFiles) -> None:
        key = message.key
        try:
            await self._transfers.upload(
                key, "inputs", [message.manifest], functools.partial(self._on_start_wait, key)
            )
            self._post(FilesSent(message.number))
        except UndeliverableError as error:
            self._post(FilesSent(message.number, str(error), error.outcome))
        self._sending_files.pop(message, None)

    def _stop_sending_files(self, key: AttemptKey) -> None:
        for message in [each for each in self._sending_files if each.key == key]:
            self._sending_files.pop(message).cancel()
            self._post(FilesSent(message.number, outcome=Outcome.STOPPED))

    def _on_start_wait(self, key: AttemptKey, size_bytes: int) -> None:
        self._listener.waits_for_room(RoomWait(key, DiskWaitKind.START if size_bytes else None, size_bytes))

    def send(self, message: Start | Order) -> None:
        if not self.is_ready:
            return
        if isinstance(message, Start):
            self._start(message)
            return
        if isinstance(message, Stop):
            if not message.to_resume:
                self._waits.note_stopped(message.key)
            self._stop_sending_files(message.key)
            if starting := self._starting.pop(message.key, None):
                starting.cancel()
        elif isinstance(message, Release):
            self._waits.forget(message.key)
            if digests := self._unfinished.give_up(message.key):
                self._spawn(self._transfers.abandon(digests))
        self._post(message)

    def _post(self, message: object) -> None:
        if self._control:
            self._control.post(message)

    def _start(self, start: Start) -> None:
        lacking = [name for name in start.manifests() if not self._transfers.node_has(name)]
        if not lacking:
            self._post_start(start)
        elif start.key not in self._starting:
            self._starting[start.key] = self._spawn(self._upload_and_start(start, lacking))

    def _post_start(self, start: Start) -> None:
        try:
            self._post(self._starts.shorten(start))
            self._starts.last = start
        except ValueError as error:
            self._post(wire.Abort(start.key, Outcome.ERROR, f"it could not be sent to its node: {error}"))

    async def _upload_and_start(self, start: Start, manifests: list[str]) -> None:
        try:
            what = "snapshot" if manifests == [start.snapshot] else "files"
            on_wait = functools.partial(self._on_start_wait, start.key)
            await self._transfers.upload(start.key, what, manifests, on_wait)
            self._post_start(start)
        except UndeliverableError as error:
            self._post(wire.Abort(start.key, error.outcome, str(error)))
        self._starting.pop(start.key, None)

    def _on_checkpointed(self, message: Checkpointed) -> None:
        self._newest_checkpoints[message.key] = message
        if message.key not in self._fetching_checkpoints:
            self._fetching_checkpoints[message.key] = self._spawn(self._fetch_checkpoints(message.key))

    async def _fetch_checkpoints(self, key: AttemptKey) -> None:
        while message := self._newest_checkpoints.pop(key, None):
            try:
                await self._download(key, message.manifest, None, lambda: key in self._newest_checkpoints)
            except (UndeliverableError, NoRoomError):
                continue  # a newer one has replaced it on the node, or its rank was stopped
            self._listener.checkpointed(message)
        del self._fetching_checkpoints[key]

    async def _download(
        self, key: AttemptKey, manifest: str, ended: Ended | None, is_outdated: Callable[[], bool] = bool
    ) -> Collected:
        """The outputs of `ended`, or else a checkpoint. What no bucket has confirmed comes to the home."""
        download = functools.partial(
            self._transfers.download, key, "outputs" if ended else "checkpoint", manifest
        )
        collected = Collected()
        if self._buckets.collects(key, ended):
            await self._waits.transfer(key, functools.partial(download, None), is_outdated)
            collected = await self._buckets.collect(key, manifest, ended)
        await self._waits.transfer(key, functools.partial(download, collected.stored), is_outdated)
        return collected

    def _on_finished(self, finished: wire.Finished, inline_logs: bytes) -> None:
        ended = finished.ended
        self._waits.note_ended(ended.key)
        has_files = finished.stdout_bytes or finished.stderr_bytes or ended.outputs or ended.checkpoint
        is_awaited = has_files or ended.key in self._fetching_checkpoints
        if is_awaited and not self._listener.ran_elsewhere(ended.key):
            self._spawn(self._collect(finished, inline_logs))
        else:
            self._listener.ended(ended)

    async def _collect(self, finished: wire.Finished, inline_logs: bytes) -> None:
        received_at = time.monotonic()
        ended = finished.ended
        if fetching := self._fetching_checkpoints.get(ended.key):
            await fetching
        if ended.checkpoint:
            try:
                await self._download(ended.key, ended.checkpoint, None)
            except (UndeliverableError, NoRoomError) as error:
                problem = f"its last checkpoint was lost on the node: {error}"
                ended = _with_note(ended, problem, checkpoint="", checkpoint_problem=problem)
        if ended.outputs:
            ended = await self._collect_outputs(ended)
        log_sizes = finished.stdout_bytes, finished.stderr_bytes
        if any(log_sizes):
            try:
                await self._mirror.complete(finished, inline_logs)
            except NoRoomError as error:
                ended = _with_note(ended, f"the end of its log was lost on the node: {error}")
                log_sizes = 0, 0
        ended = dataclasses.replace(ended, age_s=ended.age_s + time.monotonic() - received_at)
        self._listener.ended(ended, log_sizes=log_sizes)

    async def _collect_outputs(self, ended: Ended) -> Ended:
        has_succeeded = ended.outcome == Outcome.EXITED and ended.exit_code == 0
        failure = Outcome.ERROR if has_succeeded else ended.outcome
        try:
            collected = await self._download(ended.key, ended.outputs, ended)
        except (UndeliverableError, NoRoomError) as error:
            problem = f"its outputs were lost on the node: {error}"
            return _with_note(ended, problem, outputs="", outcome=failure, result_problem=problem)
        if collected.problem:
            ended = _with_note(
                ended, f"{collected.problem}; `tidemill fetch` brings them all", outcome=failure
            )
        return _with_note(ended, collected.note)


def _with_note(ended: Ended, note: str, **changes: Any) -> Ended:
    return dataclasses.replace(ended, detail="; ".join(filter(None, [ended.detail, note])), **changes)
