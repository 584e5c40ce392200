"""The rules that span a job's options, and the server's own check of what a client sent."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tidemill.config import limits
from tidemill.config.jobs.input_sources import check_inputs
from tidemill.config.jobs.option_table import KEYS, SPEC_OPTIONS
from tidemill.config.jobs.syntaxes import ARGUMENT, COMMAND, PATH
from tidemill.config.jobs.variables import refuse_shown_secrets
from tidemill.config.value_types import BadValue, list_of, name, whole
from tidemill.inputs.names import shown
from tidemill.model.deadlines import deadline_at
from tidemill.model.errors import InputError
from tidemill.model.resources import MILLI
from tidemill.model.spec import JobRequest, JobSpec

_BYTES_PER_CHAR = 4
_DIGEST = name("a digest", r"[\w:\-]*")
# The fields of a spec that no option gives.
_FILLED_IN = {
    "snapshot": _DIGEST,
    "setup_key": _DIGEST,
    "parallel_group": name("a token of up to 64 hexadecimal digits", "[0-9a-f]{0,64}"),
    "archs": list_of(name("a processor such as x86_64", r"\w+")),
    "workdir": PATH,
    "local_path": ARGUMENT,
    "secret_files": list_of(PATH, limits.MAX_SECRET_FILES),
    "git_commit": name("a commit's hash", "[0-9a-f]*"),
    "umask": whole(0, 0o777),
}


def check_job(spec: JobSpec, rows: Sequence[Sequence[str]]) -> None:
    """Raises BadValue."""
    _check_command(spec)
    if spec.max_nodes and not spec.engine:
        raise BadValue("only a job with an engine can grow. Give one number, or add `engine`.", "nodes")
    if spec.need.gpu_memory_bytes and not spec.need.milligpus:
        raise BadValue("the job asks for no GPU. Ask for one with `gpus`, or leave this out.", "gpu_memory")
    if spec.max_parallel and not (spec.array or spec.parallel_group):
        raise BadValue("it limits the members of an array. Add `array` or `each`.", "max_parallel")
    if spec.array and "/" in spec.name:
        raise BadValue("an array's name also names its output folders. Leave out the '/'.", "name")
    if spec.array * max(spec.nodes, spec.max_nodes) > limits.MAX_ARRAY_RANKS:
        raise BadValue(
            f"members times nodes is over the limit of {limits.MAX_ARRAY_RANKS:,}. Split it.", "nodes"
        )
    if spec.idle_expiry_s is not None and not (spec.hold or spec.interactive):
        raise BadValue("it is for holds. To end a job, use `timeout`.", "idle_expiry")
    _check_gpu_idle(spec)
    _check_resuming(spec)
    _check_looking_inside(spec)
    if spec.in_place and not spec.workdir.startswith("/"):
        raise BadValue("it needs the full path of a workdir. Name one.", "in_place")
    if spec.output_to and (spec.in_place or spec.hold):
        raise BadValue(
            "a hold, or a job that runs in place, has no outputs. Leave one option out.", "output_to"
        )
    if spec.deadline:
        _check_deadline(spec)
    refuse_shown_secrets(spec.secrets, spec.env)
    _check_rows(spec, rows)
    if spec.inputs:
        check_inputs(spec, rows)
    if spec.columns:
        from tidemill.config.jobs.placeholders import check_sweep

        check_sweep(spec, rows)


def _check_gpu_idle(spec: JobSpec) -> None:
    if spec.max_gpu_idle_s is None:
        return
    if not spec.need.milligpus:
        raise BadValue("the job asks for no GPU. Ask for one with `gpus`, or leave this out.", "max_gpu_idle")
    if spec.hold:
        raise BadValue("a hold runs no command. Use `idle_expiry`.", "max_gpu_idle")
    if spec.engine and max(spec.nodes, spec.max_nodes) > 1:
        raise BadValue(
            "each node judges its own GPUs, and an engine may rightly leave one idle. Use `timeout`.",
            "max_gpu_idle",
        )


def _check_resuming(spec: JobSpec) -> None:
    if spec.preemptible and not spec.resumable:
        raise BadValue("only a resumable job can give way. Turn `resumable` on, or this off.", "preemptible")
    if spec.resumable and spec.hold:
        raise BadValue("a hold's sessions cannot be saved. Leave this out.", "resumable")


def _check_looking_inside(spec: JobSpec) -> None:
    if spec.keep_on_failure_s and spec.hold:
        raise BadValue("a hold keeps its folders anyway. Leave this out.", "keep_on_failure")
    if not spec.interactive:
        return
    if spec.array or spec.nodes > 1 or spec.engine or spec.hold:
        cure = "Leave out the array, the nodes or the engine, and join such a job with `tidemill ssh`."
        raise BadValue(f"a terminal can be given to only one command on one node. {cure}", "interactive")
    if spec.retries or spec.resumable:
        option = "retries" if spec.retries else "preemptible" if spec.preemptible else "resumable"
        raise BadValue("an interactive job is never run again without you. Leave this out.", option)


def check_request(request: JobRequest) -> None:
    """Holds a request from any client to the bounds that parse_options keeps. Raises InputError."""
    spec = request.spec
    _check_options(spec)
    COMMAND.read_at("command", spec.command)
    for key, value_type in _FILLED_IN.items():
        if value := getattr(spec, key):
            value_type.read_at(key, value)
    _check_option_record(spec)
    check_job(spec, request.rows)
    _check_secrets(request)


def check_inherited(variables: Mapping[str, str]) -> None:
    """The submitter's whole environment, in which names are not all identifiers. Raises InputError."""
    if any(not name or "=" in name or "\0" in name + value for name, value in variables.items()):
        raise InputError("inherited: a name is empty or has '=', or there is a NUL byte. Leave that one out.")
    if sum(_size_bytes(name + value) for name, value in variables.items()) > limits.MAX_INHERITED_BYTES:
        raise InputError(
            f"Your variables are over the limit of {limits.MAX_INHERITED_BYTES:,} bytes. Unset the largest."
        )
    for text in (*variables, *variables.values()):
        ARGUMENT.read_at("inherited", text)


def _check_option_record(spec: JobSpec) -> None:
    if len(spec.options) > limits.MAX_OPTIONS_CHARS:
        raise BadValue(f"they are over the limit of {limits.MAX_OPTIONS_CHARS:,} characters.", "options")
    try:
        options = json.loads(spec.options or "{}")
        json.dumps(options, allow_nan=False)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise BadValue("it must be the text of a JSON object.", "options")


def _check_options(spec: JobSpec) -> None:
    for key, value in as_options(spec).items():
        checked = KEYS[key].type.read_at(key, value)
        # Reading may trim text or change its case, and the rest of Tidemill compares it exactly.
        sent = (spec.need.milligpus, spec.need.gpu_model) if key == "gpus" else value
        if key == "input" and sent != checked:
            raise BadValue("each must be sent once, with its path in the plainest form.", key)
        if (key == "gpus" or isinstance(sent, str)) and sent != checked:
            raise BadValue(f"it must be sent as {shown(checked)}.", key)


def as_options(spec: JobSpec) -> dict[str, Any]:
    """The options that would give this spec: its needs, and those that are not at their default."""
    need = spec.need
    cpus, gpus = (each / MILLI if abs(each) < 1 << 63 else -1 for each in (need.millicpus, need.milligpus))
    options: dict[str, Any] = {
        "cpus": cpus,
        "memory": need.memory_bytes,
        "scratch": need.scratch_bytes,
        "gpus": f"{need.gpu_model}:{gpus}" if need.gpu_model else gpus,
        "nodes": (spec.nodes, spec.max_nodes or spec.nodes),
        "after_any": spec.after_any,
    }
    if need.gpu_memory_bytes:
        options["gpu_memory"] = need.gpu_memory_bytes
    for option in SPEC_OPTIONS:
        if (value := getattr(spec, option.attribute)) != option.default:
            options[option.name] = value
    return options


def _check_command(spec: JobSpec) -> None:
    if spec.hold:
        if spec.command or spec.array or spec.engine:
            raise BadValue("a hold takes no command, array or engine. Leave them out.", "hold")
    elif not spec.command or not spec.command[0].strip():
        raise BadValue("it is missing. Give one, as in `tidemill run -- python train.py`.", "command")
    if spec.shell and len(spec.command) > 1:
        raise BadValue("a shell line is one single string.", "command")
    words = [*spec.command, *spec.env, *spec.env.values()]
    if sum(map(_size_bytes, words)) > limits.MAX_COMMAND_BYTES:
        limit = f"the limit of {limits.MAX_COMMAND_BYTES:,} bytes"
        raise BadValue(f"with its variables it is over {limit}. Put the data in a file.", "command")


def _check_deadline(spec: JobSpec) -> None:
    if spec.hold:
        raise BadValue("a hold has no end of its own. Leave it out.", "deadline")
    if spec.duration_s is None:
        raise BadValue("it needs to be known how long the job runs. Add `duration`, such as 8h.", "deadline")
    now = time.time()
    if deadline_at(spec.deadline, now) <= now:
        raise BadValue("it is in the past. Give a later date, or a time from now such as 36h.", "deadline")


def _check_rows(spec: JobSpec, rows: Sequence[Sequence[str]]) -> None:
    width = len(spec.columns)
    if len(rows) != (spec.array if width else 0) or (width and not rows):
        raise BadValue("a table needs a header, and one row for each member.", "each")
    if len(set(spec.columns)) < width:
        raise BadValue("a column's name is a duplicate. Rename one.", "each")
    if width * len(rows) > limits.MAX_EACH_CELLS:
        raise BadValue(f"the table is over the limit of {limits.MAX_EACH_CELLS:,} values. Split it.", "each")
    for column in spec.columns:
        ARGUMENT.read_at("each", column)
    total_chars = 0
    for index, row in enumerate(rows):
        whole_row = "".join(row)
        total_chars += len(whole_row)
        if len(row) != width:
            raise BadValue(f"row {index} has {len(row)} values, but the header has {width}.", "each")
        if len(whole_row) * _BYTES_PER_CHAR > limits.MAX_ARGUMENT_BYTES or not whole_row.isprintable():
            _check_cells(index, row)
    if total_chars > limits.MAX_EACH_BYTES:
        raise BadValue(f"the table is over the limit of {limits.MAX_EACH_BYTES:,} bytes. Split it.", "each")


def _check_cells(index: int, row: Sequence[str]) -> None:
    try:
        for cell in row:
            ARGUMENT.read(cell)
    except BadValue as problem:
        raise BadValue(f"a value in row {index}: {problem.message}", "each") from None


def _check_secrets(request: JobRequest) -> None:
    for variable in request.spec.secrets:
        if variable not in request.secret_values:
            raise BadValue(f"{shown(variable)} has no value. Export it before you submit.", "secret")
        ARGUMENT.read_at(variable, request.secret_values[variable])
    if len(request.secret_values) > len(set(request.spec.secrets)):
        raise BadValue("a value was sent for a secret that the job does not name.", "secret")
    if sum(map(_size_bytes, request.secret_values.values())) > limits.MAX_COMMAND_BYTES:
        raise BadValue(f"together they are over the limit of {limits.MAX_COMMAND_BYTES:,} bytes.", "secret")


def _size_bytes(word: str) -> int:
    return len(word.encode("utf-8", "replace")) + 1
