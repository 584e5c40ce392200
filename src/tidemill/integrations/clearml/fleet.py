"""The workers as the controller knows them. They are found by their jobs' names, so nothing is kept here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tidemill.client.client import Client
from tidemill.client.following import LIVE_STATES
from tidemill.inputs.names import shown, suggest
from tidemill.integrations.clearml.roles import JOB_PREFIX, WorkerGroup
from tidemill.model.errors import InputError, NotFoundError
from tidemill.providers.local.definition import LOCAL
from tidemill.schema import views

# Enough to get past the names that merely contain the one that is looked for.
_NEWEST_LOOKED_AT = 200


@dataclass(frozen=True)
class WorkerJob:
    role: WorkerGroup
    view: views.JobView
    node: views.NodeView | None

    @property
    def is_live(self) -> bool:
        return self.view.state in LIVE_STATES


def worker_jobs(
    client: Client, roles: Sequence[WorkerGroup], known_ids: Collection[str] = ()
) -> list[WorkerJob]:
    """The live ones and those of `known_ids`, oldest first."""
    by_name = {role.job_name: role for role in roles}
    found = {
        job.id: job for state in ("queued", "running") for job in client.jobs(state=state, name=JOB_PREFIX)
    }
    for job_id in set(known_ids) - found.keys():
        try:
            found[job_id] = client.job(job_id).info()
        except NotFoundError:
            continue
    own = sorted((job for job in found.values() if job.name in by_name), key=lambda job: job.submitted_at)
    nodes = {job_id: node for node in client.nodes() for job_id in node.jobs} if own else {}
    return [WorkerJob(by_name[job.name or ""], job, nodes.get(job.id)) for job in own]


def newest_job(client: Client, role: WorkerGroup) -> views.JobView | None:
    jobs = client.jobs(name=role.job_name, limit=_NEWEST_LOOKED_AT)
    return next((job for job in reversed(jobs) if job.name == role.job_name), None)


def is_local_pool(name: str, providers: dict[str, str]) -> bool:
    if name not in providers:
        raise InputError(f"--pool: there is no pool {shown(name)}. {suggest(name, providers)}")
    return providers[name] == LOCAL
