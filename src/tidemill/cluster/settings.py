"""The keyword arguments of `make_run` and `make_job`, checked and sorted by what they are for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tidemill.cluster.errors import UsageError
from tidemill.config.jobs.parsing import parse_options
from tidemill.config.units import parse_duration
from tidemill.inputs.names import suggest
from tidemill.model.errors import InputError
from tidemill.model.offers import ON_DEMAND, SPOT

IDLE_EXPIRY = "1h"
READY_TIMEOUT = "30m"
INSTALL_TIMEOUT = "40m"
WAIT_FOR_EARLIER = "10s"
# A task that names no size has a whole cloud machine anyway, and many of them must fit on a laptop.
LEAST_NEED = {"cpus": 0.05, "memory": "64MiB"}
_USERS = {"ubuntu": "ubuntu", "amazon": "ec2-user"}

_JOB_KEYS = (
    *("instance_type", "cpus", "memory", "gpus", "scratch", "pool", "queue", "priority", "env", "secret"),
    *("setup", "idle_expiry", "timeout", "grace"),
)
LAUNCH_KEYS = (
    *("ami", "ami_name", "image_owner", "availability_zone", "use_spot", "market", "ebs", "disk"),
    *("monitoring", "user_data", "linux_type", "ssh_user", "placement_group", "use_placement_group"),
    *("skip_efs_mount", "efs"),
)
_OWN_KEYS = ("install_script", "install_timeout", "launch_timeout", "ready_timeout", "wait_for_earlier")
KEYS = (*_JOB_KEYS, *LAUNCH_KEYS, *_OWN_KEYS)
# Of each pair, only one may be given. A job's replaces the other of its run.
_EXCLUSIVE_KEYS = (
    ("ami", "ami_name"),
    ("placement_group", "use_placement_group"),
    ("use_spot", "market"),
    ("linux_type", "ssh_user"),
    ("efs", "skip_efs_mount"),
)


@dataclass(frozen=True)
class Settings:
    job: dict[str, Any]  # options of the hold
    launch: dict[str, Any]  # keys of the pool that its cloud machines come from
    asks_for_cloud: bool
    shares_placement_group: bool
    install_script: str
    install_timeout_s: float
    launch_timeout_s: float | None
    ready_timeout_s: float
    wait_for_earlier_s: float


def read_settings(of_run: Mapping[str, Any], of_job: Mapping[str, Any]) -> Settings:
    given, own = _given(of_run), _given(of_job)
    for pair in _EXCLUSIVE_KEYS:
        if any(own.get(key) for key in pair):
            given = {key: value for key, value in given.items() if key not in pair}
    given.update(own)
    if not isinstance(script := given.get("install_script", ""), str):
        raise UsageError("install_script must be the text of a shell script.")

    def seconds(key: str, default: str = "") -> float:
        return parse_duration(given.get(key, default), key)

    try:
        return Settings(
            job=_job_options(given),
            launch=_launch_settings(given),
            asks_for_cloud=any(given.get(key) for key in LAUNCH_KEYS if key != "skip_efs_mount"),
            shares_placement_group=bool(given.get("use_placement_group")),
            install_script=script,
            install_timeout_s=seconds("install_timeout", INSTALL_TIMEOUT),
            launch_timeout_s=seconds("launch_timeout") if "launch_timeout" in given else None,
            ready_timeout_s=seconds("ready_timeout", READY_TIMEOUT),
            wait_for_earlier_s=seconds("wait_for_earlier", WAIT_FOR_EARLIER),
        )
    except InputError as error:
        raise UsageError(str(error)) from None


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Scripts pass their own command line's empty defaults along."""
    for key in options:
        if key not in KEYS:
            raise UsageError(f"There is no option {key!r}. {suggest(key, KEYS)}")
    for first, second in _EXCLUSIVE_KEYS:
        if options.get(first) and options.get(second):
            raise UsageError(f"{first} and {second} are both given. Keep one.")
    return {
        key: value
        for key, value in options.items()
        if value is not None and (value != "" or key == "install_script")
    }


def _job_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {"idle_expiry": IDLE_EXPIRY, **({} if "cpus" in given else LEAST_NEED)}
    options.update((key, given[key]) for key in _JOB_KEYS if key in given)
    if options["idle_expiry"] == "never":
        del options["idle_expiry"]
    parse_options(None, {**options, "hold": "check"})
    return options


def _launch_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("linux_type", "ubuntu") not in _USERS:
        raise UsageError(f"linux_type is {given['linux_type']!r}. Use ubuntu or amazon, or give ssh_user.")
    zone = given.get("availability_zone") or os.environ.get("ZONE")
    settings = {
        "market": SPOT if given.get("use_spot") else given.get("market", ON_DEMAND),
        "monitoring": bool(given.get("monitoring", True)),
        "image": given.get("ami") or given.get("ami_name"),
        "zones": [zone] if zone else None,
        "ssh_user": given.get("ssh_user") or _USERS.get(given.get("linux_type", "")),
        "launch_overrides": {"BlockDeviceMappings": given["ebs"]} if given.get("ebs") else None,
        **{key: given.get(key) for key in ("image_owner", "disk", "user_data", "placement_group", "efs")},
    }
    if "skip_efs_mount" in given and "efs" not in given:
        settings["efs"] = not given["skip_efs_mount"]
    return {key: value for key, value in settings.items() if value is not None}
