"""Reads a Ray cluster file for AWS, and brings its older forms up to today's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from tidemill.config.value_types import name
from tidemill.inputs.names import shown
from tidemill.inputs.text import FilePath
from tidemill.inputs.yaml_text import Document, read_yaml
from tidemill.integrations.importers.sections import Section, is_blank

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
_USES_CONDA = re.compile(r"\bconda (?:activate|create|env|install|run)|source activate")
_BRINGS_CONDA = re.compile(
    r"(?:conda|forge)[\w.${}()-]*\.sh\b(?<!/conda\.sh)|micromamba|install\b.* conda\b", re.I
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


def uses_docker(root: Section) -> bool:
    """Older files turn it off with empty names."""
    docker = root.data.get("docker")
    return isinstance(docker, dict) and any(
        not is_blank(docker.get(key)) for key in ("container_name", "image", "head_image")
    )


def missing_software(root: Section) -> Iterator[tuple[str, str]]:
    """Where a node type counts on what only Ray's default image has: the place, and what to do."""
    commands = str([value for key, value in root.data.items() if key.endswith("_commands")])
    if uses_docker(root) or not _USES_CONDA.search(commands) or _BRINGS_CONDA.search(commands):
        return
    for type_name, node_type in root.data["available_node_types"].items():
        node_config = node_type.get("node_config") or {} if isinstance(node_type, dict) else {}
        if "LaunchTemplate" not in node_config and not str(node_config.get("ImageId")).startswith("ami-"):
            yield (
                f"available_node_types.{type_name}",
                "the commands use conda, which Tidemill's default images lack. Install it in the first "
                "setup command, or name an image that has it",
            )


def _check_provider(root: Section) -> None:
    if not root.has("provider"):
        raise root.error("there is no 'provider' section. Give a Ray cluster's YAML file.")
    provider = root.child("provider")
    kind = provider.take("type", name(), "")
    if kind.lower() != "aws" and provider.take("module") != PROVIDER_MODULE:
        cure = (
            "For machines of your own, run `tidemill init ssh`"
            if kind == "local"
            else "Give a file for 'aws'"
        )
        raise provider.error(f"Tidemill rents from AWS only, and this is {shown(kind)}. {cure}.", "type")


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
