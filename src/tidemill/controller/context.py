"""What the controller's parts share."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tidemill.config.home import Home
from tidemill.config.settings import Config
from tidemill.controller.home.identity import Identity
from tidemill.controller.job_waiters import Signals
from tidemill.controller.views.cost_estimates import CostEstimates
from tidemill.core.events import Event
from tidemill.core.queries import Queries
from tidemill.core.step import Core
from tidemill.files.blobs import BlobStore
from tidemill.links.space import HomeSpace
from tidemill.model.jobs import AttemptKey
from tidemill.store.store import Store

log = logging.getLogger(__name__)


class RecordedCheckpoint(NamedTuple):
    key: AttemptKey
    manifest: str
    at: float


@dataclass
class Context:
    home: Home
    identity: Identity
    config: Config
    store: Store
    blobs: BlobStore
    core: Core
    post: Callable[[Event], None]  # for the next step
    job_changes: Signals = field(default_factory=Signals)  # by the id of a job or an array
    log_changes: Signals = field(default_factory=Signals)  # by job id; also fired when the job changes
    problems: dict[str, str] = field(default_factory=dict)  # warnings for `status`, by their source
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    blobs_pruned_at: float = 0.0
    prunings: int = 0  # under way
    recorded_checkpoints: list[RecordedCheckpoint] = field(default_factory=list)  # oldest first
    space: HomeSpace = field(init=False)
    estimates: CostEstimates = field(init=False)

    def __post_init__(self) -> None:
        self.space = HomeSpace(self.blobs.directory)
        self.estimates = CostEstimates(self.store.database)

    @property
    def queries(self) -> Queries:
        """Do not keep it across an await: a failed commit replaces the core."""
        return self.core.queries

    @contextlib.contextmanager
    def pruning(self) -> Iterator[None]:
        """Goes around any deleting of blobs, so that transfers which overlap it are checked afterwards."""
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
