"""A Ray cluster file as a config.yaml: a pool for each node type."""

from __future__ import annotations

import re
import shlex
from typing import Any

from tidemill.config.limits import MAX_ARGUMENT_BYTES
from tidemill.config.pools import MAX_POOL_NODES
from tidemill.config.units import MAX_DURATION_S, describe_duration
from tidemill.config.value_types import FLAG, BadValue, ValueType, list_of, name, number, text, whole
from tidemill.inputs.text import FilePath
from tidemill.integrations.importers.draft import MAY_HOLD_A_SECRET, Draft, Imported
from tidemill.integrations.importers.launch_request import region_of_zone, settings_from
from tidemill.integrations.importers.ray_file import (
    DEFAULT_IDLE_MINUTES,
    DEFAULT_MAX_WORKERS,
    RETIRED_KEYS,
    missing_software,
    read_ray_file,
    uses_docker,
)
from tidemill.integrations.importers.secrets import Secrets
from tidemill.integrations.importers.sections import Section
from tidemill.model.offers import SPOT
from tidemill.model.spec import DEFAULT_QUEUE
from tidemill.providers.ec2.settings import EC2

_COUNT = whole(0, 1 << 53).then(lambda count: min(count, MAX_POOL_NODES - 1))
_COMMAND = text(MAX_ARGUMENT_BYTES, may_be_empty=True)
_COMMANDS = ValueType(
    lambda value: [_COMMAND.read(c) for c in (value if isinstance(value, list) else [value])], {}
)
_SNAPSHOT = "each job gets a snapshot of its workdir; see .tidemillignore"
_ENGINE = "`tidemill run --engine ray` starts Ray"
_AS_COMMENTS = "They are kept as comments at the end"
_LEFT_OUT = {
    "cluster_name": "a Tidemill home has one fleet",
    "upscaling_speed": "Tidemill rents what the waiting jobs need at once",
    "docker": "give the image to each job, with --image",
    "file_mounts": _SNAPSHOT,
    "cluster_synced_files": _SNAPSHOT,
    "file_mounts_sync_continuously": _SNAPSHOT,
    "rsync_exclude": _SNAPSHOT,
    "rsync_filter": _SNAPSHOT,
}
# By a key's own name, wherever it stands.
_CURES = {
    **dict.fromkeys(RETIRED_KEYS, "Ray no longer takes it either. Set a pool's min_nodes and max_nodes"),
    **dict.fromkeys(
        ("ssh_private_key", "ssh_public_key", "key_pair"),
        "Tidemill has a key of its own. Log in with `tidemill ssh`, or add yours with the pool's key_name",
    ),
    **dict.fromkeys(
        ("ssh_proxy_command", "ssh_proxy_use_node_id"),
        "the controller connects directly. Run it inside the VPC, with public_ip: false",
    ),
    **dict.fromkeys(("resources", "labels"), "jobs choose nodes with --pool, --cpus and --gpus"),
    **dict.fromkeys(
        ("SecurityGroups", "security_group"), "make the group, and give its id in security_groups"
    ),
    "docker": _LEFT_OUT["docker"],
    "cloudwatch": "install the CloudWatch agent in the pool's setup",
    "auth_mode": "the Ray of a job always has a token of its own",
    "priority": "a queue tries its pools in the order in which it lists them",
}
_NO_SUCH_SETTING = "a pool has no such setting. If you need it, keep `ray up`, with --provider-yaml"
_START_KEYS = ("head_start_ray_commands", "worker_start_ray_commands")
# Ray gives each command a new shell, which reads ~/.bashrc. A pool's setup is one script.
_CHANGES_THE_SHELL = re.compile(
    r"(?:^|[;&|\n])\s*(?:cd|pushd|export|source|\.|set|exit|exec|\w+ activate)(?:\s|$)|[;\n]|&&"
)
_CHANGES_THE_LOGIN = re.compile(r"\.bashrc|profile\b|(?:conda|mamba)(?: shell)? init")


def import_ray(path: FilePath) -> Imported:
    document = read_ray_file(path)
    root = Section(document, document.data)
    draft = Draft(Secrets(document.data))
    for key in filter(root.has, _LEFT_OUT):
        draft.unmapped([key], _LEFT_OUT[key])
    root.skip(*_LEFT_OUT)
    shared = _shared_settings(root, draft)
    head = root.take("head_node_type")
    unrun: dict[str, list[str]] = {}  # commands that have no place in a pool, by their key
    most_workers = root.take("max_workers", _COUNT, DEFAULT_MAX_WORKERS)
    node_types = sorted(root.child("available_node_types").children(), key=lambda entry: entry[0] == head)
    for type_name, node_type in node_types:
        settings = {
            **shared,
            **_launch_settings(node_type, draft),
            **_counts(node_type, type_name == head, most_workers, draft),
            "setup": _setup(root, node_type, type_name == head, draft, unrun),
        }
        idle_s = node_type.take("idle_timeout_s", number(0, 1 << 53))
        if idle_s is not None:
            settings["idle_timeout"] = describe_duration(min(idle_s, MAX_DURATION_S))
        draft.add_pool(type_name, settings, node_type.place())
    if sum(pool["max_nodes"] for pool in draft.pools.values()) > most_workers + 1:
        draft.note("max_workers", "it caps each pool, not their sum. Cap the fleet with budget.hourly_usd")
    draft.queues[DEFAULT_QUEUE] = list(draft.pools)
    for key in filter(root.has, (*_START_KEYS, "head_setup_commands", "worker_setup_commands")):
        if key in _START_KEYS or key in root.leftovers():
            unrun[key] = root.take(key, _COMMANDS)
            why = _ENGINE if key in _START_KEYS else "no node type of the file runs them"
            draft.unmapped([key], f"{why}. {_AS_COMMENTS}")
    for place, remark in missing_software(root):
        draft.note(place, remark)
    _note_unmapped(root.leftovers(), draft)
    comments = _as_comments(unrun, draft)
    imported = draft.finish("Imported from a Ray cluster file. Add a budget before you use it.")
    return Imported(imported.text + comments, imported.notes)


def _note_unmapped(places: list[str], draft: Draft) -> None:
    for place in places:
        draft.unmapped([place], _CURES.get(place.rpartition(".")[2], _NO_SUCH_SETTING))


def _as_comments(commands: dict[str, list[str]], draft: Draft) -> str:
    lines = []
    for place, listed in commands.items():
        lines += ["", f"Not run, from {draft.secrets.redact(place)}:"]
        for index, command in enumerate(listed):
            if draft.secrets.found_in(command):
                draft.unmapped([f"{place}[{index}]"], MAY_HOLD_A_SECRET)
            else:
                lines += [f"  {line}" for line in command.splitlines()]
    return "".join(f"# {part}\n" if part else "\n" for line in lines for part in line.splitlines() or [""])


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
    settings["ssh_cidrs"] = provider.take("ssh_cidrs")
    kept_minutes = provider.take("keep_stopped_minutes", number(0, 1 << 53))
    if kept_minutes is not None and settings["keep_stopped"] != "0s":
        settings["keep_stopped"] = describe_duration(min(kept_minutes * 60, MAX_DURATION_S))
    if provider.take("use_internal_ips", FLAG):
        settings["public_ip"] = False
    return settings


def _launch_settings(node_type: Section, draft: Draft) -> dict[str, Any]:
    node_config = node_type.child("node_config")
    other_types = node_config.take("FallbackInstanceTypes", list_of(name()), ())
    may_fall_back = node_config.take("FallbackToOnDemand", FLAG)
    node_config.skip(*node_config.data)
    try:
        imported = settings_from({k: v for k, v in node_config.data.items() if not k.startswith("Fallback")})
    except BadValue as problem:
        raise node_config.error(problem.message, *problem.path) from None
    settings = imported.settings
    imported.extend("instance_types", list(other_types))
    if may_fall_back and settings.get("market") == SPOT:
        settings["market"] = "spot-first"
    _note_unmapped([node_config.place(key) for key in imported.unmapped], draft)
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


def _setup(
    root: Section, node_type: Section, is_head: bool, draft: Draft, unrun: dict[str, list[str]]
) -> str | None:
    own = "head_setup_commands" if is_head else "worker_setup_commands"
    commands = []
    for key in ("initialization_commands", "setup_commands", own):
        section = node_type if key != "setup_commands" and node_type.has(key) and not is_head else root
        listed = section.take(key, _COMMANDS, [])
        if listed and uses_docker(root) and key != "initialization_commands":
            unrun[section.place(key)] = listed
            why = f"they run inside the container, so give them to jobs with --setup. {_AS_COMMENTS}"
            draft.unmapped([section.place(key)], why)
            continue
        for index, command in enumerate(listed):
            if command.strip() and draft.script(f"{section.place(key)}[{index}]", command):
                commands.append(command.strip())
    return _one_script(commands) if commands else None


def _one_script(commands: list[str]) -> str:
    """As under Ray, no command's `cd` or `export` reaches the next, and one that fails ends the setup."""
    lines, has_own_login = [], False
    for command in commands:
        if has_own_login:
            lines.append(f"bash --login -i -c {shlex.quote(command)}")
        elif _CHANGES_THE_SHELL.search(command):
            # Before ||, a subshell goes on after an error, as Ray's shells do.
            lines.append(f"(\n{command}\n) || exit")
        else:
            lines.append(command)
        has_own_login |= bool(_CHANGES_THE_LOGIN.search(command))
    return "\n".join([*lines, ""])
