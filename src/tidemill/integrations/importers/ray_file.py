"""Reads a Ray cluster file for AWS, and brings its older forms up to today's."""

from __future__ import annotations

from typing import Any

from tidemill.config.value_types import name
from tidemill.inputs.names import shown
from tidemill.inputs.text import FilePath
from tidemill.inputs.yaml_text import Document, read_yaml
from tidemill.integrations.importers.sections import Section

PROVIDER_MODULE = "tidemill.integrations.ray.NodeProvider"
HEAD_TYPE = "ray.head.default"
WORKER_TYPE = "ray.worker.default"
# What Ray assumes for its own AWS provider.
DEFAULT_MAX_WORKERS = 2
DEFAULT_IDLE_MINUTES = 5
_DEFAULT_HEAD = {
    "InstanceType": "m5.large",
    "BlockDeviceMappings": [{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 256}}],
}
_DEFAULT_WORKER = {"InstanceType": "m5.large", "InstanceMarketOptions": {"MarketType": "spot"}}
# Ray no longer knows these, and refuses a file that has them.
RETIRED_KEYS = (
    *("initial_workers", "autoscaling_mode", "target_utilization_fraction", "worker_default_node_type"),
    "min_workers",
)


def read_ray_file(path: FilePath) -> Document:
    """Its data always has available_node_types, and a head_node_type that is among them."""
    document = read_yaml(path)
    root = Section(document, document.data)
    _check_provider(root)
    if not root.has("available_node_types"):
        document.data["available_node_types"] = _legacy_node_types(root)
        document.data["head_node_type"] = HEAD_TYPE
        document.data.pop("min_workers", None)
    else:
        node_types = root.child("available_node_types")
        head = root.take("head_node_type", name(), HEAD_TYPE)
        if head not in node_types.data:
            raise root.error(
                f"there is no node type {shown(head)}. Name the head's type here.", "head_node_type"
            )
        document.data["head_node_type"] = head
        _fill_from_legacy(root, node_types, head)
    for key in ("head_node", "worker_nodes"):
        document.data.pop(key, None)
    return document


def _check_provider(root: Section) -> None:
    if not root.has("provider"):
        raise root.error("there is no 'provider' section. Give a Ray cluster's YAML file.")
    provider = root.child("provider")
    kind = provider.take("type", name(), "")
    if kind.lower() != "aws" and provider.take("module") != PROVIDER_MODULE:
        raise provider.error(
            f"Tidemill rents from AWS only, and this is {shown(kind)}. Give a file for 'aws'.", "type"
        )


def _legacy_node_types(root: Section) -> dict[str, Any]:
    head, worker = (dict(root.child(key).data) for key in ("head_node", "worker_nodes"))
    return {
        HEAD_TYPE: {"resources": head.pop("resources", None) or {}, "node_config": head or _DEFAULT_HEAD},
        WORKER_TYPE: {
            "resources": worker.pop("resources", None) or {},
            "min_workers": root.take("min_workers", default=0),
            "node_config": worker or _DEFAULT_WORKER,
        },
    }


def _fill_from_legacy(root: Section, node_types: Section, head: str) -> None:
    """For a while Ray took both forms, with head_node and worker_nodes as defaults for the types."""
    for type_name, node_type in node_types.children():
        defaults = root.child("head_node" if type_name == head else "worker_nodes").data
        if defaults:
            node_config = {**defaults, **node_type.child("node_config").data}
            node_types.data[type_name] = {**node_type.data, "node_config": node_config}
