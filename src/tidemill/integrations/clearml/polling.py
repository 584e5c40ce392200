"""What both kinds of autoscaler do: poll ClearML as the only copy, and wait out its outages."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tidemill.client.client import Client
from tidemill.client.local_controller.starting import StoppedError
from tidemill.common.waiting import Backoff
from tidemill.config.home import Home
from tidemill.inputs.names import shown
from tidemill.integrations.clearml.credentials import SECRET_VARIABLES
from tidemill.integrations.clearml.observation import Observation
from tidemill.integrations.clearml.scaling import QueueScaler
from tidemill.integrations.clearml.server import ClearmlServer, CredentialsRefusedError, ServerError
from tidemill.integrations.clearml.worker_groups import (
    PoolOptions,
    WorkerGroup,
    fingerprint,
    worker_groups_of,
)
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import ConflictError, InputError, UnavailableError

LONGEST_POLL_S = 2.0
SHORTEST_POLL_S = 0.1
LONGEST_OUTAGE_POLL_S = 15.0


@dataclass(frozen=True)
class Event:
    event: str
    message: str
    queue: str | None = None
    resource: str | None = None
    job: str | None = None
    worker: str | None = None


def queue_key(prefix: str, queue: str) -> str:
    return fingerprint(prefix, queue)[:16]


def queue_lock(home: Home, key: str) -> Path:
    return home.path / f"clearml-{key}.lock"


class PollingLoop(ABC):
    def __init__(
        self,
        file: ClearmlFile,
        options: PoolOptions,
        server: ClearmlServer,
        client: Client,
        tell: Callable[[Event], None],
    ) -> None:
        self._file, self._options, self._server, self._tell = file, options, server, tell
        self._client = client
        client.connection.hidden_variables.update(SECRET_VARIABLES)
        self._groups: list[WorkerGroup] = []  # known once the controller has been asked
        self._scalers = {
            queue: QueueScaler(entries, file.max_idle_s, file.max_spin_up_s)
            for queue, entries in file.queues.items()
        }

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _step(self, observation: Observation) -> None: ...

    def _after_down(self) -> None:  # noqa: B027
        """Ends what the controller could not."""

    def run(self, stop: threading.Event | None = None) -> None:
        """Until `stop` is set, it is interrupted, or `tidemill down` raises StoppedError."""
        stop = stop or threading.Event()
        with self._exclusive_lock():
            self._connect()
            poll_s = min(max(self._file.polling_interval_s, SHORTEST_POLL_S), LONGEST_POLL_S)
            backoff, problem = Backoff(poll_s, LONGEST_OUTAGE_POLL_S), ""
            while not stop.is_set():
                try:
                    self._poll()
                except StoppedError:
                    self._after_down()
                    raise
                except UnavailableError as error:
                    if str(error) != problem:
                        self._tell(Event("outage", f"{error} Workers go on, and it is tried again."))
                    problem = str(error)
                else:
                    if problem:
                        self._tell(Event("recovered", "scaling again"))
                    problem = ""
                    backoff.reset()
                stop.wait(backoff.next_s())

    @contextmanager
    def _exclusive_lock(self) -> Iterator[None]:
        """Copies that reach one team server from different homes are not kept apart here."""
        home = self._client.connection.home.ensure()
        with ExitStack() as stack:
            for queue in self._scalers:
                path = queue_lock(home, queue_key(self._file.workers_prefix, queue))
                try:
                    stack.enter_context(FileLock(path, timeout=0))
                except Timeout:
                    raise ConflictError(
                        f"Another autoscaler already serves the queue {shown(queue)}. Stop it first."
                    ) from None
            yield

    def _connect(self) -> None:
        try:
            self._server.workers()
        except CredentialsRefusedError as error:
            raise InputError(str(error)) from None
        except ServerError:
            pass  # the loop reports it, and waits
        providers = {pool.name: pool.provider for pool in self._client.status().pools}
        self._groups = worker_groups_of(self._file, self._options, providers)
        self._prepare()
        self._client.connection = self._client.connection.follower()
        queues = ", ".join(self._scalers)
        self._tell(Event("watching", f"watching {queues} at {self._server.access.api_host}"))

    def _look(self) -> Observation:
        try:
            return Observation.of(self._server, list(self._scalers))
        except ServerError:
            self._client.status()  # notices a `down`
            raise

    def _poll(self) -> None:
        observation = self._look()
        self._step(observation)
        for queue in self._scalers:
            if queue not in observation.queues:
                self._server.create_queue(queue)
                self._tell(Event("queue-created", f"created the queue {queue}", queue))
