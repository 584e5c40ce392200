"""Reads the aws_autoscaler.yaml of ClearML, or of Trains before it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from tidemill.config.limits import MAX_ARGUMENT_BYTES
from tidemill.config.pools import MAX_POOL_NODES
from tidemill.config.units import MAX_DURATION_S, describe_duration
from tidemill.config.value_types import (
    FLAG,
    BadValue,
    ValueType,
    as_text,
    expected,
    list_of,
    name,
    number,
    text,
    whole,
)
from tidemill.inputs.names import shown, suggest
from tidemill.inputs.text import FilePath
from tidemill.inputs.yaml_text import Document, parse_yaml, read_yaml
from tidemill.integrations.importers.launch_request import ROOT_DEVICES, region_of_zone, settings_from
from tidemill.integrations.importers.sections import Section
from tidemill.model.errors import InputError
from tidemill.providers.ec2.settings import EC2, Credentials

_TEXT = text(MAX_ARGUMENT_BYTES, may_be_empty=True)
_WORD = name(max_chars=2048)
_MINUTES = number(0, MAX_DURATION_S / 60).then(lambda minutes: minutes * 60)
_CAP = whole(0, MAX_POOL_NODES)
_DEFAULT_DISK_GIB = 80


class QueueEntry(NamedTuple):
    resource: str
    cap: int  # the most machines of this resource for the queue


@dataclass(frozen=True)
class Resource:
    name: str
    instance_type: str
    cpu_only: bool  # the agent is to be shown no GPU
    launch: Mapping[str, Any] = field(repr=False)  # as the keys of a pool


@dataclass(frozen=True)
class ClearmlFile:
    queues: Mapping[str, tuple[QueueEntry, ...]]  # each with its resources in order of preference
    resources: Mapping[str, Resource]
    region: str | None
    workers_prefix: str
    docker_image: str  # empty for no Docker
    max_idle_s: float
    max_spin_up_s: float
    polling_interval_s: float
    git_user: str
    git_pass: str = field(repr=False)
    credentials: Credentials | None = field(repr=False)  # None for botocore's own chain
    extra_conf: str = field(repr=False)  # to append to clearml.conf
    bash_script: str = field(repr=False)  # to run as root before the agent starts
    unmapped: tuple[str, ...]  # keys that nothing here stands for

    def pool_settings(self, resource: str) -> dict[str, Any]:
        """A resource as the settings of a pool. They hold the file's AWS keys, if it has any."""
        launch = self.resources[resource].launch
        caps = [
            entry.cap for entries in self.queues.values() for entry in entries if entry.resource == resource
        ]
        settings = {
            "provider": EC2,
            "region": self.region or region_of_zone(launch.get("zones", ())),
            **launch,
            "max_nodes": min(sum(caps), MAX_POOL_NODES),
            "idle_timeout": describe_duration(self.max_idle_s),
            "keep_stopped": "0s",  # ClearML terminates what it no longer needs
            "boot_timeout": describe_duration(max(self.max_spin_up_s, 1)),
            "credentials": self.credentials and asdict(self.credentials),
        }
        return {key: value for key, value in settings.items() if value not in (None, [])}


def read_clearml_file(path: FilePath) -> ClearmlFile:
    return clearml_file_of(read_yaml(path))


def clearml_file_of(document: Document) -> ClearmlFile:
    root = Section(document, document.data)
    if not root.has("configurations"):
        raise root.error("there is no 'configurations' section. Give the file of ClearML's AWS autoscaler.")
    hyper, configurations = root.child("hyper_params"), root.child("configurations")
    hyper.skip("cloud_provider", "use_iam_instance_profile")  # ClearML ignores them too
    profile = _instance_profile(hyper)
    unmapped: list[str] = []
    resources = {
        key: _resource(key, section, profile, unmapped)
        for key, section in configurations.child("resource_configurations").children()
    }
    confs = [configurations.take(key, _TEXT, "") for key in ("extra_clearml_conf", "extra_trains_conf")]
    git_user, git_pass = hyper.take("git_user", _TEXT, ""), hyper.take("git_pass", _TEXT, "")
    return ClearmlFile(
        queues=_queues(configurations.child("queues"), resources),
        resources=resources,
        region=hyper.take("cloud_credentials_region", _WORD),
        workers_prefix=hyper.take("workers_prefix", _WORD, "dynamic_worker"),
        docker_image=hyper.take("default_docker_image", _TEXT, "").strip(),
        max_idle_s=hyper.take("max_idle_time_min", _MINUTES, 15 * 60.0),
        max_spin_up_s=hyper.take("max_spin_up_time_min", _MINUTES, 30 * 60.0),
        polling_interval_s=hyper.take("polling_interval_time_min", _MINUTES, 5 * 60.0),
        git_user=os.environ.get("CLEARML_AUTOSCALER_GIT_USER") or git_user,
        git_pass=os.environ.get("CLEARML_AUTOSCALER_GIT_PASSWORD") or git_pass,
        credentials=_credentials(hyper, unmapped),
        extra_conf=confs[0] or confs[1],
        bash_script=configurations.take("extra_vm_bash_script", _TEXT, ""),
        unmapped=(*root.leftovers(), *unmapped),
    )


def _credentials(hyper: Section, unmapped: list[str]) -> Credentials | None:
    key, secret, token = (
        hyper.take(f"cloud_credentials_{part}", _TEXT) for part in ("key", "secret", "token")
    )
    if hyper.take("use_credentials_chain", FLAG, False):
        return None
    if not (key and secret):  # the default credentials may be another account's, so half a pair is named
        given = {"key": key, "secret": secret, "token": token}
        unmapped += [hyper.place(f"cloud_credentials_{part}") for part, value in given.items() if value]
        return None
    return Credentials(key, secret, token)


def _instance_profile(section: Section) -> dict[str, str]:
    arn, profile_name = section.take("iam_arn", _WORD), section.take("iam_name", _WORD)
    return {"Arn": arn} if arn else {"Name": profile_name} if profile_name else {}


def _queues(section: Section, resources: Mapping[str, Resource]) -> dict[str, tuple[QueueEntry, ...]]:
    def read_entry(pair: object) -> QueueEntry:
        if not isinstance(pair, list) or len(pair) != 2:
            raise expected("a resource and its most machines, such as [gpu, 2]", pair)
        if (resource := as_text(pair[0])) not in resources:
            raise BadValue(f"there is no resource {shown(resource)}. {suggest(resource, resources)}")
        return QueueEntry(resource, _CAP.read(pair[1]))

    queues = {queue: section.take(queue, list_of(ValueType(read_entry, {})), ()) for queue in section.data}
    if not any(queues.values()):
        raise section.error("no queue has a resource. Add one, such as 'default: [[gpu, 2]]'.")
    return queues


def _resource(key: str, section: Section, profile: Mapping[str, str], unmapped: list[str]) -> Resource:
    instance_type = section.take("instance_type", _WORD)
    if not instance_type:
        raise section.error("'instance_type' is missing. Add it.")
    subnet, zone = section.take("subnet_id", _WORD), section.take("availability_zone", _WORD)
    tags = section.take("tags", ValueType(_read_tags, {}), [])
    request = {
        "InstanceType": instance_type,
        "ImageId": section.take("ami_id", _WORD),
        "InstanceMarketOptions": {"MarketType": "spot"} if section.take("is_spot", FLAG) else None,
        "SubnetId": subnet,
        "Placement": {"AvailabilityZone": zone} if zone and not subnet else None,
        "KeyName": section.take("key_name", _WORD),
        "SecurityGroupIds": list(
            section.take("security_group_ids", list_of(_TEXT.then(str.strip), commas=True), ())
        ),
        "IamInstanceProfile": _instance_profile(section) or dict(profile),
        "BlockDeviceMappings": _volumes(section),
        "Monitoring": {"Enabled": True} if section.take("enable_monitoring", FLAG) else None,
        "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}],
    }
    extra = section.take("extra_configurations", ValueType(_read_extra, {}), {})
    try:
        imported = settings_from(_merged(request, extra))
    except BadValue as problem:
        raise section.error(problem.message, "extra_configurations", *problem.path) from None
    unmapped += [section.place("extra_configurations", parameter) for parameter in imported.unmapped]
    return Resource(key, instance_type, section.take("cpu_only", FLAG, False), imported.settings)


def _volumes(section: Section) -> list[dict[str, Any]]:
    device, snapshot = section.take("ebs_device_name", _WORD), section.take("ebs_snapshot_id", _WORD)
    size_gib, kind = section.take("ebs_volume_size", whole(1, 65536)), section.take("ebs_volume_type", _WORD)
    if not device and not size_gib:
        return []
    volume = (
        {"SnapshotId": snapshot}
        if snapshot
        else {"VolumeSize": size_gib or _DEFAULT_DISK_GIB, "VolumeType": kind or "gp3"}
    )
    return [{"DeviceName": device or ROOT_DEVICES[0], "Ebs": {**volume, "DeleteOnTermination": True}}]


def _read_tags(value: object) -> list[dict[str, str]]:
    if isinstance(value, Mapping):
        return [{"Key": key, "Value": as_text(item or "")} for key, item in value.items()]
    pairs = [part.partition("=") for part in list_of(_TEXT, commas=True).read(value)]
    if not all(equals for _, equals, _ in pairs):
        raise BadValue("expected tags in the form 'team=vision, project=faces'.")
    return [{"Key": key.strip(), "Value": item.strip()} for key, _, item in pairs]


def _read_extra(value: object) -> dict[str, Any]:
    """A mapping, or the same as JSON text, which is how ClearML's web form saves it."""
    if isinstance(value, str):
        with suppress(InputError):
            value = parse_yaml(value, "").data
    if not isinstance(value, Mapping):
        raise BadValue("expected a mapping of RunInstances parameters.")
    return dict(value)


def _merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in extra.items():
        if isinstance(value, Mapping) and isinstance(result.get(key), Mapping):
            value = _merged(result[key], value)
        elif key == "TagSpecifications" and isinstance(value, list):
            value = [*value, *result.get(key, ())]
        result[key] = value
    return result
