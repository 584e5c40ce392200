"""One ssh command on a host, which starts its agent and then carries all connections to it.

Needing nothing but a command, it works where forwarding is forbidden, and takes one session of a shared
connection.
"""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tidemill.links.archive import agent_archive
from tidemill.links.openssh.agent_scripts import WANTS_ARCHIVE, start_script
from tidemill.links.openssh.command import has_shared_connection
from tidemill.links.openssh.failures import SshTimeoutError
from tidemill.links.openssh.multiplexer import Multiplexer
from tidemill.links.openssh.remote_script import RemoteScript
from tidemill.links.transport import START_TIMEOUT_S
from tidemill.model.logins import HostTarget
from tidemill.protocol.channel import READ_BYTES, Reader, Writer


class HostTransport:
    def __init__(self, target: HostTarget) -> None:
        self._target = target
        self._remote: RemoteScript | None = None
        self._multiplexer: Multiplexer | None = None

    async def connect(self) -> None:
        try:
            remote = await self._start(may_share=True)
        except SshTimeoutError:
            if not await asyncio.to_thread(has_shared_connection, self._target.login):
                raise
            remote = await self._start(may_share=False)
        streams = await asyncio.open_unix_connection(sock=remote.stream.dup(), limit=READ_BYTES)
        self._multiplexer = Multiplexer(*streams)

    async def _start(self, *, may_share: bool) -> RemoteScript:
        self.close()
        self._remote = remote = RemoteScript(self._target.login)

        def start() -> None:
            archive = agent_archive()
            remote.start(start_script(self._target, archive), may_share=may_share)
            if remote.reply(START_TIMEOUT_S).word == WANTS_ARCHIVE:
                remote.send(archive.content, START_TIMEOUT_S)
                remote.reply(START_TIMEOUT_S)

        # A thread of its own, or a few silent hosts would take all of the loop's.
        thread = ThreadPoolExecutor(1)
        try:
            await asyncio.wrap_future(thread.submit(start))
        finally:
            thread.shutdown(wait=False)
        return remote

    async def open(self) -> tuple[Reader, Writer]:
        if self._multiplexer is None:
            raise ConnectionError("the SSH connection was closed")
        connection = self._multiplexer.open()
        return connection, connection

    def close(self) -> None:
        if self._multiplexer:
            self._multiplexer.close()
        if self._remote:
            self._remote.close()
        self._multiplexer = self._remote = None
