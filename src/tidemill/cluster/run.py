"""Jobs that belong together, and share a name and a folder for logs."""

from __future__ import annotations

import os
import re
import threading
from contextlib import suppress
from functools import cached_property
from typing import Any

from tidemill.client.client import Client
from tidemill.cluster.errors import UsageError
from tidemill.cluster.held_machines import HeldMachines, hold_name
from tidemill.cluster.job import Job
from tidemill.cluster.launcher import Launcher
from tidemill.cluster.settings import Settings, read_settings
from tidemill.cluster.task import Task
from tidemill.cluster.task_group import TaskGroup

MAX_JOBS_SEARCHED = 2000
_ROLE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,59}")

_logdir_prefix: str | None = None


def set_global_logdir_prefix(prefix: str | os.PathLike[str] | None) -> None:
    """Where runs put their `logdir` from now on. None means /efs/runs again, or its stand-in."""
    global _logdir_prefix
    _logdir_prefix = None if prefix is None else os.fspath(prefix)


def make_run(name: str, *, client: Client | None = None, **options: Any) -> Run:
    """The options apply to every job, unless `make_job` gives them anew. Nothing is rented yet."""
    return Run(name, client=client, **options)


class Run(TaskGroup):
    _job_class = Job
    _name_characters = "a-z0-9", "a-z and 0-9"  # as a pattern, and in words

    def __init__(self, name: str, *, client: Client | None = None, **options: Any) -> None:
        characters, in_words = self._name_characters
        if not (isinstance(name, str) and re.fullmatch(f"[{characters}]{{1,30}}", name)):
            raise UsageError(f"A run's name is 1 to 30 of {in_words}, not {name!r:.100}.")
        read_settings(options, {})
        self.name = name
        self.jobs: list[Job] = []
        self._all_jobs: list[Job] = []  # also those that a later one of their name has replaced
        self._client = client or Client()
        self._options = options
        self._script_id = os.urandom(8).hex()
        self._logdir: str | None = None
        self._logdir_lock = threading.Lock()

    @cached_property
    def _user(self) -> str:
        return str(self._client.connection.get("/me")["user"])

    @property
    def _holder(self) -> str:
        """Runs of one name share their jobs if they have the same holder."""
        return self._user

    def _all_tasks(self) -> list[Task]:
        return [task for job in self.jobs if not job._is_terminated for task in job.tasks]

    def make_job(
        self, role_name: str, num_tasks: int = 1, skip_existing_job_validation: bool = False, **options: Any
    ) -> Job:
        """Launches the job `role.run`, all of it or none, or takes up the one that you have of that name.

        Returns once the machines are launched. They boot meanwhile; `wait_until_ready` waits for that.
        """
        if not (isinstance(role_name, str) and _ROLE_NAME.fullmatch(role_name)):
            raise UsageError(
                f"A role's name is 1 to 60 letters, digits, '_' and '-', not {role_name!r:.100}."
            )
        if not isinstance(num_tasks, int) or num_tasks < 0:
            raise UsageError(f"num_tasks is {num_tasks!r:.100}. Give a whole number.")
        settings, name = read_settings(self._options, options), f"{role_name}.{self.name}"
        machines = Launcher(self._client, self._holder, name, settings, self._launch_settings(settings))
        if num_tasks:
            machines.acquire(num_tasks, any_count=bool(skip_existing_job_validation))
        job = self._job_class(self, machines)
        job._keep_alive()
        self.jobs = [*(other for other in self.jobs if other._machines.job_name != name), job]
        self._all_jobs.append(job)
        return job

    @property
    def _own_placement_group(self) -> str:
        return f"{self.name}-{re.sub(r'[^A-Za-z0-9_.-]', '_', self._user)}"

    def _launch_settings(self, settings: Settings) -> dict[str, Any]:
        launch = dict(settings.launch)
        if settings.shares_placement_group:
            launch["placement_group"] = self._own_placement_group
        if launch.get("placement_group") and "zones" not in launch:  # a cluster group lies in one zone
            for job in self.jobs:
                if job._machines.launch.get("placement_group") == launch["placement_group"]:
                    for node in job._machines.cloud_nodes(job._machines.view()):
                        launch["zones"] = [node.zone]
        return launch

    def stop(self, wait: bool = True) -> None:
        """Stops every job of this name, also those that only an earlier script made."""
        holds = self._detach_and_list_holds()
        for hold in holds:
            hold.stop()
        for hold in holds if wait else ():
            hold.wait_until_ended(may_be_stopped=True)

    def terminate(self, wait: bool = True) -> None:
        """Terminates every job of this name, also those that only an earlier script made."""
        holds = self._detach_and_list_holds()
        for hold in holds:
            hold.release()
        for job in self._all_jobs:
            job._is_terminated = True
        for hold in holds if wait else ():
            hold.wait_until_ended(may_be_stopped=False)

    def detach(self) -> None:
        """Lets go, as the script's end would: commands go on, and an idle task expires in time."""
        for job in self._all_jobs:
            job.detach()

    def _detach_and_list_holds(self) -> list[HeldMachines]:
        self.detach()
        prefix, suffix = hold_name(self._holder, ""), f".{self.name}"
        held = [node.held_by for node in self._client.nodes() if node.held_by]
        names = [name.removeprefix(prefix) for name in held if name.startswith(prefix)]
        jobs = self._client.jobs(user=self._user, name=suffix, fold=True, limit=MAX_JOBS_SEARCHED)
        names += [job.name for job in jobs if job.name and not job.command]
        # A role has no dot, but another run's name may end with this one's.
        own = [name for name in names if name.partition(".")[2] == self.name]
        holds = {name: HeldMachines(self._client, self._holder, name) for name in own}
        return list({**holds, **{job._machines.job_name: job._machines for job in self.jobs}}.values())

    def setup_logdir(self) -> None:
        """Makes `logdir` on the first task that is ready; if none is, waits for the first."""
        tasks = self._all_tasks()
        if tasks and not any(task.initialized for task in tasks):
            tasks[0].wait_until_ready()
        self._make_logdir()

    @property
    def logdir(self) -> str:
        """A folder that no other run has, not even an earlier one of this name."""
        return self._logdir or self._make_logdir()

    def _make_logdir(self) -> str:
        with self._logdir_lock:
            ready = [task for task in self._all_tasks() if task.initialized]
            if self._logdir is None:
                if not ready:
                    raise UsageError(
                        "There is no logdir until a task is ready. Call wait_until_ready() first."
                    )
                first = next((task for task in ready if task._facts.is_runs_folder_shared), ready[0])
                path = os.path.join(self._runs_folder(first), self.name.lstrip("/"))
                self._logdir = first._make_folder(path, must_be_new=True)
                for task in ready:
                    self._task_is_ready(task)
            return self._logdir

    def _runs_folder(self, task: Task) -> str:
        return _logdir_prefix or task._facts.runs_folder

    def _task_is_ready(self, task: Task) -> None:
        """Where no file system is shared, each machine has a folder of its own at that path."""
        if self._logdir and task.initialized:
            with suppress(OSError):  # not every machine lets its user write there
                task._make_folder(self._logdir, must_be_new=False)
