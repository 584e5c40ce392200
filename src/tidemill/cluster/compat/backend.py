"""What `aws_backend` and `tmux_backend` share."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from typing import Any

from tidemill import cluster
from tidemill.cluster import commands, settings
from tidemill.cluster.compat import util
from tidemill.cluster.compat.instances import Instance
from tidemill.cluster.compat.util import current_timestamp as current_timestamp
from tidemill.cluster.errors import UsageError
from tidemill.cluster.launcher import Launcher
from tidemill.cluster.progress import report
from tidemill.cluster.task import ParentJob
from tidemill.inputs.names import suggest
from tidemill.protocol import sessions
from tidemill.protocol.wire import Done

EFS = "/efs"
LOGDIR_PREFIX = util.LOGDIR_ROOT
MAX_PORT = 65535


def set_global_logdir_prefix(logdir_prefix: str | os.PathLike[str]) -> None:
    global LOGDIR_PREFIX
    LOGDIR_PREFIX = os.fspath(logdir_prefix)


class Task(cluster.Task):
    def __init__(self, job: ParentJob, claim: Launcher, index: int) -> None:
        super().__init__(job, claim, index)
        self.install_script, self.user_data = claim.settings.install_script, claim.launch.get("user_data", "")
        self._has_earlier_commands = claim.was_attached

    def _install(self, facts: sessions.TaskFacts) -> None:
        if self._has_earlier_commands:  # a launcher that is run again counts on a new shell
            self._connection.ask(sessions.InterruptShell(), Done)
            self._run_before_ready(f"cd {shlex.quote(facts.taskdir)}")
            self._has_earlier_commands = False
        self._prepare(facts)

    def _prepare(self, facts: sessions.TaskFacts) -> None:
        super()._install(facts)

    def _run_before_ready(self, text: str) -> None:
        request = self._request(text, False, self._machines.settings.install_timeout_s)
        commands.run_in_shell(self._connection, request, False)

    def _run_raw(self, cmd: str, sync: bool = True, ignore_errors: bool = True) -> tuple[str, str]:
        """Runs it in a shell of its own, whatever its exit code, and returns its stdout and stderr."""
        if not sync:
            raise UsageError("_run_raw always waits. Use run_and_stream_output(cmd, sync=False).")
        return commands.run_and_collect(self._ready_connection(), commands.check_text(cmd), ignore_errors)

    def run_and_stream_output(self, cmd: str, sync: bool = True, ignore_errors: bool = True) -> None:
        super().run_and_stream_output(cmd, sync, ignore_errors)

    _run_ssh = _run_raw
    _run_and_capture_output = cluster.Task.run_and_capture_output
    _initialize = cluster.Task.wait_until_ready
    _log = cluster.Task.log

    def _ossystem(self, cmd: str) -> None:
        """Runs it where the script runs."""
        os.system(cmd)

    @property
    def instance(self) -> Instance:
        return Instance(**vars(super().instance), tags=util.make_name(self.name))

    @property
    def public_port(self) -> int:
        return self.job._public_port or super().public_port

    @property
    def keypair_fn(self) -> str:
        return util.get_keypair_fn()


class Job(cluster.Job):
    _task_class = Task
    _public_port: int | None = None

    def run_and_capture_output(self, cmd: str, *args: Any, **kwargs: Any) -> str:  # type: ignore[override]
        """On the first task alone."""
        return self._first.run_and_capture_output(cmd, *args, **kwargs)

    def _run_raw(self, *args: Any, **kwargs: Any) -> None:
        for task in self.tasks:
            assert isinstance(task, Task)
            task._run_raw(*args, **kwargs)

    _run_and_capture_output = run_and_capture_output
    _initialize = cluster.Job.wait_until_ready

    @property
    def instance(self) -> cluster.Instance:
        return self._first.instance


class Run(cluster.Run):
    _job_class = Job
    _name_characters = r"A-Za-z0-9+\-=._:/@", "letters, digits and +-=._:/@"

    def __init__(self, name: str, **kwargs: Any) -> None:
        self.name, client = name, kwargs.pop("client", None)
        self.kwargs = kwargs
        super().__init__(name, client=client, **self._usable(kwargs))

    def _usable(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The original ignores what it does not know, so that is named and is no error."""
        for key in options.keys() - {*settings.KEYS, "public_port"}:
            report(self.name, f"the option {key!r} has no effect. {suggest(key, settings.KEYS)}")
        return {key: value for key, value in options.items() if key in settings.KEYS}

    def make_job(
        self, role_name: str, num_tasks: int = 1, skip_existing_job_validation: bool = False, **options: Any
    ) -> Job:
        port = options.get("public_port") or self.kwargs.get("public_port")
        if port and not (isinstance(port, int) and 0 < port <= MAX_PORT):
            raise UsageError(f"public_port is {port!r:.100}. Give a number from 1 to {MAX_PORT}.")
        job = super().make_job(role_name, num_tasks, skip_existing_job_validation, **self._usable(options))
        assert isinstance(job, Job)
        job._public_port = port
        return job

    def run_and_capture_output(self, cmd: str, *args: Any, **kwargs: Any) -> str:  # type: ignore[override]
        """On the first task of the first job alone."""
        if not (tasks := self._all_tasks()):
            raise UsageError(f"The run {self.name} has no tasks. Call make_job first.")
        return tasks[0].run_and_capture_output(cmd, *args, **kwargs)

    def _run_raw(self, *args: Any, **kwargs: Any) -> None:
        for task in self._all_tasks():
            assert isinstance(task, Task)
            task._run_raw(*args, **kwargs)

    set_global_logdir_prefix = staticmethod(set_global_logdir_prefix)

    @property
    def placement_group_name(self) -> str:
        """The group that `use_placement_group=True` puts its jobs in."""
        return self._own_placement_group

    def _logdir_prefix(self) -> str:
        return LOGDIR_PREFIX

    def _runs_folder(self, task: cluster.Task) -> str:
        """A machine that is not rented has no /efs, so a folder of Tidemill's stands for it."""
        prefix = self._logdir_prefix()
        if task._is_rented or not f"{prefix}/".startswith(f"{EFS}/"):
            return prefix
        return os.path.dirname(task._facts.runs_folder) + prefix.removeprefix(EFS)
