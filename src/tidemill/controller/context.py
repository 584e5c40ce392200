"""What the controller's parts share."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tidemill.config.home import Home
from tidemill.config.rented_machine import RentedMachine, this_machine
from tidemill.config.settings import Config
from tidemill.controller.agents.transfer_progress import TransferProgress
from tidemill.controller.buckets.access import BucketAccess
from tidemill.controller.estimated_nodes import EstimatedNodes
from tidemill.controller.home.identity import HomeIdentity
from tidemill.controller.job_waiters import JobWaiters
from tidemill.core.events import Event
from tidemill.core.queries import Queries
from tidemill.core.step import Core
from tidemill.files.blobs import BlobStore
from tidemill.links.space import HomeSpace
from tidemill.model.jobs import AttemptKey
from tidemill.model.nodes import NodeRecord
from tidemill.store.store import Store

log = logging.getLogger(__name__)


class RecordedCheckpoint(NamedTuple):
    key: AttemptKey
    manifest: str
    at: float


@dataclass
class Context:
    home: Home
    identity: HomeIdentity
    config: Config
    store: Store
    blobs: BlobStore
    core: Core
    post: Callable[[Event], None]  # for the next step
    job_changes: JobWaiters = field(default_factory=JobWaiters)  # by the id of a job or an array
    log_changes: JobWaiters = field(default_factory=JobWaiters)  # by job id; also fired when the job changes
    problems: dict[str, str] = field(default_factory=dict)  # warnings for `status`, by their source
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    blobs_pruned_at: float = 0.0
    prunings: int = 0  # under way
    recorded_checkpoints: list[RecordedCheckpoint] = field(default_factory=list)  # oldest first
    transfers: TransferProgress = field(default_factory=TransferProgress)
    space: HomeSpace = field(init=False)
    buckets: BucketAccess = field(init=False)
    machine: RentedMachine | None = field(init=False)  # that this controller runs on
    _estimated_nodes: EstimatedNodes = field(default_factory=EstimatedNodes)

    def __post_init__(self) -> None:
        self.space = HomeSpace(self.blobs.directory)
        self.machine = this_machine(self.identity.home_id)
        self.blobs.drop_unfinished()
        self.buckets = BucketAccess(lambda: self.config)

    @property
    def queries(self) -> Queries:
        """Do not keep it across an await: a failed commit replaces the core."""
        return self.core.queries

    def former_estimated_nodes(self) -> Collection[NodeRecord]:
        return self._estimated_nodes.read(self.store.database, self.queries)

    @contextlib.contextmanager
    def pruning(self) -> Iterator[None]:
        """Goes around any deleting of blobs, so that transfers which overlap it are checked afterwards."""
        self.store.database.sync()  # or a power cut could bring back a job that needs them
        self.prunings += 1
        self.blobs_pruned_at = float("inf")
        try:
            yield
        finally:
            self.prunings -= 1
            self.blobs_pruned_at = float("inf") if self.prunings else time.time()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Work on behalf of the present core, which is dropped with it."""
        task = asyncio.get_running_loop().create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("A background task failed.", exc_info=task.exception())
