"""Gets a job's machines: launches them, finds them again or starts them, within bounded times."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from tidemill.client.client import Client
from tidemill.client.following import LIVE_STATES, poll
from tidemill.cluster.errors import ClusterError, LaunchError, UsageError
from tidemill.cluster.hold import LONGEST_PAUSE_S, SETTLE_TIMEOUT_S, Hold, looks
from tidemill.cluster.pools import choose_pool, local_pools
from tidemill.cluster.progress import tell
from tidemill.cluster.settings import Settings
from tidemill.config.jobs.options import parse_options
from tidemill.config.units import describe_duration
from tidemill.model.errors import ConflictError, InputError, UnavailableError
from tidemill.model.resources import MILLI
from tidemill.schema.views import HoldView

LAUNCH_TIMEOUT_S = 90.0  # for machines to be found at all
REFUSAL_TIMEOUT_S = 5.0  # once they have been refused
MAX_SUBMISSIONS = 3
_REFUSALS = ("sold out or refused", "is paused", "held back by", "cannot hold", "cannot be started yet")
# Any setup brings a Python environment, and so the `pip` that a stock Ubuntu lacks.
_PYTHON_SETUP = "true"
_BEING_STOPPED = "it is being stopped"


class Claim(Hold):
    """A hold, with what the script wants it to be. Safe to share between threads."""

    def __init__(
        self, client: Client, user: str, job_name: str, settings: Settings, launch: Mapping[str, Any]
    ) -> None:
        super().__init__(client, user, job_name)
        self.settings, self.launch = settings, launch
        self.job_id = ""
        self.count = 0
        self._is_new = False  # this script is launching its machines, so they hold nobody's files
        self._lock = threading.RLock()

    def take(self, count: int, *, any_count: bool = False) -> HoldView:
        """Finds, resumes or submits it, and returns once every rank has a machine."""
        with self._lock:
            for _ in range(MAX_SUBMISSIONS):
                view = self._look_once_stopped()
                has_machines = bool(self.cloud_nodes(view))
                is_live = bool(view and view.job.state in LIVE_STATES)
                if view and (is_live or has_machines):
                    self._check(view, view.job.ranks if any_count else count)
                    count = view.job.ranks
                self.count = count
                if view and is_live:
                    self._attach(view)
                elif not self._submit(view if has_machines else None):
                    continue
                if view := self._until(_has_machines):
                    return view
            raise LaunchError(f"{self.job_name} keeps being stopped. See `tidemill show {self.job_name}`.")

    def until_running(self, rank: int) -> HoldView:
        with self._lock:
            for _ in range(MAX_SUBMISSIONS):
                view = self.look()
                if not (view and view.job.id == self.job_id and _is_coming(view, rank)):
                    self.take(self.count)
                if view := self._until(lambda seen: seen.tasks[rank].running):
                    self._is_new = False
                    return view
            raise LaunchError(f"{self.job_name} keeps being stopped. See `tidemill show {self.job_name}`.")

    def _look_once_stopped(self) -> HoldView | None:
        for _ in looks(SETTLE_TIMEOUT_S):
            view = self.look()
            if not (view and view.job.state in LIVE_STATES and _BEING_STOPPED in (view.job.reason or "")):
                return view
        raise LaunchError(f"{self.job_name} is still being stopped. See `tidemill show {self.job_name}`.")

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
            tell(self.job_name, f"attaching to job {view.job.id}")
            self.job_id, self._is_new = view.job.id, False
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
            if "image" not in self.launch and options["pool"] not in local_pools(self.client):
                options.setdefault("setup", _PYTHON_SETUP)
            self.job_id = self.client.submit(**options).id
        except (InputError, UnavailableError) as error:
            if isinstance(error, ConflictError) and (now := self.look()) and now.job.state in LIVE_STATES:
                return False
            kind = UsageError if isinstance(error, InputError) else LaunchError
            raise kind(f"{self.job_name} cannot be launched. {error}") from None
        self._is_new = stopped is None
        expiry_s = parse_options(None, options).spec.idle_expiry_s
        ending = f"it expires when idle for {describe_duration(expiry_s)}" if expiry_s else "it never expires"
        doing = "starting its stopped machines" if stopped else f"launching {self.count}"
        tell(self.job_name, f"{doing} as job {self.job_id}; {ending}")
        return True

    def _until(self, is_done: Callable[[HoldView], bool]) -> HoldView | None:
        """None if it ran and has ended, so that it must be taken again."""
        connection, began = self.client.connection.follower(), time.monotonic()
        placed_at, told = began, ""
        for _ in looks(self.settings.ready_timeout_s):
            view, now = self.client.hold(self.name), time.monotonic()
            reason = view.job.reason or ""
            if view.job.id != self.job_id or (view.job.state not in LIVE_STATES and view.job.started_at):
                return None
            if view.job.state not in LIVE_STATES:
                raise self._give_up(reason)
            if is_done(view):
                return view
            if view.job.state == "running":  # a rank may have ended meanwhile
                self.client.revive_hold(self.name)
            is_refused = any(words in reason for words in _REFUSALS)
            if all(task.node for task in view.tasks) and not is_refused:
                placed_at = now
            patience_s = self.settings.launch_timeout_s
            if now - placed_at > (patience_s or (REFUSAL_TIMEOUT_S if is_refused else LAUNCH_TIMEOUT_S)):
                raise self._give_up(reason or "no machine could be had for a task that had ended")
            if reason != told and now - began > LONGEST_PAUSE_S:
                tell(self.job_name, told := reason)
            if view.job.state == "queued" and _has_machines(view):
                poll(connection, self.job_id, LONGEST_PAUSE_S, until_change=True)
        raise self._give_up(
            f"it was not ready within {self.settings.ready_timeout_s:g} s (ready_timeout); {told}"
        )

    def _give_up(self, reason: str) -> LaunchError:
        view = self.client.hold(self.name)
        if view.job.state == "running":
            left = "Its other tasks go on."
        else:
            left = "No machine is left." if self._is_new else "Its machines are stopped, with their disks."
            self.release() if self._is_new else self.stop()
            try:
                self.settle(may_be_stopped=not self._is_new)
            except ClusterError as error:
                left = str(error)
        return LaunchError(f"{self.job_name} did not come up: {reason.rstrip('.')}. {left}")


def _has_machines(view: HoldView) -> bool:
    return all(task.node and task.node.instance_id and task.node.private_address for task in view.tasks)


def _is_coming(view: HoldView, rank: int) -> bool:
    return view.job.state == "queued" or view.tasks[rank].running
