"""Runs whose jobs stay on this machine. They never rent one, unless `pool` asks for that."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tidemill.cluster import settings, transfers
from tidemill.cluster.compat import backend
from tidemill.cluster.held_machines import HeldMachines, is_live
from tidemill.cluster.pools import some_local_pool
from tidemill.cluster.progress import report
from tidemill.protocol import sessions

_CLOUD_KEYS = ("instance_type", *settings.LAUNCH_KEYS)


class Task(backend.Task):
    def _prepare(self, facts: sessions.TaskFacts) -> None:
        """Line by line in the task's own shell, so that what the script exports or activates stays."""
        for line in filter(str.strip, self.install_script.splitlines()):
            if transfers.is_upload_line(line):
                for local, remote in transfers.read_upload_line(line):
                    transfers.upload(self._connection, local, remote, False)
            else:
                self._run_before_ready(line)

    def _run_raw(self, cmd: str, sync: bool = True, ignore_errors: bool = True) -> tuple[str, str]:
        stdout, stderr = super()._run_raw(cmd, sync, ignore_errors)
        print(stdout + stderr, end="", flush=True)
        return stdout, stderr

    def upload(self, *args: Any, **kwargs: Any) -> None:
        super().upload(*args, **_renamed(kwargs, source_fn="local_fn", target_fn="remote_fn"))

    def download(self, *args: Any, **kwargs: Any) -> None:
        super().download(*args, **_renamed(kwargs, source_fn="remote_fn", target_fn="local_fn"))


class Job(backend.Job):
    _task_class = Task


class Run(backend.Run):
    _job_class = Job

    def __init__(self, name: str, install_script: str = "", **kwargs: Any) -> None:
        self.install_script = install_script
        options = kwargs if kwargs.get("pool") else _without_cloud_keys(name, kwargs)
        super().__init__(name, install_script=install_script, **options)

    @property
    def _holder(self) -> str:
        """Launchers are tried here, and then run on EC2 under the same names."""
        return f"{self._user}+tmux"

    def make_job(  # type: ignore[override]
        self, job_name: str = "", num_tasks: int = 1, install_script: str = "", **kwargs: Any
    ) -> backend.Job:
        """Returns once its tasks are ready. An earlier job of this name and another size is replaced."""
        role_name = kwargs.pop("role_name", job_name)
        options = {**kwargs, "install_script": install_script or None}
        if not (options.get("pool") or self.kwargs.get("pool")):
            options = {**_without_cloud_keys(self.name, options), "pool": some_local_pool(self._client)}
            self._clear_earlier_job(role_name, num_tasks)
        job = super().make_job(role_name, num_tasks, **options)
        job.name = role_name
        job.wait_until_ready()
        return job

    def setup_logdir(self) -> None:
        if self._all_tasks():  # else it is made when it is first read
            super().setup_logdir()

    def _clear_earlier_job(self, role_name: str, num_tasks: int) -> None:
        """One of another size is stopped and not terminated, so that its folders stay."""
        earlier = HeldMachines(self._client, self._holder, f"{role_name}.{self.name}")
        view = earlier.view()
        if view and is_live(view) and view.job.ranks != num_tasks:
            earlier.stop()
            earlier.wait_until_ended(may_be_stopped=True)


def _without_cloud_keys(run_name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if unused := [key for key in _CLOUD_KEYS if options.get(key)]:
        report(run_name, f"tmux_backend does not use {', '.join(unused)}; aws_backend does")
    return {key: value for key, value in options.items() if key not in _CLOUD_KEYS}


def _renamed(arguments: Mapping[str, Any], **names: str) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in arguments.items()}


def make_run(name: str, install_script: str = "", **kwargs: Any) -> Run:
    return Run(name, install_script, **kwargs)


# Launchers tell the two backends apart by this.
__name__ = "tmux_backend"
