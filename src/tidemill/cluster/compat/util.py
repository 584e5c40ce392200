"""The helpers that launchers call. Those that reach AWS need boto3."""

from __future__ import annotations

import importlib
import os
import random
import re
import signal
import string
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, TypeVar

from tidemill.client.client import Client
from tidemill.cluster.compat.configured_pools import renting_pools
from tidemill.cluster.errors import ClusterError, UsageError
from tidemill.cluster.held_machines import hold_name
from tidemill.common.waiting import polls
from tidemill.config.home import Home

DEFAULT_RESOURCE_NAME = "nexus"
DEFAULT_UNIX_DEVICE = "/dev/xvdq"
EMPTY_NAME = "noname"
LOGDIR_ROOT = "/efs/runs"
WAIT_INTERVAL_SEC, WAIT_TIMEOUT_SEC = 1, 20
ATTACH_WAIT_INTERVAL_SEC, ATTACH_TIMEOUT_SEC = 5, 600
_LIVE_STATES = ("running", "stopped")
# The original's other helpers, by what to do in their place.
_REPLACED = {
    "Tidemill makes the key and the file system. Name your own in the pool's settings.": (
        *("create_efs", "delete_efs_id", "get_keypair_name"),
    ),
    "Use make_job(use_spot=True).": ("create_spot_instances", "wait_on_fulfillment"),
    "Use task.run, task.upload or `tidemill ssh`.": (
        "SshClient",
        "ssh_to_host",
        "make_ssh_command",
        "put_dir",
    ),
}

_T = TypeVar("_T")


def __getattr__(name: str) -> Any:
    cure = next((cure for cure, names in _REPLACED.items() if name in names), "Copy it into your script.")
    raise AttributeError(f"Tidemill's util has no {name}. {cure}")


def _require(is_true: object, complaint: str) -> None:
    if not is_true:
        raise UsageError(complaint)


# Names


def validate_aws_name(name: str) -> None:
    _require(re.fullmatch(r"[A-Za-z0-9+,\-=._:/@]{0,127}", name), f"{name!r} cannot be a name in AWS.")


def validate_resource_name(name: str) -> None:
    _require(re.fullmatch("[a-z0-9]{1,30}", name), f"{name!r} is not 1 to 30 of a-z and 0-9.")


def validate_run_name(name: str) -> None:
    validate_aws_name(name)
    _require(0 < len(name) <= 30, f"A run's name has 1 to 30 characters, unlike {name!r}.")


validate_name = validate_run_name


def get_resource_name(default: str = DEFAULT_RESOURCE_NAME) -> str:
    return os.environ.get("RESOURCE_NAME", default)


def format_job_name(role: str, run_name: str) -> str:
    return f"{role}.{run_name}"


def format_task_name(task_id: int, job_name: str, run_name: str | None = None) -> str:
    return f"{task_id}.{format_job_name(job_name, run_name) if run_name else job_name}"


def parse_job_name(name: str) -> tuple[int, str] | tuple[None, None]:
    """Of a task's name, its number and its job's name."""
    number, _, job_name = name.partition(".")
    if "." not in job_name:
        return None, None
    return int(number) if number.isdecimal() else -1, job_name


def make_name(name: str) -> list[dict[str, str]]:
    return [{"Key": "Name", "Value": name}]


def get_name(tags_or_instance_or_id: Any) -> str:
    given = tags_or_instance_or_id
    owner = create_ec2_resource().Instance(given) if isinstance(given, str) else given
    if not (tags := getattr(owner, "tags", owner)):
        return EMPTY_NAME
    return next((str(tag["Value"]) for tag in tags if tag["Key"] == "Name"), "")


def retrieve_tags_with_retries(instance: Any) -> Any:
    return instance.tags


def get_parsed_job_name(tags_or_instance: Any) -> tuple[int, str] | tuple[None, None]:
    return parse_job_name(get_name(tags_or_instance))


def random_id(N: int = 5) -> str:
    return "".join(random.choice(string.digits + string.ascii_lowercase) for _ in range(N))


# Times


def now_micros() -> int:
    return time.time_ns() // 1000


def current_timestamp() -> str:
    return datetime.now().isoformat(" ", "microseconds")


def toseconds(dt: datetime) -> float:
    return dt.replace(tzinfo=dt.tzinfo or timezone.utc).timestamp()


seconds_from_datetime = toseconds


class timeit:
    """Prints how long its block took."""

    def __init__(self, tag: str = "") -> None:
        self.tag = tag

    def __enter__(self) -> timeit:
        self.start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.end = time.perf_counter()
        print(f"{self.tag} took {(self.end - self.start) * 1000:.2f} ms")


# Small tools


def loge(message: str, args: object = None) -> None:
    print(current_timestamp(), message % args if args else message, file=sys.stderr)


def install_pdb_handler() -> None:
    """Ctrl-\\ then enters the debugger."""
    signal.signal(signal.SIGQUIT, lambda _, frame: importlib.import_module("pdb").Pdb().set_trace(frame))


def merge_kwargs(kwargs1: Mapping[str, Any], kwargs2: Mapping[str, Any]) -> dict[str, Any]:
    both = sorted(kwargs1.keys() & kwargs2.keys())
    _require(not both, f"{', '.join(both)} is given twice.")
    return {**kwargs1, **kwargs2}


def chunks(l: Sequence[_T], n: int) -> Iterator[Sequence[_T]]:  # noqa: E741
    return (l[start : start + n] for start in range(0, len(l), n))


def is_list_or_tuple(value: object) -> bool:
    return isinstance(value, list | tuple)


def get1(items: Sequence[Mapping[str, Any]], **kwargs: Any) -> Any:
    """Of the one item that has the given values, the value of the key that is given as -1."""
    wanted = [key for key, value in kwargs.items() if value == -1]
    _require(len(wanted) == 1, "Give exactly one key the value -1.")
    del kwargs[wanted[0]]
    found = [item[wanted[0]] for item in items if all(item[key] == kwargs[key] for key in kwargs)]
    _require(len(found) <= 1, f"{len(found)} items match {kwargs}.")
    return found[0] if found else None


def no_op(*args: object, **kwargs: object) -> None:
    pass


class NoOp:
    def __getattr__(self, name: str) -> Any:
        return no_op


# The account


def _pool_setting(key: str) -> str | None:
    return next((getattr(pool, key, None) for pool in renting_pools(Client())), None)


def get_region() -> str | None:
    """Where jobs go: the region of the first EC2 pool, or with none the default of your AWS settings."""
    import botocore.session

    return _pool_setting("region") or botocore.session.Session().get_config_variable("region")


def get_zone() -> str:
    zone, region = os.environ.get("ZONE", ""), get_region()
    _require(zone, "Set the variable ZONE to an availability zone, such as us-east-1a.")
    _require(zone.startswith(region or ""), f"ZONE is {zone}, which is not in the region {region}.")
    return zone


def get_session() -> Any:
    try:
        boto3 = importlib.import_module("boto3")
    except ImportError:
        raise UsageError("This needs boto3. Run `pip install boto3`.") from None
    return boto3.Session(region_name=get_region(), profile_name=_pool_setting("profile"))


def create_ec2_client() -> Any:
    return get_session().client("ec2")


def create_efs_client() -> Any:
    return get_session().client("efs")


def create_ec2_resource() -> Any:
    return get_session().resource("ec2")


def get_account_number() -> str:
    return str(get_session().client("sts").get_caller_identity()["Account"])


def get_available_zones() -> list[str]:
    zones = create_ec2_client().describe_availability_zones()["AvailabilityZones"]
    return [zone["ZoneName"] for zone in zones if zone["State"] == "available"]


def is_good_response(response: Mapping[str, Any]) -> bool:
    return response["ResponseMetadata"]["HTTPStatusCode"] in range(200, 300)


def get_keypair_fn(keypair_name: str = "") -> str:
    """The private key with which this home logs in to its EC2 machines."""
    return str(Home.from_env().path / "ec2" / "id_ed25519")


def get_vpc_dict() -> dict[str, Any]:
    return _by_name(create_ec2_resource().vpcs.all())


def get_gateway_dict(vpc: Any) -> dict[str, Any]:
    return _by_name(vpc.internet_gateways.all())


def get_subnet_dict(vpc: Any) -> dict[str, Any]:
    return {subnet.availability_zone: subnet for subnet in vpc.subnets.all()}


def get_security_group_dict() -> dict[str, Any]:
    return _by_name(create_ec2_resource().security_groups.all())


def get_placement_group_dict() -> dict[str, Any]:
    return {group.name: group for group in create_ec2_resource().placement_groups.all()}


def get_keypair_dict() -> dict[str, Any]:
    return {pair.name: pair for pair in create_ec2_resource().key_pairs.all()}


def get_efs_dict() -> dict[str, str]:
    """The ids of the file systems that have a name."""
    found = create_efs_client().get_paginator("describe_file_systems").paginate().search("FileSystems")
    return {each["Name"]: each["FileSystemId"] for each in found if each.get("Name")}


def get_mount_targets_dict(efs_id: str) -> dict[str, str]:
    targets = create_efs_client().describe_mount_targets(FileSystemId=efs_id)["MountTargets"]
    return {each["AvailabilityZoneName"]: each["MountTargetId"] for each in targets}


def get_mount_targets_list(efs_id: str) -> list[str]:
    return list(get_mount_targets_dict(efs_id).values())


def maybe_create_resources(args: object = None) -> None:
    """Does nothing: Tidemill makes the key, security group and file system that a launch needs."""


def maybe_create_placement_group(name: str = "", max_retries: int = 10) -> None:
    """Does nothing: `make_job(placement_group=name)` makes the group if it is missing."""


# Instances, images and volumes


def _only(found: Sequence[_T], what: str) -> _T:
    _require(len(found) == 1, f"Expected one {what}, and found {len(found)}.")
    return found[0]


def _instances(states: Sequence[str]) -> list[Any]:
    filters = [{"Name": "instance-state-name", "Values": list(states)}]
    return list(create_ec2_resource().instances.filter(Filters=filters))


def get_state(instance: Any) -> str:
    return str(instance.state["Name"])


def get_username(instance: Any) -> str:
    return os.environ.get("USERNAME") or _pool_setting("ssh_user") or "ubuntu"


def get_instances(fragment: str, verbose: bool = True, filter_by_key: bool = True) -> list[Any]:
    """Those that run and have `fragment` in their name, id or address, the newest first.

    With `filter_by_key`, only those that Tidemill holds for you.
    """
    own = _own_instance_ids() if filter_by_key else None
    found = [
        each
        for each in _instances(["running"])
        if (own is None or each.id in own)
        and fragment in f"{get_name(each)}\n{each.id}\n{each.public_ip_address}\n{each.private_ip_address}"
    ]
    return sorted(found, key=lambda each: each.launch_time, reverse=True)


def _own_instance_ids() -> set[str | None]:
    client = Client()
    prefix = hold_name(client.connection.get("/me")["user"], "")
    return {node.instance_id for node in client.nodes() if (node.held_by or "").startswith(prefix)}


def get_instance(fragment: str, verbose: bool = False, filter_by_key: bool = True) -> Any:
    return _only(get_instances(fragment, verbose, filter_by_key), f"instance with {fragment!r}")


def lookup_aws_instances(
    job_name: str, states: Sequence[str] = _LIVE_STATES, instance_type: str | None = None
) -> list[Any]:
    own = _own_instance_ids()
    found = [
        each for each in _instances(states) if each.id in own and get_parsed_job_name(each)[1] == job_name
    ]
    others = {each.instance_type for each in found} - {instance_type} if instance_type else set()
    _require(not others, f"The job {job_name} exists with type {', '.join(others)}, not {instance_type}.")
    return found


def get_instance_ip_map() -> dict[str, str]:
    return {each.id: each.private_ip_address for each in _instances(["running"])}


def get_instance_dict() -> dict[str, list[Any]]:
    by_name: dict[str, list[Any]] = {}
    for each in _instances(["running"]):
        by_name.setdefault(get_name(each), []).append(each)
    return by_name


def lookup_ami_id(wildcard: str) -> Any:
    images = create_ec2_resource().images.filter(Filters=[{"Name": "name", "Values": [wildcard]}])
    return _only(list(images), f"image named {wildcard!r}")


def _by_name(resources: Any) -> dict[str, Any]:
    return {name: each for each in resources if (name := get_name(each)) not in ("", EMPTY_NAME)}


def get_volume_dict() -> dict[str, Any]:
    return _by_name(create_ec2_resource().volumes.all())


def get_snapshot_dict() -> dict[str, Any]:
    return _by_name(create_ec2_resource().snapshots.filter(OwnerIds=["self"]))


def lookup_volume(name: str) -> Any:
    volumes = create_ec2_resource().volumes.all()
    return _only([each for each in volumes if name in (each.id, get_name(each))], f"volume {name!r}")


def wait_until_available(resource: Any) -> None:
    for _ in polls(WAIT_TIMEOUT_SEC, WAIT_INTERVAL_SEC):
        resource.load()
        if resource.state == "available":
            return
    raise ClusterError(f"{resource} is {resource.state} after {WAIT_TIMEOUT_SEC} s.")


def attach_volume(vol: Any, instance: Any, device: str = DEFAULT_UNIX_DEVICE) -> None:
    """Waits while the volume is being detached elsewhere, or the instance is starting."""
    for _ in polls(ATTACH_TIMEOUT_SEC, ATTACH_WAIT_INTERVAL_SEC):
        if any(each["InstanceId"] == instance.id for each in vol.attachments):
            return
        try:
            vol.attach_to_instance(InstanceId=instance.id, Device=device)
            return
        except vol.meta.client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] not in ("VolumeInUse", "IncorrectState"):
                raise
        vol.reload()
    raise ClusterError(f"{vol.id} could not be attached in {ATTACH_TIMEOUT_SEC} s. Detach it first.")


def mount_volume(volume: Any, task: Any, mount_directory: str, device: str = DEFAULT_UNIX_DEVICE) -> None:
    """Waits for the device to appear. `mount_directory` is shell text, so `~/data` works."""
    task.run(
        f"mountpoint -q {mount_directory} || {{ "
        f"timeout {ATTACH_TIMEOUT_SEC} sh -c 'until [ -b {device} ]; do sleep 1; done'; "
        f"sudo mkdir -p {mount_directory} && sudo mount {device} {mount_directory} && "
        f"sudo chown $(id -un) {mount_directory}; }}",
        max_wait_sec=ATTACH_TIMEOUT_SEC + WAIT_TIMEOUT_SEC,
    )
