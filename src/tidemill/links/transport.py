"""A way to open connections to one agent, and the way for an agent on this machine."""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from typing import Protocol

from tidemill.common.filesystem import write_atomically
from tidemill.links.archive import PYTHON_OPTIONS, agent_archive
from tidemill.protocol.channel import READ_BYTES, Reader, Writer, connect_to_agent
from tidemill.protocol.wire import is_inherited

START_TIMEOUT_S = 60.0
SHOWN_OUTPUT_CHARACTERS = 4000


class UnusableNodeError(Exception):
    """The node answers, but will never run a job."""


class SessionRefusedError(ConnectionError):
    """The agent answers, but the attempt is not running there."""


class Transport(Protocol):
    async def connect(self) -> None:
        """Returns once an agent listens, having started one if need be."""

    async def open(self) -> tuple[Reader, Writer]: ...

    def close(self) -> None:
        """Also ends what was opened."""


class LocalTransport:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._writers: list[asyncio.StreamWriter] = []

    async def connect(self) -> None:
        await asyncio.to_thread(self._ensure_agent)

    def _ensure_agent(self) -> None:
        try:
            connect_to_agent(self._directory).close()
        except (FileNotFoundError, ConnectionRefusedError):
            self._start_agent()

    def _start_agent(self) -> None:
        archive = agent_archive()
        path = self._directory / archive.name
        if not path.exists():
            write_atomically(path, archive.content)
        try:
            starter = subprocess.run(
                [sys.executable, *PYTHON_OPTIONS, path, "start", self._directory],
                env={name: value for name, value in os.environ.items() if is_inherited(name)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
                timeout=START_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise ConnectionError("the agent did not start in time") from None
        if starter.returncode:
            output = starter.stderr.decode(errors="replace").strip()[-SHOWN_OUTPUT_CHARACTERS:]
            raise ConnectionError(f"the agent did not start: {output}")

    async def open(self) -> tuple[Reader, Writer]:
        connection = await asyncio.to_thread(connect_to_agent, self._directory)
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=READ_BYTES)
        self._writers = [*(other for other in self._writers if not other.is_closing()), writer]
        return reader, writer

    def close(self) -> None:
        for writer in self._writers:
            writer.transport.abort()
        self._writers = []
