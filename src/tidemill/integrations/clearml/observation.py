"""Puts ClearML's view and the controller's together, for the scaler of each queue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tidemill.integrations.clearml.fleet import WorkerJob
from tidemill.integrations.clearml.scaling import Phase
from tidemill.integrations.clearml.server import ClearmlServer, ListedWorker, Queue


@dataclass(frozen=True)
class Observation:
    workers: Mapping[str, ListedWorker]
    queues: Mapping[str, Queue]

    @classmethod
    def of(cls, server: ClearmlServer, queue_names: Sequence[str]) -> Observation:
        # In the other order, a task taken in between would seem both to wait and to keep its worker busy.
        workers = server.workers()
        return cls(workers, server.queues(queue_names))

    def tasks(self, queue: str) -> tuple[str, ...]:
        return self.queues[queue].tasks if queue in self.queues else ()

    def phase(self, job: WorkerJob, worker_id: str | None) -> Phase:
        if job.view.state == "queued":
            return Phase.BOOTING if job.node else Phase.WAITING
        listed = self.workers.get(worker_id or "")
        if listed and listed.is_busy:
            return Phase.BUSY
        if job.view.reason:  # a running job has one only when something is amiss
            return Phase.SILENT
        return Phase.IDLE if listed else Phase.STARTING

    def others_idle(self, queue: str, own_ids: set[str]) -> int:
        queue_id = self.queues[queue].id if queue in self.queues else None
        return sum(
            not worker.is_busy and queue_id in worker.queue_ids and worker_id not in own_ids
            for worker_id, worker in self.workers.items()
        )
