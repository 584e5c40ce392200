"""The workers as the controller knows them. They are found by their jobs' names, so nothing is kept here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tidemill.client.client import Client
from tidemill.client.following import LIVE_STATES
from tidemill.integrations.clearml.worker_groups import JOB_PREFIX, WorkerGroup
from tidemill.model.errors import InputError, NotFoundError
from tidemill.schema import views

# Enough to get past the names that merely contain the one that is looked for.
_NEWEST_LOOKED_AT = 200


@dataclass(frozen=True)
class WorkerJob:
    group: WorkerGroup
    view: views.JobView
    node: views.NodeView | None

    @property
    def is_live(self) -> bool:
        return self.view.state in LIVE_STATES

    @property
    def instance_id(self) -> str | None:
        """Workers share a local node, so its id is not enough. The worker's own code does the same."""
        if not (self.node and self.node.instance_id):
            return None
        return self.node.instance_id + f"-{self.view.id}" * self.group.is_local

    @property
    def worker_id(self) -> str | None:
        return self.instance_id and f"{self.group.id_prefix}:{self.instance_id}"


def worker_jobs(
    client: Client, groups: Sequence[WorkerGroup], known_ids: Collection[str] = ()
) -> list[WorkerJob]:
    """The live ones and those of `known_ids`, oldest first."""
    by_name = {group.job_name: group for group in groups}
    found = {
        job.id: job for state in ("queued", "running") for job in client.jobs(state=state, name=JOB_PREFIX)
    }
    for job_id in set(known_ids) - found.keys():
        with suppress(NotFoundError):
            found[job_id] = client.job(job_id).info()
    own = sorted((job for job in found.values() if job.name in by_name), key=lambda job: job.submitted_at)
    nodes = {job_id: node for node in client.nodes() for job_id in node.jobs} if own else {}
    return [WorkerJob(by_name[job.name or ""], job, nodes.get(job.id)) for job in own]


def newest_job(client: Client, group: WorkerGroup) -> views.JobView | None:
    jobs = client.jobs(name=group.job_name, limit=_NEWEST_LOOKED_AT)
    return next((job for job in reversed(jobs) if job.name == group.job_name), None)


def last_message(client: Client, job_id: str) -> str:
    """What the worker's supervisor last said. It alone writes to stderr."""
    with suppress(InputError):
        return client.job(job_id).logs("stderr").strip().rpartition("tidemill: ")[2]
    return ""


def why_failed(client: Client, job: views.JobView) -> str:
    cause = last_message(client, job.id) if job.exit_code == 1 else ""
    return f"{(cause or job.reason or '').rstrip('.')} (see `tidemill logs {job.id}`)"
