"""Tells Ray what each node type has, from its instance type."""

from __future__ import annotations

import copy
from collections.abc import Iterable

from tidemill.integrations.ray.account import open_account
from tidemill.model.errors import InputError
from tidemill.model.resources import MIB
from tidemill.providers.ec2.aws.session import Aws, Json

# Ray keeps this much of a node's memory for its object store.
OBJECT_STORE_SHARE = 0.3
_FROM_TEMPLATE = (
    *("InstanceType", "ImageId", "KeyName", "IamInstanceProfile", "InstanceMarketOptions"),
    *("SecurityGroupIds", "NetworkInterfaces", "TagSpecifications", "Placement"),
)


def fill_out(cluster_config: Json) -> Json:
    """What the file states itself is kept."""
    config = copy.deepcopy(cluster_config)
    node_types = config.get("available_node_types") or {}
    aws = open_account(config["provider"])
    names = {
        name: instance_type_of(name, with_template(aws, one["node_config"]))
        for name, one in node_types.items()
    }
    described = describe_types(aws, names.values())
    for name, node_type in node_types.items():
        found = _resources(described[names[name]], is_head=name == config.get("head_node_type"))
        node_type["resources"] = found | (node_type.get("resources") or {})
    return config


def describe_types(aws: Aws, names: Iterable[str]) -> dict[str, Json]:
    wanted = sorted(set(names))
    found = aws.pages("DescribeInstanceTypes", InstanceTypes=wanted) if wanted else ()
    return {described["InstanceType"]: described for described in found}


def instance_type_of(name: str, node_config: Json) -> str:
    if "InstanceType" not in node_config:
        raise InputError(f"node type {name} names no instance type. Add InstanceType to its node_config.")
    return str(node_config["InstanceType"])


def with_template(aws: Aws, node_config: Json) -> Json:
    """Adds what the node_config's launch template settles, so that no default overrides it."""
    if "LaunchTemplate" not in node_config:
        return node_config
    template = dict(node_config["LaunchTemplate"])
    version = str(template.pop("Version", "$Default"))
    (found,) = aws.call("DescribeLaunchTemplateVersions", Versions=[version], **template)[
        "LaunchTemplateVersions"
    ]
    settled = {key: value for key, value in found["LaunchTemplateData"].items() if key in _FROM_TEMPLATE}
    return settled | node_config | {"LaunchTemplate": template | {"Version": version}}


def _resources(described: Json, is_head: bool) -> dict[str, int]:
    found = {"CPU": described["VCpuInfo"]["DefaultVCpus"]}
    if not is_head:  # the head needs its memory for Ray itself
        found["memory"] = int(described["MemoryInfo"]["SizeInMiB"] * MIB * (1 - OBJECT_STORE_SHARE))
    for gpu in described.get("GpuInfo", {}).get("Gpus", ()):
        if count := gpu.get("Count") or gpu.get("LogicalGpuCount"):
            found |= {"GPU": count, f"accelerator_type:{gpu['Name']}": 1}
    for device in described.get("NeuronInfo", {}).get("NeuronDevices", ()):
        cores = device["Count"] * device["CoreInfo"]["Count"]
        found |= {"neuron_cores": cores, "accelerator_type:aws-neuron-core": 1}
    return found
