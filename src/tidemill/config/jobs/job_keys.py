"""The one table of a job's options, for the command line, Python and jobs.yaml alike."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping

from tidemill.config import limits
from tidemill.config.kinds import (
    FLAG,
    MAX_ITEMS,
    Field,
    Kind,
    Problem,
    as_text,
    choice,
    either,
    expected,
    list_of,
    mapping_of,
    name,
    number,
    text,
    whole,
)
from tidemill.config.units import DAY_S, duration, size
from tidemill.inputs.names import shown
from tidemill.inputs.scalars import Plain
from tidemill.model.offers import MARKETS
from tidemill.model.resources import MIB, MILLI
from tidemill.model.spec import ENGINES

MAX_PATH_BYTES = 4096
_VARIABLE_PATTERN = r"[A-Za-z_][A-Za-z0-9_]*"

ARGUMENT = text(limits.MAX_ARGUMENT_BYTES, may_be_empty=True)
SCRIPT = text(limits.MAX_ARGUMENT_BYTES)
PATH = text(MAX_PATH_BYTES)
_JOB_NAME = name("a job's id or name")
_JOB = Kind(lambda job: _JOB_NAME.read(getattr(job, "id", job)), _JOB_NAME.schema)
_JOBS = list_of(_JOB, limits.MAX_DEPENDENCIES)
_GPU_COUNT = number(0, limits.MAX_GPUS)
_NODE_COUNT = whole(1, limits.MAX_JOB_NODES)


def _read_variable(value: object) -> str:
    """Its messages never show the text, which may be a secret given in the name's place."""
    variable = as_text(value)
    if "=" in variable:
        raise Problem("give the variable's name alone, and export its value: an argument would expose it.")
    if not re.fullmatch(_VARIABLE_PATTERN, variable) or len(variable) > MAX_PATH_BYTES:
        raise Problem("a variable's name has letters, digits and '_', and does not begin with a digit.")
    return variable


VARIABLE = Kind(_read_variable, {"type": "string", "pattern": f"^{_VARIABLE_PATTERN}$"})
_VARIABLES = mapping_of(
    VARIABLE,
    Kind(
        lambda value: ARGUMENT.read(
            "" if value is None else str(value) if isinstance(value, bool) else value
        ),
        {"type": ["string", "number", "boolean", "null"]},
    ),
)
_ASSIGNMENTS = list_of(ARGUMENT)


def _own_value(typed: str) -> str:
    """Its message shows only what is plainly a name, as the text may be a value that was given alone."""
    if typed not in os.environ:
        which = shown(typed) if re.fullmatch(r"[A-Z]+[0-9]?(_[A-Z0-9]+)*", typed) else "one"
        raise Problem(
            f"{which} has no '=', and no variable of that name is set here. Export it, or write NAME=VALUE."
        )
    return os.environ[typed]


def _read_env(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        assignments, variables = value if isinstance(value, list | tuple) else [value], {}
        for assignment in map(ARGUMENT.read, assignments[: MAX_ITEMS + 1]):
            variable, equals, content = assignment.partition("=")
            variables[variable] = content if equals else _own_value(variable)
        value = variables
    return dict(_VARIABLES.read(value))


def _gpu_models(typed: str) -> str:
    if ":" in typed:
        raise Problem("several models share one count. Write it once, as in A10G,L4:1.")
    models = list_of(limits.GPU_MODEL, limits.MAX_GPU_MODELS).read(typed.split(","))
    return ",".join(sorted(models))


def _read_gpus(value: object) -> tuple[int, str]:
    """Milligpus, and the models."""
    model, count = "", value
    if isinstance(value, str) and ":" in value:
        model, _, count = value.rpartition(":")
        model = _gpu_models(model)
    elif isinstance(value, str) and re.match(
        r"\s*(?!(nan|inf|infinity|true|false|yes|no|none|all)\s*$)[a-z]", value, re.I
    ):
        model, count = _gpu_models(value), 1
    try:
        gpus = _GPU_COUNT.read(count)
    except Problem:
        raise expected(
            f"up to {limits.MAX_GPUS} GPUs, in a form such as 1, 0.5, A10G:4 or A10G,L4:1", value
        ) from None
    if (gpus > 1 and not gpus.is_integer()) or 0 < gpus < 1 / MILLI:
        raise expected("whole GPUs, or a share of one from 0.001", value)
    return round(gpus * MILLI), model if gpus else ""


def _read_nodes(value: object) -> tuple[int, int]:
    """The least and the most."""
    ends = (
        value.split(":") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    )
    if len(ends) not in (1, 2):
        raise expected("a number, or MIN:MAX", value)
    least, most = _NODE_COUNT.read(ends[0]), _NODE_COUNT.read(ends[-1])
    if least > most:
        raise Problem(f"the minimum, {least}, is above the maximum. Write {most}:{least}.")
    return least, most


def _as_switch(value: object) -> bool | None:
    """Stricter than a flag, as `no` and `on` may be the names of jobs and folders."""
    if isinstance(value, Plain):
        return {"true": True, "false": False}.get(value.lower())
    return value if isinstance(value, bool) else None


def _switch_or(kind: Kind) -> Kind:
    def read(value: object) -> object:
        return kind.read(value) if (switch := _as_switch(value)) is None else switch

    return either(read, kind, Kind(bool, {"type": "boolean"}))


_NOT_WITHIN = "is absolute or leads out of the workdir"


def _output(pattern: str) -> str:
    body = pattern.removeprefix("!")
    if not body:
        raise Problem("'!' leaves out what follows it. Give a pattern, such as '!*.tmp'.")
    if body.startswith(("/", "~/")) or ".." in body.split("/"):
        raise Problem(f"{shown(pattern)} {_NOT_WITHIN}. Give a pattern within it, such as 'out/*'.")
    if re.search(r"(?<!\\)\{[^{}]*,[^{}]*\}", body):
        raise Problem(
            f"{shown(pattern)} has a list in braces, which only a shell expands. Repeat the option."
        )
    return pattern


def _inside_workdir(typed: str) -> str:
    path = posixpath.normpath(typed)
    if path == ".":
        raise Problem("that is the whole working copy. Name a file or folder in it, such as 'checkpoints'.")
    if path.startswith(("/", "~")) or path.split("/")[0] == "..":
        raise Problem(f"{shown(typed)} {_NOT_WITHIN}. Give a path within it, such as 'checkpoints'.")
    if "*" in path or "?" in path:
        raise Problem(f"{shown(typed)} is a pattern. Name each file, or the folder that holds them.")
    return path


_EACH = Kind(
    lambda value: value, {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "object"}}]}
)
_PAIR = {"type": "array", "items": _NODE_COUNT.schema, "minItems": 1, "maxItems": 2}

# Where an option has the attribute of a JobSpec field, its value goes there as it is.
JOB_OPTIONS = (
    Field("cpus", number(1 / MILLI, limits.MAX_CPUS), "Cpus per node. Default: 1."),
    Field("memory", size(MIB), "Memory per node, such as 8GiB. Default: 1 GiB for each cpu."),
    Field("scratch", size(), "Scratch space per node."),
    Field(
        "gpus",
        Kind(_read_gpus, {"type": ["number", "string"], "minimum": 0, "maximum": limits.MAX_GPUS}),
        "GPUs per node: 1, 0.5, A10G:4, or A10G,L4:1 for either model.",
        aliases=("gpu",),
    ),
    Field("gpu_memory", size(MIB), "The least memory of each GPU, such as 24GiB."),
    Field("name", name(), "A name to refer to the job by."),
    Field("queue", name("a queue's name"), "The queue to wait in."),
    Field("priority", whole(-limits.MAX_PRIORITY, limits.MAX_PRIORITY), "Higher goes first. Default: 0."),
    Field("pool", name("a pool's name"), "Run only on this pool."),
    Field("market", choice(*MARKETS), "How its machines are bought, within what the pool allows."),
    Field("instance_type", name("an instance type").then(str.lower), "Run only on this type."),
    Field("dry_run", FLAG, "Show the placement, price and upload, and submit nothing."),
    Field("retries", whole(0, limits.MAX_RETRIES), "Reruns after the job's own failures. Default: 0."),
    Field("timeout", duration(0.001), "The longest that an attempt may run.", "timeout_s"),
    Field("queue_timeout", duration(0.001), "The longest that the job may wait.", "queue_timeout_s"),
    Field("grace", duration(0, DAY_S), "The time from SIGTERM to SIGKILL. Default: 10s.", "grace_s"),
    Field(
        "checkpoint",
        list_of(PATH.then(_inside_workdir)),
        "A file or folder of the working copy that is saved, and put back for the next attempt.",
        "checkpoints",
        ("checkpoints",),
    ),
    Field(
        "checkpoint_every",
        duration(0.1),
        "How often the checkpoint is copied. Default: 5m.",
        "checkpoint_every_s",
    ),
    Field("after", _JOBS, "Jobs that must succeed first. Their outputs are laid over the working copy."),
    Field(
        "after_any", _switch_or(_JOBS), "Jobs that must end first, in any way; true makes all of `after` so."
    ),
    Field("array", whole(1, limits.MAX_ARRAY_SIZE), "Run this many members."),
    Field("each", _EACH, "A table: one member for each row, with {column} replaced in the command."),
    Field("max_parallel", whole(0, limits.MAX_ARRAY_SIZE), "The most members at a time."),
    Field(
        "nodes",
        Kind(
            _read_nodes,
            {"anyOf": [_NODE_COUNT.schema, {"type": "string", "pattern": "^[0-9]+(:[0-9]+)?$"}, _PAIR]},
        ),
        "Nodes that start together, or MIN:MAX with an engine.",
    ),
    Field("engine", choice(*ENGINES), "An engine to start across the nodes."),
    Field("workdir", _switch_or(PATH), "The folder to take a snapshot of. Default: the current one."),
    Field("no_workdir", FLAG, "Start in an empty folder."),
    Field(
        "output", list_of(PATH.then(_output)), "Patterns that narrow the outputs.", "outputs", ("outputs",)
    ),
    Field("in_place", FLAG, "Run in the workdir itself, not in a copy."),
    Field(
        "env",
        either(_read_env, _VARIABLES, _ASSIGNMENTS),
        "Variables: a mapping, or a list of NAME=VALUE, or of NAME for the submitter's value.",
    ),
    Field(
        "env_file", list_of(PATH), "A dotenv file, whose values are kept as secrets.", aliases=("env_files",)
    ),
    Field(
        "secret",
        list_of(VARIABLE),
        "Variables to take from the submitter, and never show.",
        "secrets",
        ("secrets",),
    ),
    Field("environment", PATH, "What to build the job's Python environment from: auto, none or a file."),
    Field("setup", SCRIPT, "A shell command, run once per node, that installs into $TIDEMILL_ENV."),
    Field(
        "setup_key", list_of(PATH), "Files whose change runs setup again.", "setup_key_files", ("setup_keys",)
    ),
    Field(
        "image",
        name("a container image such as python:3.12", r"[A-Za-z0-9]\S*", 1024),
        "A container image to run in.",
    ),
    Field("exclusive", FLAG, "Share no cloud machine with another job."),
    Field("hold", name(), "Keep machines under this name, in place of running a command."),
    Field(
        "idle_expiry",
        duration(0.001),
        "End a hold's machine once it is unused for this long.",
        "idle_expiry_s",
    ),
)
