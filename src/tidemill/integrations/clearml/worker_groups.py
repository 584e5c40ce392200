"""What each queue's workers are in Tidemill: their jobs' name, their pool, and their ids in ClearML."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tidemill.config.jobs.parsing import parse_options
from tidemill.config.providers import capabilities_of
from tidemill.config.value_types import MAX_NAME_CHARS
from tidemill.inputs.names import shown, suggest
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import InputError

JOB_PREFIX = "clearml:"
WORKER_PACKAGE = "clearml_worker"
GRACE_S = 30  # for the agent to mark its task as stopped, and unregister
AWAIT_SPIN_DOWN_S = 60
_MAX_POOL_WORD_CHARS = 60
# A worker is granted its whole cloud machine. It asks for little, so that the smallest type will do.
_LEAST_NEED = {"cpus": 1, "memory": "128MiB"}


@dataclass(frozen=True)
class PoolOptions:
    """What the command line adds to the file."""

    pool: str | None = None  # of config.yaml, in place of the file's machines
    job_options: Mapping[str, object] = field(default_factory=dict)


class WorkerGroup:
    """The workers of one resource for one queue."""

    def __init__(
        self,
        file: ClearmlFile,
        queue: str,
        name: str,
        options: PoolOptions,
        is_local: bool,
        own_prefix: str = "",
    ) -> None:
        """`own_prefix` is given for a worker that a subclass asks for, perhaps with settings of its own."""
        self.queue, self.is_local = queue, is_local
        resource = self.resource = file.resources[name]
        self.job_name = _job_name(file.workers_prefix, queue, name)
        variant = [json.dumps(resource.launch, sort_keys=True, default=str)] if own_prefix else []
        self.pool = options.pool or _pool_name(file.workers_prefix, queue, name, *variant)
        # A worker ends only after its idle time, so its machine need not wait again.
        self.pool_settings = {**file.pool_settings(name), "idle_timeout": "0s"}
        self.id_prefix = own_prefix or f"{file.workers_prefix}:{name}:{resource.instance_type}"
        command = [
            *("python3", "-B", "-m", WORKER_PACKAGE, f"--queue={queue}", f"--id-prefix={self.id_prefix}"),
            *(f"--max-idle={file.max_idle_s:g}", f"--max-spin-up={file.max_spin_up_s:g}"),
            *([f"--linger={AWAIT_SPIN_DOWN_S}"] if own_prefix else []),
            *(["--local"] if is_local else []),
            *(["--cpu-only"] if resource.cpu_only else []),
        ]
        machine = {} if is_local else {**_LEAST_NEED, "instance_type": resource.instance_type}
        given = {key: value for key, value in options.job_options.items() if value not in (None, ())}
        own = {
            "name": self.job_name,
            "pool": self.pool,
            "exclusive": True,
            "grace": GRACE_S,
            "no_workdir": True,
        }
        self.spec = parse_options(command, {**machine, **given, **own}).spec


def worker_groups_of(
    file: ClearmlFile, options: PoolOptions, providers: Mapping[str, str]
) -> list[WorkerGroup]:
    """In the file's order, less those with a cap of 0. `providers` is by pool."""
    is_local = is_local_pool(options, providers)
    pairs = [(queue, each.resource) for queue, entries in file.queues.items() for each in entries if each.cap]
    return [WorkerGroup(file, queue, name, options, is_local) for queue, name in dict.fromkeys(pairs)]


def is_local_pool(options: PoolOptions, providers: Mapping[str, str]) -> bool:
    """Whether workers share a machine that is not Tidemill's, so that they must leave its system alone."""
    if options.pool and options.pool not in providers:
        raise InputError(
            f"--pool: there is no pool {shown(options.pool)}. {suggest(options.pool, providers)}"
        )
    return bool(options.pool and not capabilities_of(providers[options.pool]).owns_machines)


def notes_on(file: ClearmlFile, options: PoolOptions, api_host: str = "") -> list[str]:
    """The settings that do not do what they say, each with what to do instead."""
    notes = []
    if file.unmapped:
        notes.append(
            f"these keys have no effect: {', '.join(file.unmapped)}. Check their spelling. Tags belong in "
            "each resource's `tags`, and what else EC2 takes in its `extra_configurations`. "
            "An AWS key needs its secret."
        )
    described = [name for name, each in file.resources.items() if each.launch.keys() - {"instance_types"}]
    if options.pool and described:
        notes.append(
            f"the pool {options.pool} decides the image, market, disk and network, and not the resources "
            f"{', '.join(described)}. Set them in config.yaml, or name no pool."
        )
    if not options.pool and urlsplit(api_host).hostname in ("localhost", "127.0.0.1", "::1"):
        notes.append(f"rented machines cannot reach {api_host}. Give the server's outside address.")
    return notes


def fingerprint(*words: str) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()


def _job_name(*words: str) -> str:
    name = JOB_PREFIX + ":".join(words)
    is_plain = len(name) <= MAX_NAME_CHARS and name.isprintable() and name == name.strip()
    if is_plain and not any(":" in word for word in words):
        return name
    return JOB_PREFIX + fingerprint(*words)[:16]


def _pool_name(prefix: str, queue: str, resource: str, *variant: str) -> str:
    """Files that serve different queues may use one name for different machines."""
    word = re.sub(r"[^A-Za-z0-9_.-]+", "-", resource)[:_MAX_POOL_WORD_CHARS]
    return f"clearml-{word}-{fingerprint(prefix, queue, resource, *variant)[:6]}"
