"""Finds the file that says what a project needs, and reads it."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Any

from tidemill.client.environments.declarations.commands import ParsedCommand
from tidemill.client.environments.declarations.indexes import Indexes
from tidemill.client.environments.declarations.project_files import ProjectFiles, table
from tidemill.client.environments.declarations.requirements import (
    CondaRequirements,
    Requirements,
    RequirementsReader,
)
from tidemill.inputs.text import error_at
from tidemill.inputs.toml_text import parse_toml
from tidemill.model.errors import InputError

MAX_SCRIPT_BYTES = 4 << 20
# From PEP 723.
_SCRIPT_BLOCK = re.compile(r"(?m)^# /// script$\s(?P<content>(^#(| .*)$\s)+)^# ///$")
_AFTER_LOCKS = ("pylock.toml", "poetry.lock", "requirements.txt")
_CONDA_FILES = ("environment.yml", "environment.yaml")


def script_block(workdir: Path, script: str) -> str | None:
    if not script:
        return None
    with open(workdir / script, encoding="utf-8-sig", errors="replace") as file:
        text = file.read(MAX_SCRIPT_BYTES)
    block = _SCRIPT_BLOCK.search(text)
    if not block and _SCRIPT_BLOCK.search(re.sub(r"(?m)^(# ///(?: script)?)[ \t]+$", r"\1", text)):
        raise error_at(script, None, "a `# ///` line of its script block ends in a space. Remove that.")
    return block and re.sub(r"(?m)^# ?", "", block["content"])


def find_source(files: ProjectFiles, command: ParsedCommand) -> str:
    """Empty if the workdir has none."""
    if script_block(files.workdir, command.script) is not None:
        return command.script
    if command.values("--no-project"):
        return ""
    if (folder := _project_folder(files, command)) != files.workdir:
        others = (files.name(folder / name) for name in ("poetry.lock", "pyproject.toml"))
        return next(name for name in (_uv_lock(files, folder), *others) if files.has(name))
    for name in (_uv_lock(files, folder), *_AFTER_LOCKS):
        if files.has(name):
            return name
    if _is_project(files, folder):
        return "pyproject.toml"
    return next(filter(files.has, _CONDA_FILES), "")


def _is_project(files: ProjectFiles, folder: Path) -> bool:
    return "project" in files.pyproject(folder) or bool(files.pyproject(folder, "tool", "poetry"))


def _project_folder(files: ProjectFiles, command: ParsedCommand) -> Path:
    """The workdir, unless the command runs `uv` or `poetry` in a project below it."""
    start = Path(os.path.normpath(files.workdir / command.project))
    for folder in (start, *start.parents):
        if folder.is_relative_to(files.workdir) and _is_project(files, folder):
            return folder
    return files.workdir


def _uv_lock(files: ProjectFiles, project: Path) -> str:
    """A member of a workspace shares the lock at its root."""
    root = project
    if not files.has(project / "uv.lock") and files.has(project / "pyproject.toml"):
        for folder in project.parents:
            members = files.pyproject(folder, "tool", "uv", "workspace").get("members", ())
            if any(project in folder.glob(pattern) for pattern in members):
                root = folder
                break
    return os.path.relpath(root / "uv.lock", files.workdir)


def read_source(name: str, files: ProjectFiles, indexes: Indexes, command: ParsedCommand) -> Requirements:
    path, requirements = files.workdir / name, Requirements(name)
    reader = RequirementsReader(files, indexes, requirements)
    block = script_block(files.workdir, name) if name == command.script or path.suffix == ".py" else None
    if block is not None:
        _read_script(parse_toml(block, f"the script block of {name}"), path, requirements, indexes)
        requirements.lock = files.note(f"{path}.lock") if files.has(f"{path}.lock") else None
    elif path.name in ("uv.lock", "poetry.lock", "pyproject.toml", "setup.py", "setup.cfg"):
        _read_project(files.note(path), files, indexes, command, requirements)
    elif path.suffix == ".py":
        raise InputError(f"{name} has no `# /// script` block. Add one with `uv add --script`.")
    elif path.suffix == ".toml":
        requirements.lock = files.note(path)
        requirements.requires_python = str(files.toml(path).get("requires-python", ""))
    elif path.suffix in (".yml", ".yaml"):
        requirements.conda = _read_conda_file(files.note(path), reader)
    else:
        reader.read_file(files.note(path))
    if requirements.lock and requirements.lock.suffix == ".lock":
        indexes.take_lock(files.text(requirements.lock), requirements.lock.parent)
    elif not (requirements.lock or requirements.is_pinned):
        for place in indexes.constraint_files:
            reader.read_lines([f"-c {shlex.quote(place)}"], files.workdir / "the constraint of pip or uv")
    if not requirements.requires_python and block is None:
        requirements.requires_python = str(
            files.pyproject(files.workdir, "project").get("requires-python", "")
        )
    return requirements


def _read_script(block: dict[str, Any], path: Path, requirements: Requirements, indexes: Indexes) -> None:
    requirements.source = f"the script block of {requirements.source}"
    requirements.requires_python = str(block.get("requires-python", ""))
    requirements.is_standalone = True
    requirements.arguments.append(str(path))  # uv reads its sources too
    indexes.take_uv_settings(table(block, "tool", "uv"), path.parent)


def _read_project(
    path: Path, files: ProjectFiles, indexes: Indexes, command: ParsedCommand, requirements: Requirements
) -> None:
    folder = _project_folder(files, command)
    if requirements.source != _uv_lock(files, folder):
        folder = path.parent
    pyproject = files.pyproject(folder)
    requirements.project = folder
    requirements.requires_python = str(table(pyproject, "project").get("requires-python", ""))
    requirements.lock = path if path.name == "uv.lock" else None
    extras = [each for value in command.values("--extra") for each in value.split(",")]
    if path.name in ("uv.lock", "poetry.lock") and not pyproject:
        raise InputError(f"{requirements.source} needs the pyproject.toml beside it. Put it back.")
    if path.name == "poetry.lock" or (table(pyproject, "tool", "poetry") and not requirements.lock):
        from tidemill.client.environments.declarations.poetry import read_poetry

        read_poetry(folder, files, indexes, requirements, uses_lock=path.name == "poetry.lock")
    elif "project" in pyproject:
        if command.values("--all-extras"):
            extras = list(table(pyproject, "project", "optional-dependencies"))
        if not command.values("--no-dev", "--no-default-groups", "--only-group"):
            requirements.lines += table(pyproject, "tool", "uv").get("dev-dependencies", [])
        requirements.arguments += [
            *([] if command.values("--only-group", "--only-dev") else [str(folder / "pyproject.toml")]),
            *(f"--extra={extra}" for extra in extras if extra not in command.values("--no-extra")),
            *(f"--group={folder}/pyproject.toml:{group}" for group in _groups(pyproject, command)),
        ]
    else:
        requirements.lines.append(f"-e {folder.as_uri()}" + (f"[{','.join(extras)}]" if extras else ""))


def _groups(pyproject: dict[str, Any], command: ParsedCommand) -> list[str]:
    """Those that `uv run` would install."""
    known = list(table(pyproject, "dependency-groups"))
    defaults = table(pyproject, "tool", "uv").get("default-groups", ["dev"])
    if command.values("--all-groups") or defaults == "all":
        defaults = known
    if command.values("--no-default-groups", "--only-group"):
        defaults = []
    unwanted = [*command.values("--no-group"), *(["dev"] if command.values("--no-dev") else [])]
    wanted = [*(group for group in defaults if group in known), *command.values("--group", "--only-group")]
    return [group for group in wanted if group not in unwanted]


def _read_conda_file(path: Path, reader: RequirementsReader) -> CondaRequirements:
    from tidemill.inputs.yaml_text import read_yaml

    document = read_yaml(path)
    content = table(document.data)
    dependencies, channels = content.get("dependencies"), content.get("channels") or []
    if not isinstance(dependencies, list) or not isinstance(channels, list):
        raise error_at(path, None, "it must have a list of `dependencies`, and may have one of `channels`.")
    specs = []
    for number, entry in enumerate(dependencies):
        if isinstance(entry, str) and not entry.startswith("-"):
            specs.append(entry)
        elif list(table(entry)) == ["pip"] and isinstance(entry["pip"] or [], list):
            reader.read_lines([str(line) for line in entry["pip"] or ()], path)
        else:
            raise document.error(["dependencies", number], "give a package, or `pip:` with a list.")
    given = content.get("variables") or {}
    if not isinstance(given, dict):
        raise document.error(["variables"], "write each variable as `NAME: value`.")
    variables = {str(name): "" if value is None else str(value) for name, value in given.items()}
    return CondaRequirements([str(channel) for channel in channels], specs, variables)
