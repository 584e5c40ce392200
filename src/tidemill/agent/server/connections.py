"""Answers connections. The first frame of each says what it is for."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import os
import time
from collections.abc import Callable

from tidemill.agent.attempts.attempt_table import AttemptTable
from tidemill.agent.server.fencing import ControllerFence
from tidemill.agent.server.session_host import KeptHost, SessionHost
from tidemill.agent.server.transfers import serve_blobs, serve_logs
from tidemill.agent.sharing.clock import since_boot_s
from tidemill.agent.sharing.forgotten_nodes import end_forgotten_nodes
from tidemill.agent.sharing.logout import is_safe_from_logout
from tidemill.agent.system import lease, pool_setup
from tidemill.agent.system.readiness import Readiness, get_ready
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.timeouts import within
from tidemill.protocol import wire
from tidemill.protocol.channel import Channel, RefusedError, expect, read_one
from tidemill.protocol.framing import encode
from tidemill.protocol.inputs import FilesSent
from tidemill.protocol.messages import (
    PROTOCOL_VERSION,
    START_FIELDS,
    CheckGpus,
    Funding,
    Hello,
    NewLimits,
    NewTimeout,
    Release,
    Start,
    Stop,
)
from tidemill.protocol.signing import Signed
from tidemill.protocol.start_sequence import NextStart, StartSequence

OPEN_TIMEOUT_S = 60.0
# Longer than any pause of a live controller's, so that one that has vanished is let go.
STALL_S = 600.0

_log = logging.getLogger(__name__)


class AgentServer:
    def __init__(self, table: AttemptTable, code: str, warning: str, shut_down: Callable[[], None]) -> None:
        self._table = table
        self._context = table.context
        self._code = code
        self._warning = warning
        self._shut_down = shut_down
        self._lease = lease.Lease()
        self._fence = ControllerFence(table.context.layout)
        self._control: Channel | None = None  # the latest, which may still wait for its Hello
        self._readying: asyncio.Task[Readiness] | None = None
        self._is_setting_up = False
        self._spot_watch: asyncio.Task[None] | None = None  # the loop alone would not keep it alive
        self._hosts: dict[AttemptKey | None, SessionHost] = {}
        self.heard_at = time.monotonic()

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            opening = expect(await within(read_one(reader), OPEN_TIMEOUT_S), wire.Open)
            if opening.purpose == wire.CONTROL:
                await self._serve_control(Channel(reader, writer))
            elif opening.purpose == wire.BLOBS:
                await serve_blobs(self._context, self._table.disk, Channel(reader, writer, STALL_S))
            elif opening.purpose == wire.LOGS:
                await serve_logs(self._context, Channel(reader, writer))
            elif opening.purpose == wire.SESSION and opening.at_once and opening.key:
                await self._serve_watcher(opening.key, reader, writer)
            elif opening.purpose == wire.SESSION:
                await self._serve_session(opening.key, reader, writer)
            else:
                writer.write(encode(wire.Refused(f"this agent does not serve {opening.purpose!r:.40}")))
        except (ConnectionError, asyncio.TimeoutError, RefusedError):
            pass
        except Exception:
            _log.exception("a connection failed")
        finally:
            writer.close()

    async def _serve_control(self, channel: Channel) -> None:
        settings = expect((await channel.receive()).message, wire.Configure)
        if not await self._fence.admits(settings, lambda: self.heard_at if self._control else None):
            await channel.send(wire.Superseded())
            return
        self.drop_controller()
        self._control = channel
        self._context.settings = settings
        self._context.cutoff.limit(settings.lost_after_s)
        self._note_contact()
        hello_task = None if self._retire_if_outdated() else asyncio.create_task(self._send_hello(channel))
        starts = StartSequence()
        try:
            while True:
                message = (await channel.receive()).message
                if self._control is not channel:
                    return
                if isinstance(message, (Start, NextStart)):
                    message = starts.expand(message)
                self._handle_message(message, channel)
        finally:
            if hello_task:
                hello_task.cancel()
            if self._control is channel:
                self.drop_controller()

    def drop_controller(self) -> None:
        if self._control:
            self._control.close()
        self._control = self._context.controller = None

    def _handle_message(self, message: object, channel: Channel) -> None:  # noqa: C901
        if isinstance(message, Start):
            if self._context.cutoff.has_passed:  # it is refused, and a renewal must come ahead of its rerun
                channel.post(wire.Pong(self._stamp_s()))
            self._table.start(message)
        elif isinstance(message, Release):
            self._table.release(message.key, keeps=message.keeps)
            self._hosts.pop(message.key, None)
            self._retire_if_outdated()
        elif isinstance(message, Stop):
            self._table.stop(message.key, is_given_up=message.is_given_up)
        elif isinstance(message, Funding):
            self._table.fund(message)
        elif isinstance(message, NewTimeout):
            self._table.set_timeout(message.key, message.timeout_s)
        elif isinstance(message, NewLimits):
            self._context.settings = dataclasses.replace(self._context.settings, **vars(message))
        elif isinstance(message, wire.Abort):
            self._table.end_unstarted(message.key, message.outcome, message.detail)
        elif isinstance(message, (Signed, FilesSent)):
            self._context.requests.answer(message.number, message)
        elif isinstance(message, wire.Ping):
            self._note_contact()
            channel.post(wire.Pong(self._stamp_s()))
        elif isinstance(message, wire.Renew):
            self._table.end_if_cut_off()
            self._context.cutoff.renew(message.stamp_s, self._context.settings.lost_after_s)
        elif isinstance(message, CheckGpus):
            self._table.host.answer(message)

    def _stamp_s(self) -> float | None:
        """Not before the Hello, until which the controller counts this node as silent."""
        return since_boot_s() if self._context.settings.is_shared and self._context.controller else None

    def _note_contact(self) -> None:
        self.heard_at = time.monotonic()
        self.renew_lease()

    def renew_lease(self) -> None:
        if self._context.settings.lease_s is not None:
            self._lease.renew(self._context.settings.lease_s)

    def _retire_if_outdated(self) -> bool:
        is_busy = self._table.records or self._table.kept or self._is_setting_up
        if self._context.settings.code == self._code or is_busy:
            return False
        self._retire()
        return True

    def _retire(self) -> None:
        if self._control:
            self._control.post(wire.Retiring())
        self.drop_controller()
        self._shut_down()

    async def _send_hello(self, channel: Channel) -> None:
        self._readying = self._readying or asyncio.create_task(self._get_ready())
        if not self._readying.done() and await pool_setup.is_due(self._context):
            channel.post(wire.Preparing())
        readiness = await asyncio.shield(self._readying)
        if failure := readiness.failure or await end_forgotten_nodes(self._context):
            channel.post(wire.SetupFailed(failure))
        elif readiness.needs_new_login:
            self._retire()
        elif self._control is channel:
            context = self._context
            context.controller = channel
            memory_bytes = context.system.total_memory_bytes()
            records = self._table.records
            hello = Hello(
                PROTOCOL_VERSION,
                memory_bytes,
                len(context.gpus),
                list(records),
                problem=readiness.problem,
                ended_ages_s=[time.time() - r.ended_at if r.ended_at else None for r in records.values()],
                power_off_ages_s=lease.power_off_ages_s() if context.has_lease else [],
                start_fields=START_FIELDS,
                kept=list(self._table.kept),
                lost_after_s=context.settings.lost_after_s,
                warning=self._warning if self._warning and not is_safe_from_logout() else "",
                stamp_s=self._stamp_s(),
            )
            channel.post(hello)
            self._table.report_all()
            context.inputs.announce()

    async def _get_ready(self) -> Readiness:
        self._is_setting_up = True
        try:
            if self._context.owns_machine:
                self._take_over_machine()
            self._context.inputs.open()
            return await get_ready(self._context)
        except (OSError, ValueError) as error:
            return Readiness(failure=f"the node could not be set up: {error}")
        finally:
            self._is_setting_up = False

    def _take_over_machine(self) -> None:
        context = self._context
        context.spawner.may_sudo = True
        if os.access(lease.INSTANCE_STORE, os.W_OK):
            context.workspaces.scratch_root = f"{lease.INSTANCE_STORE}/tmp"  # short, as it holds sockets
            os.makedirs(context.workspaces.scratch_root, exist_ok=True)
            context.workspaces.clear(context.workspaces.scratch_root)
            context.inputs.folder = f"{lease.INSTANCE_STORE}/inputs"
        if context.settings.is_spot and (endpoint := lease.metadata_endpoint()):
            self._spot_watch = asyncio.create_task(self._watch_spot(endpoint))

    async def _watch_spot(self, endpoint: str) -> None:
        self._table.interrupt(await lease.wait_for_spot_notice(endpoint))

    async def _serve_watcher(
        self, key: AttemptKey, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        from tidemill.agent.debugging.watchers import serve_watcher

        if attempt := self._table.attempts.get(key):
            writer.write(encode(wire.Done()))
            await serve_watcher(attempt, reader, writer)
        else:
            writer.write(encode(wire.Refused(f"job {key.job_id} is not running on this node")))

    async def _serve_session(
        self, key: AttemptKey | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        from tidemill.agent.sessions import serve  # here, as most agents never serve a session

        if key and (kept := self._table.kept.get(key)):
            await kept.is_ready.wait()
            in_use = {gpu for each in self._table.attempts.values() for gpu in each.start.gpu_devices}
            host = KeptHost(kept, has_lost_gpus=not in_use.isdisjoint(kept.execution.start.gpu_devices))
            writer.write(encode(wire.Done()))
            await serve(host, reader, writer)
            return
        attempt = self._table.attempts.get(key) if key else None
        if attempt:
            await attempt.settled.wait()
        if key and (attempt is None or attempt.outcome):
            writer.write(encode(wire.Refused(f"job {key.job_id} is not running on this node")))
            return
        if key not in self._hosts:
            self._hosts[key] = SessionHost(self._context, attempt)
        self._hosts[key].touch()
        writer.write(encode(wire.Done()))
        await serve(self._hosts[key], reader, writer)
