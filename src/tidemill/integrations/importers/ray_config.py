"""A Ray cluster file as a config.yaml: a pool for each node type."""

from __future__ import annotations

from typing import Any

from tidemill.config.limits import MAX_ARGUMENT_BYTES
from tidemill.config.pools import MAX_POOL_NODES
from tidemill.config.units import MAX_DURATION_S, describe_duration
from tidemill.config.value_types import FLAG, BadValue, ValueType, list_of, name, number, text, whole
from tidemill.inputs.text import FilePath
from tidemill.integrations.importers.draft import Draft, Imported
from tidemill.integrations.importers.launch_request import region_of_zone, settings_from
from tidemill.integrations.importers.ray_file import DEFAULT_IDLE_MINUTES, DEFAULT_MAX_WORKERS, read_ray_file
from tidemill.integrations.importers.secrets import Secrets
from tidemill.integrations.importers.sections import Section
from tidemill.model.spec import DEFAULT_QUEUE
from tidemill.providers.ec2.settings import EC2

_COUNT = whole(0, 1 << 53).then(lambda count: min(count, MAX_POOL_NODES - 1))
_COMMAND = text(MAX_ARGUMENT_BYTES, may_be_empty=True)
_COMMANDS = ValueType(
    lambda value: [_COMMAND.read(c) for c in (value if isinstance(value, list) else [value])], {}
)
_SNAPSHOT = "each job gets a snapshot of its workdir; see .tidemillignore"
_ENGINE = "`tidemill run --engine ray` starts Ray"
_LEFT_OUT = {
    "cluster_name": "a Tidemill home has one fleet",
    "upscaling_speed": "Tidemill rents what the waiting jobs need at once",
    "docker": "give the image to each job, with --image",
    "file_mounts": _SNAPSHOT,
    "cluster_synced_files": _SNAPSHOT,
    "file_mounts_sync_continuously": _SNAPSHOT,
    "rsync_exclude": _SNAPSHOT,
    "rsync_filter": _SNAPSHOT,
    "head_start_ray_commands": _ENGINE,
    "worker_start_ray_commands": _ENGINE,
}


def import_ray(path: FilePath) -> Imported:
    document = read_ray_file(path)
    root = Section(document, document.data)
    draft = Draft(Secrets(document.data))
    for key in filter(root.has, _LEFT_OUT):
        draft.unmapped([key], _LEFT_OUT[key])
    root.skip(*_LEFT_OUT)
    shared = _shared_settings(root, draft)
    head = root.take("head_node_type")
    most_workers = root.take("max_workers", _COUNT, DEFAULT_MAX_WORKERS)
    node_types = sorted(root.child("available_node_types").children(), key=lambda entry: entry[0] == head)
    for type_name, node_type in node_types:
        settings = {
            **shared,
            **_launch_settings(node_type, draft),
            **_counts(node_type, type_name == head, most_workers, draft),
            "setup": _setup(root, node_type, type_name == head, draft),
        }
        idle_s = node_type.take("idle_timeout_s", number(0, 1 << 53))
        if idle_s is not None:
            settings["idle_timeout"] = describe_duration(min(idle_s, MAX_DURATION_S))
        draft.add_pool(type_name, settings, node_type.place())
    if sum(pool["max_nodes"] for pool in draft.pools.values()) > most_workers + 1:
        draft.note("max_workers", "it caps each pool, not their sum. Cap the fleet with budget.hourly_usd")
    draft.queues[DEFAULT_QUEUE] = list(draft.pools)
    draft.unmapped(root.leftovers())
    return draft.finish("Imported from a Ray cluster file. Add a budget before you use it.")


def _shared_settings(root: Section, draft: Draft) -> dict[str, Any]:
    provider, auth = root.child("provider"), root.child("auth")
    provider.skip("type", "module", "aws_credentials")
    if provider.has("aws_credentials"):
        why = "keys are never copied. Put them in an AWS profile, and name it with 'profile:'"
        draft.unmapped([provider.place("aws_credentials")], why)
    zones = list(provider.take("availability_zone", list_of(name(), commas=True), ()))
    idle_minutes = root.take("idle_timeout_minutes", number(0, 1 << 53), DEFAULT_IDLE_MINUTES)
    settings = {
        "provider": EC2,
        "region": provider.take("region", name()) or region_of_zone(zones),
        "zones": zones,
        "ssh_user": auth.take("ssh_user", name()),
        "idle_timeout": describe_duration(min(idle_minutes * 60, MAX_DURATION_S)),
        "keep_stopped": "1h" if provider.take("cache_stopped_nodes", FLAG, True) else "0s",
    }
    if provider.take("use_internal_ips", FLAG):
        settings["public_ip"] = False
    return settings


def _launch_settings(node_type: Section, draft: Draft) -> dict[str, Any]:
    node_config = node_type.child("node_config")
    node_config.skip(*node_config.data)
    try:
        imported = settings_from(node_config.data)
    except BadValue as problem:
        raise node_config.error(problem.message, *problem.path) from None
    settings = imported.settings
    draft.unmapped(map(node_config.place, imported.unmapped))
    if "user_data" in settings:
        settings["user_data"] = draft.script(node_config.place("UserData"), str(settings["user_data"]))
    if node_config.has("LaunchTemplate"):
        draft.note(
            node_config.place("LaunchTemplate"),
            "kept, but the pool's type, image, network and user-data replace its own. Set them here",
        )
    return settings


def _counts(node_type: Section, is_head: bool, most_workers: int, draft: Draft) -> dict[str, int]:
    """The head counts as one more node, as it runs tasks too, but it is not kept up."""
    workers = min(node_type.take("max_workers", _COUNT, 0 if is_head else most_workers), most_workers)
    least = min(node_type.take("min_workers", _COUNT, 0), workers)
    if least:
        draft.note(
            node_type.place("min_workers"), f"min_nodes keeps {least} running, and billed, with no job"
        )
    return {"min_nodes": least, "max_nodes": workers + is_head}


def _setup(root: Section, node_type: Section, is_head: bool, draft: Draft) -> str | None:
    own = "head_setup_commands" if is_head else "worker_setup_commands"
    commands = []
    for key in ("initialization_commands", "setup_commands", own):
        section = node_type if key != "setup_commands" and node_type.has(key) and not is_head else root
        listed = section.take(key, _COMMANDS, [])
        if listed and root.has("docker") and key != "initialization_commands":
            draft.unmapped(
                [section.place(key)], "they run inside the container. Give them to jobs, with --setup"
            )
            continue
        for index, command in enumerate(listed):
            if command.strip() and draft.script(f"{section.place(key)}[{index}]", command):
                commands.append(command.strip())
    return "\n".join([*commands, ""]) if commands else None
