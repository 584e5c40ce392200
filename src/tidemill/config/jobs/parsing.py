"""Turns a command and its options into a checked job. Every `tidemill run` imports this: keep it light."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tidemill.common.agent_options import RESUMABLE_GRACE_S
from tidemill.config.jobs.client_options import ClientOptions
from tidemill.config.jobs.given_options import describe_options
from tidemill.config.jobs.input_sources import inputs_of, over_defaults, shown_inputs
from tidemill.config.jobs.job_checks import check_job
from tidemill.config.jobs.option_table import ALL_KEYS, CLIENT_OPTIONS, KEYS, SPEC_OPTIONS
from tidemill.config.jobs.project_defaults import ProjectDefaults, read_defaults
from tidemill.config.jobs.syntaxes import COMMAND
from tidemill.config.jobs.variables import Variables, find_file
from tidemill.config.value_types import BadValue, UnknownKey
from tidemill.model.errors import InputError
from tidemill.model.resources import GIB, MILLI, Resources
from tidemill.model.spec import JobSpec

Rows = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class CheckedJob:
    """A checked job. Its spec's snapshot, setup_key and local_path are left for the client to fill."""

    spec: JobSpec
    rows: Rows = field(default=(), repr=False)
    workdir: Path | None = None  # the folder to take a snapshot of; None also for an in-place job
    setup_key_files: tuple[Path, ...] = ()  # empty for the snapshot's requirements and lock files
    dry_run: bool = False
    secret_values: Mapping[str, str] = field(default_factory=dict, repr=False)  # those from dotenv files
    secret_files: tuple[Path, ...] = ()  # those files, and other dotenv files that must not be sent
    inputs_folder: Path = Path()  # where local sources start


def parse_options(command: object, options: Mapping[str, object], *, defaults: bool = True) -> CheckedJob:
    """`command` is a list of arguments; a single string, alone or in a list, is a shell line.

    Options may be text or Python values, with - or _ in their names. None means not given.
    `defaults` says whether the project's default options apply.
    """
    if isinstance(command, list | tuple) and len(command) == 1 and isinstance(command[0], str):
        command = command[0]
    try:
        return build_job(command, options, Path(), defaults=defaults)
    except BadValue as problem:
        raise flag_error(problem) from None


def flag_error(problem: BadValue) -> InputError:
    """It names the option as a flag."""
    option, *rest = problem.path or ("",)
    option = str(option)
    flag = option if option in ("", "command") else "--" + option.replace("_", "-")
    within = [step for step in rest if option == "command" or not isinstance(step, int)]
    message = f"unknown option. {problem.hint}" if isinstance(problem, UnknownKey) else problem.message
    return InputError(str(BadValue(message, *filter(None, [flag]), *within)))


def build_job(
    command: object, options: Mapping[str, object], folder: Path, *, defaults: bool = True
) -> CheckedJob:
    """As parse_options, but a list is never a shell line, paths start at `folder`, and it raises BadValue."""
    values: dict[str, Any] = ALL_KEYS.read(options)
    described = own = describe_options(options, values)
    words, shell = COMMAND.read_at("command", () if command is None else command)
    workdir = _workdir(*_split(values, words, shell), folder)
    project = read_defaults(workdir) if defaults and workdir and not values.get("hold") else None
    variables = Variables()
    if project:
        described = {**_add_defaults(values, project, variables), **described}
    try:
        variables.take(values, (folder, workdir or folder))
        return _assemble(*_split(values, words, shell), described, variables, folder, workdir)
    except BadValue as problem:
        option = str(problem.path[0]) if problem.path else ""
        if project and option in described and option not in own:
            raise InputError(f"{project.path}: {problem}") from None
        raise


def _split(values: Mapping[str, Any], words: tuple[str, ...], shell: bool) -> tuple[ClientOptions, JobSpec]:
    """Checked values, by who acts on them."""
    client, spec = (
        {each.attribute: values[each.attribute] for each in declared if each.attribute in values}
        for declared in (CLIENT_OPTIONS, SPEC_OPTIONS)
    )
    if spec.get("preemptible"):
        spec.setdefault("resumable", True)
    if spec.get("resumable"):
        spec.setdefault("grace_s", RESUMABLE_GRACE_S)
    return ClientOptions(**client), JobSpec(words, shell, **spec)


def _assemble(
    client: ClientOptions,
    spec: JobSpec,
    described: dict[str, Any],
    variables: Variables,
    folder: Path,
    workdir: Path | None,
) -> CheckedJob:
    if variables.env:
        described["env"] = variables.env
    if named := [name for name, value in variables.secrets.items() if value is None]:
        described["secret"] = named
    if spec.inputs:
        described["input"] = shown_inputs(spec.inputs)
    after, after_any = _dependencies(client, spec)
    columns, rows = _table(client, spec, folder)
    if client.setup_key_files and not spec.setup:
        raise BadValue("there is no setup to run again. Give `setup` too.", "setup_key")
    folders = (folder, workdir or folder)
    key_files = tuple(find_file(each, folders, "setup_key").absolute() for each in client.setup_key_files)
    least, most = client.nodes
    spec = replace(
        spec,
        need=need_of(client),
        cpus_stated="cpus" in described,
        nodes=least,
        max_nodes=most if most > least else 0,
        after=after,
        after_any=after_any,
        array=len(rows) or spec.array,
        columns=columns,
        workdir=str(workdir or ""),
        env=variables.env,
        secrets=tuple(variables.secrets),
        options=json.dumps(described),
    )
    try:
        check_job(spec, rows)
    except BadValue as problem:  # to those checks, a grid is a table
        is_of_grid = problem.path == ("each",) and client.each is None
        raise (BadValue(problem.message, "grid") if is_of_grid else problem) from None
    _refuse_placeholders_in_paths(spec)
    from_files = {name: value for name, value in variables.secrets.items() if value is not None}
    sent = None if spec.in_place else workdir
    return CheckedJob(spec, rows, sent, key_files, client.dry_run, from_files, tuple(variables.files), folder)


def _refuse_placeholders_in_paths(spec: JobSpec) -> None:
    """They would match nothing, and the files would be lost."""
    for option, paths, cure in (
        ("output", spec.outputs, "Write * in its place."),
        ("checkpoint", spec.checkpoint_paths, "Name the folder above it: each member has its own copy."),
    ):
        for placeholder in (f"{{{column}}}" for column in spec.columns):
            if any(placeholder in path for path in paths):
                raise BadValue(f"{placeholder} is filled in only in the command. {cure}", option)


def _add_defaults(values: dict[str, Any], project: ProjectDefaults, variables: Variables) -> dict[str, Any]:
    """Fills in what the job's own options leave open, and describes what it took."""
    defaults: dict[str, Any] = ALL_KEYS.read(project.options)
    described = describe_options(project.options, defaults)
    # Defaults that only qualify another option lapse where the job does without that one.
    lapsed = {
        "max_parallel": values.keys().isdisjoint(("array", "each", "grid")),
        "gpu_memory": "gpus" in values and not values["gpus"][0],
        "env_file": "env_files" in values,
    }
    if lapsed["env_file"]:  # it is a file of secrets all the same
        unused = (project.path.parent / os.path.expanduser(each) for each in defaults.get("env_files", ()))
        variables.files += [Path(os.path.realpath(path)) for path in unused]
    for name in (name for name, has_lapsed in lapsed.items() if has_lapsed):
        defaults.pop(KEYS[name].attribute, None)
        described.pop(name, None)
    try:
        variables.take(defaults, [project.path.parent])
        if "setup_key_files" in defaults and "setup_key_files" not in values:
            paths = (
                find_file(each, [project.path.parent], "setup_key") for each in defaults["setup_key_files"]
            )
            defaults["setup_key_files"] = tuple(map(str, paths))
    except BadValue as problem:
        raise InputError(f"{project.path}: {problem}") from None
    if "inputs" in defaults:
        values["inputs"] = over_defaults(
            values.get("inputs", ()), defaults["inputs"], str(project.path.parent)
        )
    for name, value in defaults.items():
        values.setdefault(name, value)
    return {name: value for name, value in described.items() if name not in ("env", "secret")}


def need_of(client: ClientOptions) -> Resources:
    millicpus = round(client.cpus * MILLI)
    milligpus, model = client.gpus or (MILLI if client.gpu_memory_bytes else 0, "")
    memory_bytes = client.memory_bytes or millicpus * GIB // MILLI
    return Resources(millicpus, memory_bytes, milligpus, client.scratch_bytes, model, client.gpu_memory_bytes)


def _dependencies(client: ClientOptions, spec: JobSpec) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The jobs that must succeed, and those that need only end."""
    if client.after_any is not True:
        return spec.after, tuple(job for job in client.after_any or () if job not in spec.after)
    if not spec.after:
        raise BadValue("there is no job to wait for. Name one here, or with `after`.", "after_any")
    return (), spec.after


def _table(client: ClientOptions, spec: JobSpec, folder: Path) -> tuple[tuple[str, ...], Rows]:
    if client.each is None and not client.grid:
        return (), ()
    if spec.array:
        other, unit = ("grid", "combination") if client.grid else ("each", "row")
        raise BadValue(
            f"`{other}` already makes one member for each {unit}. Give only one of the two.", "array"
        )
    from tidemill.config.jobs.each import read_sweep

    words = [*spec.command, *(each.source for each in inputs_of(spec))]
    return read_sweep(client.each, client.grid, words, folder)


def _workdir(client: ClientOptions, spec: JobSpec, folder: Path) -> Path | None:
    given = client.workdir
    if client.no_workdir or given is False:
        if given or spec.in_place:
            other = "`workdir`" if given else "`in_place`"
            raise BadValue(f"it contradicts {other}. Give only one of the two.", "no_workdir")
        return None
    if isinstance(given, str):
        workdir = Path(os.path.realpath(folder / os.path.expanduser(given)))
        if not os.path.isdir(workdir):
            raise BadValue(f"there is no folder {workdir}. Check the path.", "workdir")
        return workdir
    try:
        current = Path.cwd()
    except OSError:
        raise BadValue(
            "the current folder no longer exists. Change to another, or name one.", "workdir"
        ) from None
    is_too_much = str(current) in ("/", os.path.realpath(os.path.expanduser("~")))
    return current if given or spec.in_place or not (is_too_much or spec.hold) else None
