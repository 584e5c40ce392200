"""The loop for a script whose own methods start and end machines.

A machine is recorded before `spin_up_worker` is called, and forgotten only once `spin_down_worker` has
returned. Whatever ends its use leads to that call: idling, a crash, or never coming up.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from tidemill.client.client import Client
from tidemill.client.local_controller.starting import StoppedError
from tidemill.common.waiting import Backoff
from tidemill.config.units import describe_duration
from tidemill.integrations.clearml import fleet
from tidemill.integrations.clearml.automation.machines import Machine, MachineFiles, WorkerId
from tidemill.integrations.clearml.observation import Observation
from tidemill.integrations.clearml.polling import Event, PollingLoop
from tidemill.integrations.clearml.scaling import MAX_SILENCE_S, Phase, Worker
from tidemill.integrations.clearml.server import ClearmlServer, ServerError
from tidemill.integrations.clearml.worker import LEFT_CODE
from tidemill.integrations.clearml.worker_groups import PoolOptions
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import NotFoundError

FIRST_RETRY_S, LONGEST_RETRY_S = 2.0, 60.0
MAX_SPINNING_UP_S = 30.0  # in one step, so that idle machines are not kept waiting
# A task leaves its queue a moment before its worker says that it is busy.
LEAST_IDLE_S = 2.0
CONSOLE_LINES = 20
_WAS_IDLE = "was idle"


@dataclass(frozen=True)
class Methods:
    """The script's own, in one form for both generations of ClearML's classes."""

    spin_up: Callable[[str, str, str | None], str]  # of a resource, a queue and a task; gives an id or ""
    spin_down: Callable[[str], object]
    extra_allocations: Callable[[], Iterable[str | tuple[str, str]]]
    console_log: Callable[[str], str]


class _Tracked:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.phase, self.since = Phase.SILENT if machine.worker_id else Phase.STARTING, time.monotonic()
        self.has_failed = False
        self.next_try_at, self.retries = 0.0, Backoff(FIRST_RETRY_S, LONGEST_RETRY_S)

    @property
    def phase_s(self) -> float:
        return time.monotonic() - self.since


class MachineLoop(PollingLoop):
    def __init__(
        self,
        file: ClearmlFile,
        options: PoolOptions,
        server: ClearmlServer,
        client: Client,
        tell: Callable[[Event], None],
        methods: Methods,
    ) -> None:
        super().__init__(file, options, server, client, tell)
        self._methods = methods
        self._files = MachineFiles(client.connection.home, file.workers_prefix, file.queues)
        self._queue_of = {each.resource: queue for queue, entries in file.queues.items() for each in entries}
        self._tracked: list[_Tracked] = []
        self._departed: dict[str, float] = {}  # when each was spun down, by instance
        self._extras_due_at = 0.0
        self._stop = threading.Event()

    def run(self, stop: threading.Event | None = None) -> None:
        self._stop = stop or self._stop
        try:
            super().run(self._stop)
        finally:
            if outside := [str(each.machine) for each in self._tracked if not each.machine.job_id]:
                cure = "Start this script again to have them spun down, or end them by hand."
                self._tell(Event("left-running", f"these may still be running: {', '.join(outside)}. {cure}"))

    def _prepare(self) -> None:
        machines = self._files.load()
        self._tracked = [_Tracked(each) for each in machines if each.instance_id or not each.is_given_up]
        for machine in machines:
            if machine.is_given_up and not machine.instance_id:
                self._report("leaked", machine, "may still run from before. Look for it in your cloud")
                self._save(machine)

    def _after_down(self) -> None:
        for tracked in list(self._tracked):
            self._spin_down(tracked, "is ended by `tidemill down`")

    def _look(self) -> Observation:
        try:
            return super()._look()
        except ServerError:
            for tracked in self._tracked:  # an outage says nothing against a worker
                if tracked.phase is not Phase.IDLE and not tracked.has_failed:
                    tracked.since = time.monotonic()
            raise

    def _step(self, observation: Observation) -> None:
        known = [each.machine.job_id for each in self._tracked if each.machine.job_id]
        jobs = {job.view.id: job for job in fleet.worker_jobs(self._client, self._groups, known)}
        self._match_jobs(jobs)
        self._match_workers(observation)
        for tracked in list(self._tracked):
            self._observe(tracked, observation)
            why = self._why_to_end(tracked, jobs.get(tracked.machine.job_id), observation)
            if why and time.monotonic() >= tracked.next_try_at:
                self._spin_down(tracked, why)
        deadline = time.monotonic() + MAX_SPINNING_UP_S
        refused = set()
        for resource, task_id in [*self._extra_allocations(), *self._needed(observation)]:
            is_wanted = resource not in refused and not self._stop.is_set() and time.monotonic() < deadline
            if is_wanted and not self._spin_up(resource, task_id):
                refused.add(resource)

    # Which machines there are

    def _match_jobs(self, jobs: Mapping[str, fleet.WorkerJob]) -> None:
        known = {each.machine.job_id for each in self._tracked}
        for job_id, job in jobs.items():
            if job_id not in known and job.is_live:
                if job.instance_id:
                    machine = self._machine(job.group.resource.name, job.instance_id)
                    machine.job_id = job_id
                    self._save(machine)
                elif not job.node:  # left over from a call that was cut short
                    self._client.cancel(job_id)

    def _match_workers(self, observation: Observation) -> None:
        now = time.monotonic()
        self._departed = {each: at for each, at in self._departed.items() if now - at < MAX_SILENCE_S}
        known = {each.machine.worker_id for each in self._tracked}
        by_instance = {each.machine.instance_id: each.machine for each in self._tracked}
        for worker_id in sorted(observation.workers.keys() - known):
            instance_id = worker_id.rpartition(":")[2]
            if instance_id in self._departed:  # its agent reported once more as the machine went down
                self._unregister(worker_id)
                continue
            machine = by_instance.get(instance_id) if instance_id else None
            if machine is None and (parts := self._own_id(worker_id)):
                machine = self._machine(parts.name, parts.cloud_id)
            if machine and not machine.worker_id:
                machine.worker_id = worker_id
                self._save(machine)

    def _own_id(self, worker_id: str) -> WorkerId | None:
        with suppress(ValueError):
            parts = WorkerId(worker_id)
            if parts.prefix == self._file.workers_prefix and parts.name in self._queue_of:
                return parts
        return None

    def _machine(self, resource: str, instance_id: str) -> Machine:
        """The one of that id; else the oldest that is still awaited and could be it; else a new record."""
        own = [each.machine for each in self._tracked if each.machine.resource == resource]
        same = [each for each in own if instance_id and each.instance_id == instance_id]
        awaited = [each for each in own if not each.worker_id and not (each.instance_id and instance_id)]
        if found := [*same, *awaited]:
            found[0].instance_id = found[0].instance_id or instance_id
            return found[0]
        machine = Machine(self._queue_of[resource], resource, instance_id)
        self._tracked.append(_Tracked(machine))
        self._report("adopted", machine, "was found running, and is adopted")
        return machine

    def _observe(self, tracked: _Tracked, observation: Observation) -> None:
        machine = tracked.machine
        if listed := observation.workers.get(machine.worker_id):
            phase, tracked.has_failed = Phase.BUSY if listed.is_busy else Phase.IDLE, False
        else:
            phase = Phase.SILENT if machine.worker_id else Phase.STARTING
        if phase is not tracked.phase:
            tracked.phase, tracked.since = phase, time.monotonic()
            self._report(phase.value, machine, f"is {phase.value}")
        elif phase is Phase.IDLE and observation.tasks(machine.queue):
            tracked.next_try_at = max(tracked.next_try_at, time.monotonic() + LEAST_IDLE_S)

    # Ending them

    def _why_to_end(self, tracked: _Tracked, job: fleet.WorkerJob | None, observation: Observation) -> str:
        machine = tracked.machine
        if machine.job_id:
            if why := self._why_job_is_over(tracked, job):
                return why
            if job and job.view.state == "running":  # it keeps its own deadlines
                return ""
        if tracked.phase is Phase.STARTING and tracked.phase_s > self._file.max_spin_up_s:
            return self._failed(tracked, "did not register within max_spin_up_time_min")
        if tracked.phase is Phase.SILENT and tracked.phase_s > MAX_SILENCE_S:
            return self._failed(tracked, "has lost its agent")
        is_overdue = tracked.phase_s > max(self._file.max_idle_s, LEAST_IDLE_S)
        if tracked.phase is Phase.IDLE and is_overdue and not observation.tasks(machine.queue):
            latest = self._look()  # earlier calls of this step may have taken minutes
            listed = latest.workers.get(machine.worker_id)
            if listed and not listed.is_busy and not latest.tasks(machine.queue):
                return _WAS_IDLE
        return ""

    def _why_job_is_over(self, tracked: _Tracked, job: fleet.WorkerJob | None) -> str:
        machine = tracked.machine
        if job is None or job.view.state == "cancelled":
            return "was cancelled"
        if job.view.state == "failed":
            return self._failed(tracked, f"failed: {fleet.why_failed(self._client, job.view)}")
        if job.is_live and job.instance_id != machine.instance_id:
            return "was lost" if machine.worker_id else self._failed(tracked, "did not come up")
        is_unlisted = job.view.state == "running" and tracked.phase in (Phase.STARTING, Phase.SILENT)
        has_left = is_unlisted and fleet.last_message(self._client, job.view.id).endswith(LEFT_CODE)
        if not job.is_live or has_left:
            self._scalers[machine.queue].worked(machine.resource, machine.key)
            return _WAS_IDLE
        return ""

    def _failed(self, tracked: _Tracked, why: str) -> str:
        machine = tracked.machine
        if not tracked.has_failed:
            tracked.has_failed = True
            rest = ""
            if machine.resource in self._queue_of:
                rest_s = self._scalers[machine.queue].failed(machine.resource, machine.key, time.monotonic())
                rest = f". The resource rests for {describe_duration(round(rest_s))}"
            self._report("failed", machine, f"{why}{rest}{self._console_of(machine)}")
        return "has failed"

    def _console_of(self, machine: Machine) -> str:
        with suppress(Exception):  # it only adds to the report
            if machine.instance_id and not machine.job_id:
                lines = self._methods.console_log(machine.instance_id).splitlines()[-CONSOLE_LINES:]
                return "".join(f"\n    {line}" for line in lines)
        return ""

    def _spin_down(self, tracked: _Tracked, why: str) -> None:
        machine = tracked.machine
        if not machine.instance_id:
            tracked.next_try_at = time.monotonic() + max(self._file.max_spin_up_s, LONGEST_RETRY_S)
            cure = "Look for it in your cloud, and end it. It counts against its cap until a restart"
            self._report("leaked", machine, f"{why}, and cannot be spun down without an id. {cure}")
            machine.is_given_up = True
            self._save(machine)
            return
        try:
            self._methods.spin_down(machine.instance_id)
        except Exception as error:
            fate = "Tidemill terminates it" if machine.job_id else "It may still run, and is tried again"
            self._report("failed", machine, f"{why}, but spin_down_worker raised {error!r}. {fate}")
            if not machine.job_id:
                tracked.next_try_at = time.monotonic() + tracked.retries.next_s()
                return
        else:
            self._report("left", machine, f"{why}, and is spun down")
        if machine.job_id:  # else a machine that the script ended by itself would be replaced
            with suppress(StoppedError, NotFoundError):
                self._client.cancel(machine.job_id)
        self._tracked.remove(tracked)
        self._departed[machine.instance_id] = time.monotonic()
        if machine.worker_id:
            self._unregister(machine.worker_id)
        self._save(machine)

    def _unregister(self, worker_id: str) -> None:
        with suppress(ServerError):  # ClearML drops a silent worker by itself, after ten minutes
            self._server.unregister(worker_id)

    # Starting them

    def _needed(self, observation: Observation) -> list[tuple[str, None]]:
        own_ids = {each.machine.worker_id for each in self._tracked}
        own_ids |= {each for each in observation.workers if each.rpartition(":")[2] in self._departed}
        needed: list[tuple[str, None]] = []
        for queue, scaler in self._scalers.items():
            workers = [
                Worker(each.machine.key, each.machine.resource, each.phase, self._counted_s(each))
                for each in self._tracked
                if self._queue_of.get(each.machine.resource) == queue
            ]
            others_idle = observation.others_idle(queue, own_ids)
            decision = scaler.decide(observation.tasks(queue), workers, others_idle, time.monotonic())
            needed += [(resource, None) for resource in decision.start.elements()]
        return needed

    @staticmethod
    def _counted_s(tracked: _Tracked) -> float:
        """A machine that has failed takes no task, but fills a place until it is gone."""
        return math.inf if tracked.has_failed else tracked.phase_s

    def _extra_allocations(self) -> list[tuple[str, str | None]]:
        if time.monotonic() < self._extras_due_at:
            return []
        self._extras_due_at = time.monotonic() + self._file.polling_interval_s
        try:
            return [
                (each, None) if isinstance(each, str) else (WorkerId(each[0]).name, each[1])
                for each in self._methods.extra_allocations()
            ]
        except Exception as error:
            self._tell(Event("failed", f"extra_allocations raised {error!r}"))
            return []

    def _spin_up(self, resource: str, task_id: str | None) -> bool:
        queue = self._queue_of.get(resource)
        present = sum(each.machine.resource == resource for each in self._tracked)
        if queue is None or present >= self._scalers[queue].caps[resource]:
            self._tell(Event("capped", f"no queue has room for another {resource}, so none is spun up"))
            return False
        tracked = _Tracked(machine := Machine(queue, resource))
        self._tracked.append(tracked)
        self._save(machine)
        try:
            machine.instance_id = self._methods.spin_up(resource, queue, task_id)
        except Exception as error:
            self._tracked.remove(tracked)
            self._save(machine)
            pause_s = max(self._file.polling_interval_s, FIRST_RETRY_S)
            self._scalers[queue].refused(resource, pause_s, time.monotonic())
            self._tell(
                Event(
                    "failed",
                    f"{queue}: spin_up_worker raised {error!r} for {resource}, which rests for "
                    f"{describe_duration(round(pause_s))}. If it had launched a machine, that is adopted "
                    "once its worker registers; if none does, end it by hand",
                    queue,
                    resource,
                )
            )
            return False
        tracked.since = time.monotonic()
        self._departed.pop(machine.instance_id, None)  # a stopped machine may be started again
        self._save(machine)
        self._report("started", machine, "is started")
        return True

    def _save(self, changed: Machine) -> None:
        self._files.save((each.machine for each in self._tracked), changed.queue)

    def _report(self, event: str, machine: Machine, what: str) -> None:
        ids = machine.job_id or None, machine.worker_id or None
        self._tell(Event(event, f"{machine.queue}: {machine} {what}", machine.queue, machine.resource, *ids))
