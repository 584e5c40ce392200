"""What the controller needs of a link to a node's agent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tidemill.common.attempt_key import AttemptKey
from tidemill.links.room_waits import RoomWait
from tidemill.protocol.messages import Checkpointed, Ended, Hello, ScaleWanted, SpotNotice


class Stream(Protocol):
    async def read(self, max_bytes: int) -> bytes:
        """Empty at the end."""

    async def write(self, data: bytes) -> None:
        """Waits while the other side is slow."""

    def close(self) -> None: ...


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


@dataclass(frozen=True)
class NodeSettings:
    node_id: str
    capacity_memory_bytes: int  # what jobs may use together
    setup: str = ""  # the pool's; runs once on the node, before any job
    is_spot: bool = False
    lease_s: float | None = None  # None on a local node, which never powers anything off
    hold_results_s: float = 0.0
    max_log_bytes: int = 10 << 30  # for each stream of a rank
    max_output_bytes: int = 100 << 30
    epoch: int = 0
    controller_id: str = ""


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

    def log_grew(self, key: AttemptKey) -> None: ...

    def ended(self, message: Ended) -> None:
        """Only once every log byte and every blob that it names is checked and synced in the home."""

    def checkpointed(self, message: Checkpointed) -> None:
        """Likewise."""

    def waits_for_room(self, wait: RoomWait) -> None: ...

    def scale_wanted(self, message: ScaleWanted) -> None: ...

    def spot_notice(self, message: SpotNotice) -> None: ...
