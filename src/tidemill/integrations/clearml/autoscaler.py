"""The loop: look at ClearML and the controller, then start the workers that are missing.

It never stops a running worker. Each one leaves by itself between two tasks: see `worker.idle_exit`.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tidemill.client.client import Client
from tidemill.client.following import LIVE_STATES
from tidemill.config.units import describe_duration
from tidemill.integrations.clearml import fleet, launching
from tidemill.integrations.clearml.credentials import ClearmlAccess
from tidemill.integrations.clearml.observation import Observation
from tidemill.integrations.clearml.polling import Event, PollingLoop
from tidemill.integrations.clearml.scaling import Phase, Worker
from tidemill.integrations.clearml.server import ClearmlServer, ServerError
from tidemill.integrations.clearml.worker_groups import PoolOptions, WorkerGroup, fingerprint
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import InputError

KEY_LIFE_S = 600  # pruned history must not bring an old key back
MAX_STARTS_AT_ONCE = 50  # of one group; the rest follow a poll later


@dataclass
class _TrackedWorker:
    phase: Phase
    since: float
    worker_id: str | None = None
    has_stalled: bool = False


class Autoscaler(PollingLoop):
    def __init__(
        self,
        file: ClearmlFile,
        options: PoolOptions,
        server: ClearmlServer,
        client: Client,
        tell: Callable[[Event], None],
        worker_access: ClearmlAccess | None = None,
    ) -> None:
        super().__init__(file, options, server, client, tell)
        self._worker_access = worker_access or server.access
        self._seen: dict[str, _TrackedWorker] = {}  # by job
        self._departed: set[str] = set()  # ids that ClearML may still list

    def _prepare(self) -> None:
        for group in () if self._options.pool else self._groups:
            self._client.register_pool(group.pool, group.pool_settings)

    def _step(self, observation: Observation) -> None:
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
            self._failed(group, view.id, fleet.why_failed(self._client, view), now)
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
        secrets = launching.worker_secrets(self._file, self._worker_access, self._server.token)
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
