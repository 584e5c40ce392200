"""Runs whose jobs go to EC2, or to whichever pool suits them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tidemill.cluster.compat import backend, util
from tidemill.cluster.compat.configured_pools import pool_open_to_any_type
from tidemill.cluster.progress import report
from tidemill.cluster.settings import Settings
from tidemill.protocol import sessions

LOGDIR_PREFIX = util.LOGDIR_ROOT  # older launchers set this one
DEFAULT_PORT, TENSORBOARD_PORT = 3000, 6006


class Task(backend.Task):
    def _prepare(self, facts: sessions.TaskFacts) -> None:
        if self._machines.launch.get("efs") is not False and self._is_rented:
            self._run_before_ready(f"[ -d {backend.EFS} ] || sudo -n mkdir -m 777 {backend.EFS} || true")
            if not (self.id or facts.is_runs_folder_shared):
                report(
                    self._machines.job_name,
                    f"{backend.EFS} is on each machine's own disk, and ends with it. "
                    "To share and keep it, put `efs: true` in the pool.",
                )
        super()._prepare(facts)


class Job(backend.Job):
    _task_class = Task


class Run(backend.Run):
    _job_class = Job

    def make_job(
        self, role_name: str, num_tasks: int = 1, skip_existing_job_validation: bool = False, **options: Any
    ) -> backend.Job:
        given = {**self._options, **{key: value for key, value in options.items() if value}}
        if pool := self._pool_to_widen(given):
            options["pool"] = pool
        job = super().make_job(role_name, num_tasks, skip_existing_job_validation, **options)
        if job.tasks and given.get("instance_type") and not job.tasks[0]._is_rented:
            where = f"it runs in the pool {job.instance.node.pool}, and not on a {given['instance_type']}"
            report(job.name, f"{where}. `tidemill init ec2` adds a pool that rents machines.")
        return job

    def _pool_to_widen(self, options: Mapping[str, Any]) -> str | None:
        """A pool leaves burstable and old types out by default, but a launcher that names one means it."""
        if not options.get("instance_type") or "*" in str(options["instance_type"]):
            return None
        return pool_open_to_any_type(self._client, options.get("pool"), options.get("queue"))

    def _launch_settings(self, settings: Settings) -> dict[str, Any]:
        launch = super()._launch_settings(settings)
        if self._pool_to_widen(settings.job):
            launch["instance_types"] = [settings.job["instance_type"]]
        return launch

    def _logdir_prefix(self) -> str:
        return backend.LOGDIR_PREFIX if LOGDIR_PREFIX == util.LOGDIR_ROOT else LOGDIR_PREFIX


def make_run(name: str, **kwargs: Any) -> Run:
    """The options apply to every job, unless `make_job` gives them anew. Nothing is rented yet."""
    return Run(name, **kwargs)


# Launchers tell the two backends apart by this.
__name__ = "aws_backend"
