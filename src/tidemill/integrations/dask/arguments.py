"""Turns the arguments of Dask's own cluster managers into a job's options and a pool's settings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import dask
from distributed.deploy.utils import nprocesses_nthreads

from tidemill.integrations.dask.peer_arguments import refuse_unknown, warn, without_peer_arguments
from tidemill.integrations.dask.sizes import memory_bytes
from tidemill.model.errors import InputError
from tidemill.model.offers import ON_DEMAND, SPOT

_JOB_OPTIONS = {
    "cores": "cpus",
    "nthreads": "threads_per_worker",
    "job_name": "name",
    "docker_image": "image",
    "worker_instance_type": "instance_type",
}
_POOL_KEYS = {
    "region": "region",
    "availability_zone": "zones",
    "ami": "image",
    "subnet_id": "subnets",
    "security_groups": "security_groups",
    "key_name": "key_name",
    "enable_detailed_monitoring": "monitoring",
}
_WORKER_OPTIONS = ("resources", "preload")  # passed on to Dask's Nanny
_NESTED = {
    "worker_options": ("nthreads", "memory_limit", *_WORKER_OPTIONS),
    "scheduler_options": ("dashboard_address",),
    "scheduler_kwargs": ("dashboard_address",),
}
# Slurm's forms: MM, MM:SS and HH:MM:SS, or DAYS-HH, DAYS-HH:MM and DAYS-HH:MM:SS.
_WALLTIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")


@dataclass
class ClusterArguments:
    options: dict[str, Any]  # of the job
    processes: int = 1
    states_needs: bool = False  # it gives a node's cpus, memory or gpus, as a job does
    pool: dict[str, Any] = field(default_factory=dict)  # what differs from the pool that it would use
    worker_options: dict[str, Any] = field(default_factory=dict)
    dashboard_port: int | None = None  # on this machine; 0 for any


def read_arguments(given: Mapping[str, Any], processes: int | None) -> ClusterArguments:
    """Raises InputError."""
    options = _flattened(given)
    if options.get("subnet_id"):
        options.pop("vpc", None)  # the subnet settles it
    _check_types(options)
    options = {name: value for name, value in without_peer_arguments(options).items() if value is not None}
    if processes is None and isinstance(options.get("cores"), int) and options["cores"] > 0:
        has_threads = "threads_per_worker" in options or "nthreads" in options
        processes = None if has_threads else nprocesses_nthreads(options["cores"])[0]  # as in dask-jobqueue
    for theirs, ours in _JOB_OPTIONS.items():
        _set(options, ours, options.pop(theirs, None), theirs)
    arguments = ClusterArguments(options, pool=_take_pool_settings(options))
    arguments.states_needs = bool({"cpus", "memory", "gpus"} & set(options))
    arguments.processes = _take_shape(options, processes)
    arguments.worker_options = {name: options.pop(name) for name in _WORKER_OPTIONS if name in options}
    arguments.dashboard_port = _dashboard_port(options.pop("dashboard_address", None))
    if "spot" in options:
        _set(options, "market", SPOT if options.pop("spot") else ON_DEMAND, "spot")
    if variables := options.pop("env_vars", None):
        _add_variables(options, variables)
    if "walltime" in options:
        _set(options, "timeout", _walltime_s(options.pop("walltime")), "walltime")
        warn("`walltime` limits the whole cluster, and not each worker. Without it there is no limit.")
    if "cpus" not in options and dask.config.get("jobqueue.slurm.cores", None):
        warn("jobqueue.yaml is not read. Give its cores, memory and processes as arguments.")
    return arguments


def _flattened(given: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(given)
    for place, known in _NESTED.items():
        nested = without_peer_arguments(_mapping(options.pop(place, None), place))
        refuse_unknown((name for name in nested if name not in known), place)
        for name, value in nested.items():
            _set(options, name, value, f"{place}[{name!r}]")
            options.setdefault(name, None)
    return options


def _check_types(options: Mapping[str, Any]) -> None:
    for name in ("spot", "use_private_ip"):
        if options.get(name) not in (None, True, False):
            raise InputError(f"{name} is {options[name]!r}. Give True or False.")
    _mapping(options.get("resources"), "resources")
    if options.get("memory_limit", "auto") is None:  # to Dask, no limit at all
        raise InputError("memory_limit is None, but a worker always has one. Give one such as '4GiB'.")


def _mapping(value: object, name: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{name} is {value!r}. Give a dict.")
    return value or {}


def _set(options: dict[str, Any], name: str, value: object, source: str) -> None:
    if value is not None and options.setdefault(name, value) != value:
        raise InputError(f"`{source}` and `{name}` set the same thing, and differ. Give only one of them.")


def _take_shape(options: dict[str, Any], processes: int | None) -> int:
    """Returns the workers on each node, and settles the node's cpus and memory."""
    if processes is False:
        raise InputError(
            "Workers are always processes. For threads alone, give n_workers=1 and threads_per_worker."
        )
    if processes is not None and not (isinstance(processes, int) and processes >= 1):
        raise InputError(f"processes is {processes!r}. Give a whole number, from 1 to the cpus of a node.")
    if (threads := options.pop("threads_per_worker", None)) is not None:
        if not (isinstance(threads, int) and threads >= 1):
            raise InputError(f"threads_per_worker is {threads!r}. Give a whole number, 1 or more.")
        if processes in (None, True) and isinstance(options.get("cpus"), int):
            processes = max(1, options["cpus"] // threads)
        _set(options, "cpus", threads * (processes or 1), "threads_per_worker times processes")
    if (limit := options.pop("memory_limit", "auto")) != "auto":
        if not limit or (isinstance(limit, float) and limit <= 1):
            raise InputError(f"memory_limit is {limit!r}. Give each worker's memory, such as '4GiB'.")
        _set(options, "memory", memory_bytes(limit) * (processes or 1), "memory_limit")
    return int(processes or 1)


def _take_pool_settings(options: dict[str, Any]) -> dict[str, Any]:
    pool = {key: options.pop(name) for name, key in _POOL_KEYS.items() if name in options}
    if "filesystem_size" in options:
        pool["disk"] = f"{options.pop('filesystem_size')}GiB"
    if "use_private_ip" in options:
        pool["public_ip"] = not options.pop("use_private_ip")
    if profile := options.pop("iam_instance_profile", None):
        pool["iam_profile"] = (
            profile.get("Arn", profile.get("Name")) if isinstance(profile, dict) else profile
        )
    for name in ("volume_tags", "instance_tags"):
        if tags := _mapping(options.pop(name, None), name):
            pool["tags"] = {**pool.get("tags", {}), **tags}
    if commands := options.pop("extra_bootstrap", None):
        pool["user_data"] = "\n".join(["#!/bin/sh", *([commands] if isinstance(commands, str) else commands)])
    return pool


def _add_variables(options: dict[str, Any], variables: object) -> None:
    own = dict(_mapping(options.get("env"), "env, beside env_vars,"))
    for name, value in _mapping(variables, "env_vars").items():
        if re.fullmatch("EXTRA_(PIP|CONDA|APT)_PACKAGES", name):
            raise InputError(
                f"Nothing here would install {name}. Install those where this script runs and give "
                "environment='auto', or install them with setup=."
            )
        _set(own, name, value, "env_vars")
    options["env"] = own


def _dashboard_port(address: object) -> int | None:
    if address is None or address is False:
        return None
    found = re.fullmatch(r"(?:[\w.-]*:)?(\d{1,5})", str(address))
    if not found or int(found[1]) > 65535:
        raise InputError(f"dashboard_address is {address!r}. Give a port, as in ':8787'.")
    return int(found[1])


def _walltime_s(walltime: object) -> int:
    if not (found := _WALLTIME.fullmatch(str(walltime).strip())):
        raise InputError(f"walltime is {walltime!r}. Give one such as '02:00:00', or timeout='2h'.")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
