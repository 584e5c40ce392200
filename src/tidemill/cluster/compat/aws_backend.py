"""Runs whose jobs go to EC2, or to whichever pool suits them."""

from __future__ import annotations

from typing import Any

from tidemill.cluster.compat import backend, util
from tidemill.cluster.compat.configured_pools import is_open_to_any_type, pool_for
from tidemill.cluster.progress import report
from tidemill.cluster.settings import KEYS, Settings, read_settings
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
                    "To share and keep it, put `efs: true` in the pool, or `efs:` and your file system's id.",
                )
        super()._prepare(facts)


class Job(backend.Job):
    _task_class = Task


class Run(backend.Run):
    _job_class = Job

    def make_job(
        self, role_name: str, num_tasks: int = 1, skip_existing_job_validation: bool = False, **options: Any
    ) -> backend.Job:
        settings = read_settings(self._options, {key: options[key] for key in options.keys() & KEYS})
        if pool := self._pool_to_widen(settings):
            options["pool"] = pool
        job = super().make_job(role_name, num_tasks, skip_existing_job_validation, **options)
        if job.tasks and (wanted := settings.job.get("instance_type")) and not job.tasks[0]._is_rented:
            where = f"it runs in the pool {job.instance.node.pool}, and not on a {wanted}"
            report(job.name, f"{where}. `tidemill init ec2` adds a pool that rents machines.")
        return job

    def _pool_to_widen(self, settings: Settings) -> str | None:
        """A pool leaves burstable and old types out by default, but a launcher that names one means it."""
        if "*" in str(settings.job.get("instance_type", "*")):
            return None
        pool = pool_for(self._client, settings)
        return pool.name if pool and is_open_to_any_type(pool) else None

    def _launch_settings(self, settings: Settings) -> dict[str, Any]:
        launch = super()._launch_settings(settings)
        if self._pool_to_widen(settings):
            launch["instance_types"] = [settings.job["instance_type"]]
        # Launchers pass skip_efs_mount=False for the file system that holds their data, not for a new one.
        if launch.get("efs") is True:
            launch["efs"] = getattr(pool_for(self._client, settings), "efs", False) or True
        return launch

    def _logdir_prefix(self) -> str:
        return backend.LOGDIR_PREFIX if LOGDIR_PREFIX == util.LOGDIR_ROOT else LOGDIR_PREFIX


def make_run(name: str, **kwargs: Any) -> Run:
    """The options apply to every job, unless `make_job` gives them anew. Nothing is rented yet."""
    return Run(name, **kwargs)


# Launchers tell the two backends apart by this.
__name__ = "aws_backend"
