"""What the controller needs of a link to a node's agent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tidemill.common.attempt_key import AttemptKey
from tidemill.links.room_waits import RoomWait
from tidemill.protocol.channel import Reader, Writer
from tidemill.protocol.inputs import InputsCached
from tidemill.protocol.messages import (
    Checkpointed,
    Ended,
    GpuReport,
    Hello,
    KeepEnded,
    ScaleWanted,
    SpotNotice,
    Transferring,
)
from tidemill.protocol.signing import Sign
from tidemill.protocol.usage import UsageReport


class Stream:
    """A session's bytes, to and from the agent."""

    def __init__(self, reader: Reader, writer: Writer) -> None:
        self.read = reader.read  # empty at the end
        self.close = writer.close
        self._writer = writer

    async def write(self, data: bytes) -> None:
        """Waits while the other side is slow."""
        self._writer.write(data)
        await self._writer.drain()


@dataclass(frozen=True)
class LocalTarget:
    directory: Path  # the agent's own


@dataclass(frozen=True)
class SshTarget:
    address: str
    port: int
    user: str
    client_key: Path
    pinned_key_file: Path  # this instance's host key, written at first contact and demanded ever after
    # First contact needs a host key that the console shows, or, while it shows none, this proof on the node.
    console_host_keys: Callable[[], Awaitable[list[str]]]
    proof: str


class LinkListener(Protocol):
    """Called on the event loop."""

    def preparing(self) -> None: ...

    def ready(self, hello: Hello) -> None:
        """On every connection, once the bootstrap and the pool's setup have succeeded."""

    def failed(self, detail: str) -> None:
        """The bootstrap or the pool's setup failed; `detail` ends with its last output."""

    def superseded(self) -> None:
        """The agent serves another controller with this home's keys."""

    def lost(self, detail: str) -> None: ...

    def ran_elsewhere(self, key: AttemptKey) -> bool:
        """Whether the home has this attempt on another node, having forgotten its start on this one."""

    def log_grew(self, key: AttemptKey) -> None: ...

    def ended(self, message: Ended, *, log_sizes: tuple[int, int] = (0, 0)) -> None:
        """Only once every log byte and every blob that it names is checked and synced in the home."""

    def checkpointed(self, message: Checkpointed) -> None:
        """Likewise."""

    def waits_for_room(self, wait: RoomWait) -> None: ...

    def transferring(self, message: Transferring) -> None: ...

    def usage_reported(self, message: UsageReport) -> None: ...

    def gpus_reported(self, message: GpuReport) -> None: ...

    def keep_ended(self, message: KeepEnded) -> None: ...

    def scale_wanted(self, message: ScaleWanted) -> None: ...

    def spot_notice(self, message: SpotNotice) -> None: ...

    def inputs_cached(self, message: InputsCached) -> None: ...

    async def sign(self, message: Sign) -> list[str]:
        """An address for each request. Raises SigningError."""
