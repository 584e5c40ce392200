"""Gets a job's machines: launches them, finds them again or starts them, within bounded times."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from tidemill.client.client import Client
from tidemill.client.following import poll
from tidemill.cluster.errors import ClusterError, LaunchError, UsageError
from tidemill.cluster.held_machines import LONGEST_PAUSE_S, HeldMachines, has_reason, is_live, polling
from tidemill.cluster.pools import choose_pool, rented_pools, shared_pools
from tidemill.cluster.progress import report
from tidemill.cluster.settings import Settings
from tidemill.config.jobs.parsing import parse_options
from tidemill.config.units import describe_duration
from tidemill.model.errors import ConflictError, InputError, UnavailableError
from tidemill.model.reasons import Why
from tidemill.model.resources import MILLI
from tidemill.schema.views import HoldView, JobView

LAUNCH_TIMEOUT_S = 90.0  # for machines to be found at all
REFUSAL_TIMEOUT_S = 5.0  # once they have been refused
MAX_SUBMISSIONS = 3
_REFUSALS = (
    *(Why.SOLD_OUT, Why.AWAITS_PAUSED_POOL, Why.QUOTA, Why.HOURLY_BUDGET, Why.CANNOT_HOLD, Why.START_DELAYED),
)
# Any setup brings a Python environment, and so the `pip` that a stock Ubuntu lacks.
_PYTHON_SETUP = "true"


class Launcher(HeldMachines):
    """Held machines, with the settings that the script asks of them. Safe to share between threads."""

    def __init__(
        self, client: Client, user: str, job_name: str, settings: Settings, launch: Mapping[str, Any]
    ) -> None:
        super().__init__(client, user, job_name)
        self.settings, self.launch = settings, launch
        self.job_id = ""
        self.count = 0
        self._is_new = False  # this script is launching its machines, so they hold nobody's files
        self.was_attached = False  # an earlier script started it, and its commands may still run
        self._lock = threading.RLock()

    def acquire(self, count: int, *, any_count: bool = False) -> HoldView:
        """Finds, resumes or submits it, and returns once every rank has a machine."""
        with self._lock:
            for _ in range(MAX_SUBMISSIONS):
                view = self._view_once_stopped()
                has_machines = bool(self.cloud_nodes(view))
                if view and (is_live(view) or has_machines):
                    self._check(view, view.job.ranks if any_count else count)
                    count = view.job.ranks
                self.count = count
                if view and is_live(view):
                    self._attach(view)
                elif not self._submit(view if has_machines else None):
                    continue
                if view := self._wait_for(_has_machines):
                    return view
            raise LaunchError(f"{self.job_name} keeps being stopped. See `tidemill show {self.job_name}`.")

    def wait_until_running(self, rank: int) -> HoldView:
        with self._lock:
            for _ in range(MAX_SUBMISSIONS):
                view = self.view()
                if not (view and view.job.id == self.job_id and _is_starting_or_running(view, rank)):
                    self.acquire(self.count)
                if view := self._wait_for(lambda seen: seen.tasks[rank].running):
                    self._is_new = False
                    return view
            raise LaunchError(f"{self.job_name} keeps being stopped. See `tidemill show {self.job_name}`.")

    def _view_once_stopped(self) -> HoldView | None:
        for _ in polling():
            view = self.view()
            if not (view and _may_be_stopping(view.job)):
                return view
            reason = view.job.reason
        raise LaunchError(
            f"{self.job_name} cannot be used yet: {reason}. See `tidemill show {self.job_name}`."
        )

    def _check(self, view: HoldView, count: int) -> None:
        cure = "Terminate it, or use another name"
        if view.job.ranks != count:
            raise UsageError(
                f"The job {self.job_name} exists with {view.job.ranks} tasks, not {count}. {cure}, "
                "or pass skip_existing_job_validation=True to take it as it is."
            )
        spec = parse_options(None, {**self.settings.job, "hold": self.name}).spec
        nodes, need = self.cloud_nodes(view), spec.need
        for present in [node.instance_type for node in nodes] or [view.instance_type]:
            if present and spec.instance_type and not fnmatchcase(present, spec.instance_type):
                raise UsageError(
                    f"The job {self.job_name} exists with type {present}, not {spec.instance_type}. {cure}."
                )
        size = nodes[0] if nodes else view.job
        if (
            need.millicpus > round(size.cpus * MILLI)
            or need.milligpus > round(size.gpus * MILLI)
            or need.memory_bytes > size.memory_bytes
        ):
            raise UsageError(f"The job {self.job_name} exists, with less than {need.describe()}. {cure}.")

    def _attach(self, view: HoldView) -> None:
        if view.job.id != self.job_id:
            report(self.job_name, f"attaching to job {view.job.id}")
            self.job_id, self._is_new, self.was_attached = view.job.id, False, True
        if view.job.state == "running" and not all(task.running for task in view.tasks):
            self.client.revive_hold(self.name)

    def _submit(self, stopped: HoldView | None) -> bool:
        """False if another script was quicker."""
        settings = self.settings
        options = {**settings.job, "hold": self.name, "name": self.job_name, "nodes": self.count}
        options["queue_timeout"] = settings.ready_timeout_s + LAUNCH_TIMEOUT_S  # should this script die
        try:
            if stopped:
                options["pool"] = stopped.pool
            else:
                options["pool"] = choose_pool(self.client, self.user, settings, options, self.launch)
            if "image" not in self.launch and options["pool"] not in shared_pools(self.client):
                options.setdefault("setup", _PYTHON_SETUP)
            self.job_id = self.client.submit(**options).id
        except (InputError, UnavailableError) as error:
            if isinstance(error, ConflictError) and is_live(self.view()):
                return False
            kind = UsageError if isinstance(error, InputError) else LaunchError
            raise kind(f"{self.job_name} cannot be launched. {error}") from None
        self._is_new = stopped is None
        expiry_s = parse_options(None, options).spec.idle_expiry_s
        ending = f"it expires when idle for {describe_duration(expiry_s)}" if expiry_s else "it never expires"
        doing = "starting its stopped machines" if stopped else f"launching {self.count}"
        report(self.job_name, f"{doing} as job {self.job_id}; {ending}")
        return True

    def _wait_for(self, is_done: Callable[[HoldView], bool]) -> HoldView | None:
        """None if it ran and has ended, so that it must be acquired again."""
        connection, began = self.client.connection.follower(), time.monotonic()
        placed_at, reported = began, ""
        for _ in polling(self.settings.ready_timeout_s):
            view, now = self.client.hold(self.name), time.monotonic()
            reason = view.job.reason or ""
            if view.job.id != self.job_id or (view.job.started_at and not is_live(view)):
                return None
            if not is_live(view):
                raise self._give_up(reason)
            if is_done(view):
                return view
            if view.job.state == "running":  # a rank may have ended meanwhile
                self.client.revive_hold(self.name)
            is_refused = has_reason(view.job, *_REFUSALS)
            if all(task.node for task in view.tasks) and not is_refused:
                placed_at = now
            timeout_s = self.settings.launch_timeout_s
            if now - placed_at > (timeout_s or (REFUSAL_TIMEOUT_S if is_refused else LAUNCH_TIMEOUT_S)):
                raise self._give_up(reason or "no machine could be had for a task that had ended")
            if reason != reported and now - began > LONGEST_PAUSE_S:
                report(self.job_name, reported := reason)
            if view.job.state == "queued" and _has_machines(view):
                poll(connection, self.job_id, LONGEST_PAUSE_S, until_change=True)
        raise self._give_up(
            f"it was not ready within {self.settings.ready_timeout_s:g} s (ready_timeout); {reported}"
        )

    def _give_up(self, reason: str) -> LaunchError:
        view = self.client.hold(self.name)
        if view.job.state == "running":
            left = "Its other tasks go on."
        else:
            self.release() if self._is_new else self.stop()
            try:
                self.wait_until_ended(may_be_stopped=not self._is_new)
                left = (
                    self._left_in(view.pool)
                    if self._is_new
                    else "Its machines are stopped, with their disks."
                )
            except ClusterError as error:
                left = str(error)
        return LaunchError(f"{self.job_name} did not come up: {reason.rstrip('.')}. {left}")

    def _left_in(self, pool: str | None) -> str:
        """A machine that replaced a failed one may never have been given to the job."""
        nodes = self.client.nodes() if pool in rented_pools(self.client) else []
        if free := [node.id for node in nodes if node.pool == pool and not node.held_by]:
            return f"Its pool still has {', '.join(free)}, until idle for idle_timeout. See `tidemill nodes`."
        return "No machine is left."


def _has_machines(view: HoldView) -> bool:
    return all(task.node and task.node.instance_id and task.node.private_address for task in view.tasks)


def _may_be_stopping(job: JobView) -> bool:
    """A server of 0.1.0 sends no codes. There, a running job has a reason only while something is amiss."""
    is_unclear = job.state == "running" and bool(job.reason) and not job.reason_code
    return is_unclear or has_reason(job, Why.BEING_STOPPED)


def _is_starting_or_running(view: HoldView, rank: int) -> bool:
    return view.job.state == "queued" or view.tasks[rank].running
