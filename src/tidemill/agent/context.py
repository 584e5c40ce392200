"""What all attempts on a node share."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import defaultdict

from tidemill.agent.attempts.journal import AttemptRecord, Journal
from tidemill.agent.attempts.unkillable import UnkillableAttempts
from tidemill.agent.builds.cache import BuildCache
from tidemill.agent.inputs.cache import InputCache
from tidemill.agent.layout import Layout, short_hash
from tidemill.agent.requests import Requests
from tidemill.agent.sharing.cutoff import Cutoff
from tidemill.agent.storage.node_storage import NodeStorage
from tidemill.agent.storage.short_paths import ShortPaths
from tidemill.agent.storage.workspaces import Workspaces
from tidemill.agent.system.process_table import PortableSystem
from tidemill.agent.system.process_trees import ProcessTree
from tidemill.agent.system.spawning import Spawner
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.progress import Meter
from tidemill.protocol.channel import Channel
from tidemill.protocol.progress_reports import reporting
from tidemill.protocol.wire import STREAMS, Configure

OOM_COUNT_FRESH_S = 1.0
BOOT_PROOF = "/run/tidemill/proof"  # which the bootstrap writes early in each boot


class CannotStartError(Exception):
    """The node lacks something that an attempt needs. Its text is for the user."""


class NodeContext:
    def __init__(self, layout: Layout, system: PortableSystem) -> None:
        self.layout = layout
        self.system = system
        self.spawner = Spawner(system)
        # The pool's setup and the node's own sessions; a later daemon finds them by the same mark.
        self.own_tree = ProcessTree(self.spawner, int(short_hash(layout.directory)[:14], 16))
        self.journal = Journal(layout.journal)
        self.storage = NodeStorage(layout)
        self.workspaces = Workspaces(layout)
        self.inputs = InputCache(layout.inputs, self.tell)
        self.short_paths = ShortPaths(layout)
        self.cutoff = Cutoff(self.spawner)
        self.unkillable = UnkillableAttempts()
        self.settings = Configure("", "", 0, "", False, None, 0.0, 0, 0)  # until a controller connects
        self.controller: Channel | None = None
        self.requests = Requests(lambda: self.controller)
        self.base_env = dict(os.environ)
        self.gpus: list[str] = []  # the node's devices, as CUDA names them
        self.locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by what is being set up
        self.builds = BuildCache(layout)
        self.container_engine: list[str] = []  # once one has been found
        self._oom_kills = 0
        self._oom_kills_read_at = -OOM_COUNT_FRESH_S

    @property
    def has_lease(self) -> bool:
        return self.settings.lease_s is not None

    @property
    def owns_machine(self) -> bool:
        return self.settings.owns_machine

    @property
    def is_controller_host(self) -> bool:
        return self.settings.is_controller_host

    @property
    def is_disposable(self) -> bool:
        """Whether Tidemill launched this machine, and so may change its system."""
        return self.owns_machine and os.path.exists(BOOT_PROOF)

    @property
    def own_folder(self) -> str:
        """Where the pool's setup and the node's own sessions start."""
        return self.layout.directory if self.is_controller_host else os.path.expanduser("~")

    @property
    def inputs_disk(self) -> str:
        """A folder on the disk that holds scratch space, and so the inputs."""
        return self.workspaces.scratch_root or self.layout.directory

    def is_short_of_disk(self) -> bool:
        try:
            return self.storage.is_short_of_space(self.workspaces.scratch_root)
        except FileNotFoundError:  # the node is being deleted
            return False

    def log_sizes(self, key: AttemptKey) -> list[int]:
        """Of stdout and stderr."""
        paths = [self.layout.log(key, stream) for stream in STREAMS]
        return [os.path.getsize(path) if os.path.exists(path) else 0 for path in paths]

    def tell(self, message: object, body: bytes = b"") -> None:
        """Dropped while no controller is there; the next one is told all that matters."""
        if self.controller:
            self.controller.post(message, body)

    def measuring(
        self, key: AttemptKey, direction: str, what: str, total_bytes: int = 0
    ) -> contextlib.AbstractContextManager[Meter]:
        """Goes around a transfer, whose progress becomes the job's reason. Enter it on the event loop."""
        return reporting(key, Meter(direction, what, total_bytes), self.tell)

    def record(self, key: AttemptKey, record: AttemptRecord) -> None:
        """If the disk is full even without the spare space, the journal's next sync says so."""
        try:
            self.journal.put(key, record)
        except OSError:
            self.storage.drop_spare_space()
            with contextlib.suppress(OSError):
                self.journal.put(key, record)

    def oom_kills(self, max_age_s: float = OOM_COUNT_FRESH_S) -> int:
        if time.monotonic() - self._oom_kills_read_at >= max_age_s:
            self._oom_kills, self._oom_kills_read_at = self.system.oom_kills(), time.monotonic()
        return self._oom_kills
