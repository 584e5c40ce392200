"""The loop: look at ClearML and the controller, then start the workers that are missing.

It never stops a running worker. Each one leaves by itself between two tasks: see `worker.idle_exit`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from filelock import FileLock, Timeout

from tidemill.client.client import Client
from tidemill.client.following import LIVE_STATES
from tidemill.client.local_controller.starting import StoppedError
from tidemill.common.waiting import Backoff
from tidemill.config.units import describe_duration
from tidemill.inputs.names import shown
from tidemill.integrations.clearml import fleet, launching
from tidemill.integrations.clearml.credentials import SECRET_VARIABLES
from tidemill.integrations.clearml.observation import Observation
from tidemill.integrations.clearml.scaling import Phase, QueueScaler, Worker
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
KEY_LIFE_S = 600  # pruned history must not bring an old key back
MAX_STARTS_AT_ONCE = 50  # of one group; the rest follow a poll later


@dataclass(frozen=True)
class Event:
    event: str
    message: str
    queue: str | None = None
    resource: str | None = None
    job: str | None = None
    worker: str | None = None


@dataclass
class _TrackedWorker:
    phase: Phase
    since: float
    worker_id: str | None = None
    has_stalled: bool = False


class Autoscaler:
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
        self._seen: dict[str, _TrackedWorker] = {}  # by job
        self._departed: set[str] = set()  # ids that ClearML may still list

    def run(self) -> NoReturn:
        """Until it is interrupted, or `tidemill down` raises StoppedError."""
        with self._exclusive_lock():
            self._prepare()
            poll_s = min(max(self._file.polling_interval_s, SHORTEST_POLL_S), LONGEST_POLL_S)
            backoff, problem = Backoff(poll_s, LONGEST_OUTAGE_POLL_S), ""
            while True:
                try:
                    self._step()
                except StoppedError:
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
                backoff.sleep()

    @contextmanager
    def _exclusive_lock(self) -> Iterator[None]:
        """Copies that reach one team server from different homes are kept apart by `_start`."""
        home = self._client.connection.home.ensure()
        with ExitStack() as stack:
            for queue in self._scalers:
                path = home.path / f"clearml-{fingerprint(self._file.workers_prefix, queue)[:16]}.lock"
                try:
                    stack.enter_context(FileLock(path, timeout=0))
                except Timeout:
                    raise ConflictError(
                        f"Another `tidemill clearml` already serves the queue {shown(queue)}. Stop it first."
                    ) from None
            yield

    def _prepare(self) -> None:
        try:
            self._server.workers()
        except CredentialsRefusedError as error:
            raise InputError(str(error)) from None
        except ServerError:
            pass  # the loop reports it, and waits
        pools = self._client.status().pools if self._options.pool else []
        providers = {pool.name: pool.provider for pool in pools}
        self._groups = worker_groups_of(self._file, self._options, providers)
        for group in () if self._options.pool else self._groups:
            self._client.register_pool(group.pool, group.pool_settings)
        self._client.connection = self._client.connection.follower()
        queues = ", ".join(self._scalers)
        self._tell(Event("watching", f"watching {queues} at {self._server.access.api_host}"))

    def _step(self) -> None:
        try:
            observation = Observation.of(self._server, list(self._scalers))
        except ServerError:
            self._client.status()  # notices a `down`
            raise
        jobs = fleet.worker_jobs(self._client, self._groups, self._seen)
        now = time.monotonic()
        self._seen = {job.view.id: self._seen[job.view.id] for job in jobs if job.view.id in self._seen}
        workers: dict[str, list[Worker]] = {queue: [] for queue in self._scalers}
        for job in jobs:
            if not job.is_live:
                self._ended(job, now)
            elif worker := self._observe(job, observation, now):
                workers[job.group.queue].append(worker)
        live_ids = {seen.worker_id for seen in self._seen.values() if seen.worker_id}
        decisions = {
            queue: scaler.decide(
                observation.tasks(queue),
                workers[queue],
                observation.others_idle(queue, live_ids | self._departed),
                now,
            )
            for queue, scaler in self._scalers.items()
        }
        # At once, while it is still true that these jobs do not run.
        if unneeded := [worker.job_id for decision in decisions.values() for worker in decision.cancel]:
            self._client.cancel(*unneeded)
        for group in self._groups:
            if count := decisions[group.queue].start[group.resource.name]:
                self._start(group, min(count, MAX_STARTS_AT_ONCE))
        self._unregister_departed(observation, live_ids)
        for queue in self._scalers:
            if queue not in observation.queues:
                self._server.create_queue(queue)
                self._tell(Event("queue-created", f"created the queue {queue}", queue))

    def _observe(self, job: fleet.WorkerJob, observation: Observation, now: float) -> Worker | None:
        seen = self._seen.setdefault(job.view.id, _TrackedWorker(Phase.WAITING, now))
        worker_id = job.worker_id
        if seen.worker_id and job.view.state == "queued" and worker_id != seen.worker_id:
            self._departed.add(seen.worker_id)  # its machine was lost
            seen.worker_id = None
        seen.worker_id = worker_id or seen.worker_id
        if (phase := observation.phase(job, seen.worker_id)) is not seen.phase:
            seen.phase, seen.since = phase, now
            self._report(phase.value, job.group, job.view.id, f"is {phase.value}")
        worker = Worker(job.view.id, job.group.resource.name, phase, now - seen.since, job.view.attempts > 0)
        if worker.is_stalled and not seen.has_stalled:
            seen.has_stalled = True
            self._report("stalled", job.group, job.view.id, f"gets no machine: {job.view.reason}")
        if phase is Phase.BOOTING and worker.phase_s > self._file.max_spin_up_s:
            self._client.cancel(job.view.id)
            self._failed(
                job.group, job.view.id, "its machine did not come up within max_spin_up_time_min", now
            )
            del self._seen[job.view.id]
            return None
        return worker

    def _ended(self, job: fleet.WorkerJob, now: float) -> None:
        view, group = job.view, job.group
        if view.state == "failed":
            self._failed(group, view.id, f"{view.reason} (see `tidemill logs {view.id}`)", now)
        elif view.state == "succeeded":
            self._scalers[group.queue].worked(group.resource.name, view.id)
            self._report("left", group, view.id, "was idle, and has left")
        else:
            self._report("cancelled", group, view.id, "was cancelled")
        if worker_id := self._seen.pop(view.id).worker_id if view.id in self._seen else None:
            self._departed.add(worker_id)

    def _failed(self, group: WorkerGroup, job_id: str | None, why: str, now: float) -> None:
        rest = describe_duration(round(self._scalers[group.queue].failed(group.resource.name, job_id, now)))
        self._report("failed", group, job_id, f"failed: {why.rstrip('.')}. The resource rests for {rest}")

    def _start(self, group: WorkerGroup, count: int) -> None:
        newest = fleet.newest_job(self._client, group)
        if newest and newest.state in LIVE_STATES and newest.id not in self._seen:
            return  # another copy has just acted
        # Copies that saw the same jobs send the same key, and the controller takes it once.
        key = fingerprint(group.job_name, newest.id if newest else "", str(time.time() // KEY_LIFE_S))
        secrets = launching.worker_secrets(self._file, self._server)
        try:
            job_ids = launching.submit(self._client.connection, group.spec, secrets, count, key)
        except InputError as error:
            self._failed(group, None, str(error), time.monotonic())
            return
        for job_id in job_ids:
            self._seen.setdefault(job_id, _TrackedWorker(Phase.WAITING, time.monotonic()))
            self._report("started", group, job_id, "is started")

    def _unregister_departed(self, observation: Observation, live_ids: set[str]) -> None:
        """Unregisters only workers that were seen to be ours: another autoscaler may share the prefix."""
        self._departed = (self._departed - live_ids) & observation.workers.keys()
        for worker_id in sorted(self._departed):
            with suppress(ServerError):  # ClearML drops a silent worker by itself, after ten minutes
                self._server.unregister(worker_id)

    def _report(self, event: str, group: WorkerGroup, job_id: str | None, what: str) -> None:
        seen = self._seen.get(job_id or "")
        message = f"{group.queue}: {f'job {job_id}' if job_id else 'a worker'} ({group.resource.name}) {what}"
        self._tell(
            Event(event, message, group.queue, group.resource.name, job_id, seen.worker_id if seen else None)
        )
