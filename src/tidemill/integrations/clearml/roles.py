"""What each queue's workers are in Tidemill: their jobs' name, their pool, and their ids in ClearML."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tidemill.config.value_types import MAX_NAME_CHARS
from tidemill.integrations.importers.clearml_file import ClearmlFile, Resource

JOB_PREFIX = "clearml:"
_MAX_POOL_WORD_CHARS = 60
# A worker is granted its whole cloud machine. It asks for little, so that the smallest type will do.
_TOKEN_NEED = {"cpus": 1, "memory": "128MiB"}


@dataclass(frozen=True)
class PoolOptions:
    """What the command line adds to the file."""

    pool: str | None = None  # of config.yaml, in place of the file's machines
    job_options: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkerGroup:
    """The workers of one resource for one queue."""

    queue: str
    resource: Resource
    job_name: str
    pool: str
    id_prefix: str

    def worker_id(self, instance_id: str, job_id: str, *, is_local: bool) -> str:
        """Workers share a local node, so its id is not enough. The worker's own code does the same."""
        return f"{self.id_prefix}:{instance_id}" + (f"-{job_id}" if is_local else "")

    def job_options(self, placement: PoolOptions, *, is_local: bool) -> dict[str, object]:
        machine = {} if is_local else {**_TOKEN_NEED, "instance_type": self.resource.instance_type}
        given = {key: value for key, value in placement.job_options.items() if value not in (None, ())}
        return {**machine, **given, "name": self.job_name, "pool": self.pool, "exclusive": True}


def worker_groups_of(file: ClearmlFile, placement: PoolOptions) -> list[WorkerGroup]:
    """In the file's order, less those with a cap of 0."""
    pairs = [
        (queue, entry.resource) for queue, entries in file.queues.items() for entry in entries if entry.cap
    ]
    return [
        WorkerGroup(
            queue,
            file.resources[name],
            _job_name(file.workers_prefix, queue, name),
            placement.pool or _pool_name(file.workers_prefix, queue, name),
            f"{file.workers_prefix}:{name}:{file.resources[name].instance_type}",
        )
        for queue, name in dict.fromkeys(pairs)
    ]


def pool_settings(file: ClearmlFile, role: WorkerGroup) -> dict[str, Any]:
    """A worker ends only after its idle time, so its machine need not wait again."""
    return {**file.pool_settings(role.resource.name), "idle_timeout": "0s"}


def fingerprint(*words: str) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()


def _job_name(*words: str) -> str:
    name = JOB_PREFIX + ":".join(words)
    is_plain = len(name) <= MAX_NAME_CHARS and name.isprintable() and name == name.strip()
    if is_plain and not any(":" in word for word in words):
        return name
    return JOB_PREFIX + fingerprint(*words)[:16]


def _pool_name(prefix: str, queue: str, resource: str) -> str:
    """Files that serve different queues may use one name for different machines."""
    word = re.sub(r"[^A-Za-z0-9_.-]+", "-", resource)[:_MAX_POOL_WORD_CHARS]
    return f"clearml-{word}-{fingerprint(prefix, queue, resource)[:6]}"
