"""Decides which workers one queue needs. It does no I/O, and is given the time."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tidemill.integrations.importers.clearml_file import QueueEntry

# A worker that has had no machine for this long is held up: sold out, over a quota or over the budget.
STALLED_AFTER_S = 5.0
SKIP_STALLED_S = 180.0
# How long a resource is paused after each round of failed workers. The last pause repeats.
FAILURE_PAUSES_S = (5.0, 60.0, 600.0, 3600.0, 6 * 3600.0)
# An agent polls every 5 s, so an idle one that is not ours gets this long to take a new task.
WAIT_FOR_OTHERS_S = 8.0
# A task leaves its queue a moment before its worker says that it is busy.
LEAST_QUIET_S = 10.0
MAX_SILENCE_S = 120.0


class Phase(enum.Enum):
    WAITING = "waiting"  # for a machine
    BOOTING = "booting"
    STARTING = "starting"  # its job runs, and ClearML does not list it
    IDLE = "idle"
    BUSY = "busy"
    SILENT = "silent"  # it has no task, and its node does not answer or its job is being stopped


@dataclass(frozen=True)
class Worker:
    job_id: str
    resource: str
    phase: Phase
    phase_s: float = 0.0  # how long it has been seen in that phase
    is_rerun: bool = False  # its earlier machine was lost

    @property
    def is_stalled(self) -> bool:
        return self.phase is Phase.WAITING and self.phase_s >= STALLED_AFTER_S


@dataclass
class Decision:
    start: Counter[str] = field(default_factory=Counter)  # by resource
    cancel: list[Worker] = field(default_factory=list)  # never one whose job runs: it might have a task


@dataclass
class _Health:
    failed_rounds: int = 0
    paused_until: float = -math.inf
    skipped_until: float = -math.inf
    earlier_jobs: set[str] = field(default_factory=set)  # from before the last failure: they prove nothing


class QueueScaler:
    def __init__(self, entries: Sequence[QueueEntry], max_idle_s: float, max_spin_up_s: float) -> None:
        self.caps: dict[str, int] = {}
        for entry in entries:
            self.caps[entry.resource] = self.caps.get(entry.resource, 0) + entry.cap
        self._max_idle_s, self._max_spin_up_s = max_idle_s, max_spin_up_s
        self._health = {resource: _Health() for resource in self.caps}
        self._first_seen: dict[str, float] = {}  # by task
        self._needed_at: float | None = None
        self._workers: Sequence[Worker] = ()

    def failed(self, resource: str, job_id: str | None, now: float) -> float:
        """Returns how long the resource is paused. Workers that were started together fail as one round."""
        health = self._health[resource]
        if job_id not in health.earlier_jobs:
            health.paused_until = now + FAILURE_PAUSES_S[min(health.failed_rounds, len(FAILURE_PAUSES_S) - 1)]
            health.skipped_until = now + SKIP_STALLED_S
            health.failed_rounds += 1
            health.earlier_jobs = {worker.job_id for worker in self._workers}
        return max(0.0, health.paused_until - now)

    def refused(self, resource: str, pause_s: float, now: float) -> None:
        """No machine could be had. That costs nothing, so the pause does not grow."""
        health = self._health[resource]
        health.paused_until = max(health.paused_until, now + pause_s)
        health.skipped_until = now + SKIP_STALLED_S

    def worked(self, resource: str, job_id: str) -> None:
        health = self._health[resource]
        if health.failed_rounds and job_id not in health.earlier_jobs:
            self._health[resource] = _Health()

    def decide(
        self, tasks: Sequence[str], workers: Sequence[Worker], others_idle: int, now: float
    ) -> Decision:
        self._observe(tasks, workers, now)
        fresh = sum(now - seen < WAIT_FOR_OTHERS_S for seen in self._first_seen.values())
        need = len(tasks) - min(fresh, others_idle) - sum(map(self._will_take_a_task, workers))
        decision = Decision()
        clear = [resource for resource, health in self._health.items() if now >= health.skipped_until]
        need = self._fill(decision, clear, need, now)
        # Where nothing better is left, a stalled job stays: the controller goes on trying for it.
        stalled = [worker for worker in workers if worker.is_stalled]
        decision.cancel += stalled[max(need, 0) :]
        rest = [resource for resource in self.caps if resource not in clear]
        self._fill(decision, rest, need - len(stalled), now)
        decision.cancel += self._unwanted(now)[: max(-need, 0)]
        return decision

    def _observe(self, tasks: Sequence[str], workers: Sequence[Worker], now: float) -> None:
        self._workers = workers
        self._first_seen = {task: self._first_seen.get(task, now) for task in tasks}
        if tasks or self._needed_at is None:
            self._needed_at = now
        for worker in workers:
            if worker.phase is Phase.BUSY:
                self.worked(worker.resource, worker.job_id)
            elif worker.is_stalled:
                self._health[worker.resource].skipped_until = now + SKIP_STALLED_S

    def _will_take_a_task(self, worker: Worker) -> bool:
        if worker.phase is Phase.STARTING:  # one that never started has ended itself by then
            return worker.phase_s <= self._max_spin_up_s
        if worker.phase is Phase.SILENT:
            return worker.phase_s <= MAX_SILENCE_S
        return worker.phase is not Phase.BUSY and not worker.is_stalled

    def _fill(self, decision: Decision, resources: Sequence[str], need: int, now: float) -> int:
        """Returns the need that is left."""
        for resource in resources:
            if (count := min(need, self._room(resource, now))) > 0:
                decision.start[resource] = count
                need -= count
        return need

    def _room(self, resource: str, now: float) -> int:
        health = self._health[resource]
        own = [worker for worker in self._workers if worker.resource == resource]
        room = self.caps[resource] - len(own)
        if now < health.paused_until:
            return 0
        if not health.failed_rounds:
            return room
        is_trying = any(worker.job_id not in health.earlier_jobs for worker in own)
        return 0 if is_trying else min(room, 1)

    def _unwanted(self, now: float) -> list[Worker]:
        """What may go in a surplus, the newest first. A boot is given as long as an idle worker."""
        is_quiet = now - (self._needed_at or 0.0) > max(self._max_idle_s, LEAST_QUIET_S)
        return [
            worker
            for worker in reversed(self._workers)
            if (worker.phase is Phase.WAITING and not worker.is_stalled)
            or (worker.phase is Phase.BOOTING and (is_quiet or worker.is_rerun))
        ]
