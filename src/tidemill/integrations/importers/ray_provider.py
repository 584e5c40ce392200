"""A Ray cluster file, switched to Tidemill's NodeProvider."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tidemill.config.value_types import number, whole
from tidemill.inputs.text import FilePath
from tidemill.integrations.importers.draft import Imported
from tidemill.integrations.importers.ray_file import (
    DEFAULT_IDLE_MINUTES,
    DEFAULT_MAX_WORKERS,
    PROVIDER_MODULE,
    RETIRED_KEYS,
    missing_software,
    read_ray_file,
)
from tidemill.integrations.importers.secrets import REDACTED, Secrets, is_secret_name
from tidemill.integrations.importers.sections import Section, is_blank
from tidemill.integrations.importers.writing import dump_yaml
from tidemill.integrations.ray.provider_keys import ignored_keys

_START = "ulimit -n 65536; ray start --object-manager-port=8076"
# Ray has defaults for its own providers only, and fails on an external one that lacks any of these.
_DEMANDED: Mapping[str, Any] = {
    "cluster_name": "default",
    "max_workers": DEFAULT_MAX_WORKERS,
    "upscaling_speed": 1.0,
    "idle_timeout_minutes": DEFAULT_IDLE_MINUTES,
    "auth": {"ssh_user": "ubuntu"},
    "docker": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "file_mounts_sync_continuously": False,
    "rsync_exclude": [],
    "rsync_filter": [],
    "initialization_commands": [],
    "setup_commands": [],
    "head_setup_commands": [],
    "worker_setup_commands": [],
    "head_start_ray_commands": [
        "ray stop",
        f"{_START} --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml",
    ],
    "worker_start_ray_commands": ["ray stop", f"{_START} --address=$RAY_HEAD_IP:6379"],
}
_COUNT, _AMOUNT = whole(0, 1 << 53), number(0, 1 << 53).then(lambda x: int(x) if x == int(x) else x)
_NUMBERS = {
    **dict.fromkeys(("min_workers", "max_workers"), _COUNT),
    **dict.fromkeys(("idle_timeout_minutes", "idle_timeout_s", "upscaling_speed"), _AMOUNT),
}
_HEADING = """\
# At `ray up`, Tidemill's node provider copies your Tidemill to the head, installs your version of Ray
# on each node that lacks Ray, and checks that the head can scale.
"""
_PER_TYPE = "Give each node type its min_workers and max_workers"
_PUT_BACK = "Put it back by hand, or have the command read it from a file that file_mounts copies"


def switch_provider(path: FilePath) -> Imported:
    document = read_ray_file(path)
    root = Section(document, document.data)
    secrets = Secrets(document.data)
    notes = [f"{place}: {remark}." for place, remark in missing_software(root)]
    notes += [
        f"{key}: left out; Ray no longer takes it. {_PER_TYPE}." for key in RETIRED_KEYS if key in root.data
    ]
    cluster = {key: value for key, value in root.data.items() if key not in RETIRED_KEYS}
    provider = root.child("provider").data
    if "aws_credentials" in provider:
        notes.append("provider.aws_credentials: left out; keys are never copied. Use an AWS profile.")
    notes += [f"provider.{key}: it has no effect; {cure}." for key, cure in ignored_keys(provider).items()]
    own = {key: value for key, value in provider.items() if key not in ("type", "module", "aws_credentials")}
    cluster["provider"] = {"type": "external", "module": PROVIDER_MODULE, **own}
    for key, default in _DEMANDED.items():
        if is_blank(cluster.get(key)) and cluster.get(key) != []:
            cluster[key] = default
    cluster |= {
        key: [value] for key, value in cluster.items() if key.endswith("_commands") and isinstance(value, str)
    }
    cluster |= {key: value for key, value in _numbers(root).items() if key in cluster}
    cluster["available_node_types"] = {
        type_name: {**node_type.data, **_numbers(node_type), "resources": node_type.child("resources").data}
        for type_name, node_type in root.child("available_node_types").children()
    }
    body = dump_yaml(_redacted(cluster, "", secrets, notes))
    return Imported(_HEADING + body, tuple(map(secrets.without_known, notes)))


def _numbers(section: Section) -> dict[str, Any]:
    """Checked, and without quotes, as Ray refuses a number that is text."""
    return {
        key: section.take(key, kind)
        for key, kind in _NUMBERS.items()
        if key in section.data and section.has(key)
    }


def _redacted(value: Any, place: str, secrets: Secrets, notes: list[str], is_secret: bool = False) -> Any:
    if isinstance(value, Mapping):
        # A tag has its name in Key, and its secret in Value.
        names = {key: str(value.get("Key", "")) if key == "Value" else key for key in value}
        return {
            key: _redacted(item, f"{place}.{key}".lstrip("."), secrets, notes, is_secret_name(names[key]))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_redacted(item, f"{place}[{index}]", secrets, notes) for index, item in enumerate(value)]
    if isinstance(value, str) and (is_secret or secrets.found_in(value)):
        notes.append(f"{place}: what looks like a secret was replaced by {REDACTED}. {_PUT_BACK}.")
        return REDACTED if is_secret else secrets.redact(value)
    return value
