"""What a source asks for, in the form that the resolver takes."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from tidemill.client.environments.declarations.indexes import Indexes, local_path
from tidemill.client.environments.declarations.project_files import ProjectFiles
from tidemill.inputs.text import error_at

MAX_INCLUDE_DEPTH = 32
_OPTION = re.compile(r"(--[a-z-]+|-[a-zA-Z])(?:\s*=\s*|\s*)(.*)")
# pip takes them in a requirements file, and they change nothing that is resolved.
_IGNORED_OPTIONS = ("--prefer-binary", "--require-hashes", "--use-feature")


@dataclass
class CondaRequirements:
    channels: list[str]
    specs: list[str]
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class Requirements:
    source: str  # its name, for the user
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # for `uv pip compile`
    preferences: dict[str, str] = field(default_factory=dict)  # versions that are kept where they still fit
    forks: list[dict[str, str]] = field(default_factory=list)  # preferences that hold under a marker
    hashes: dict[str, list[str]] = field(default_factory=dict)  # the only SHA-256s that a package may have
    from_index: list[tuple[str, str, str]] = field(default_factory=list)  # a name, a marker, its one index
    lock: Path | None = None  # a uv.lock or a pylock.toml, which is taken as it is
    is_pinned: bool = False  # the preferences come from a lock file, so a departure is worth a note
    keeps_pins_alone: bool = False  # the lines are all that is installed on this machine
    project: Path | None = None  # the folder whose pyproject.toml or setup.py it was read from
    is_standalone: bool = False  # the project around it is no part of it
    requires_python: str = ""
    conda: CondaRequirements | None = None


def package_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


class RequirementsReader:
    """Follows a requirements file's includes, and takes its index options, as pip does."""

    def __init__(self, files: ProjectFiles, indexes: Indexes, requirements: Requirements) -> None:
        self._files = files
        self._indexes = indexes
        self._requirements = requirements
        self._open: list[Path] = []

    def read_file(self, path: Path, *, as_constraints: bool = False) -> None:
        if path in self._open or len(self._open) >= MAX_INCLUDE_DEPTH:
            raise error_at(self._files.name(path), None, "it includes itself. Remove that -r or -c.")
        self._open.append(path)
        self.read_lines(self._files.text(path).split("\n"), path, as_constraints=as_constraints)
        self._open.pop()

    def read_lines(self, lines: list[str], path: Path, *, as_constraints: bool = False) -> None:
        joined = ""
        for number, line in enumerate([*lines, ""], 1):
            joined += re.sub(r"(^|\s)#.*", "", line).rstrip()
            if joined.endswith("\\"):
                joined = joined[:-1]
                continue
            try:
                if text := re.sub(r"\$\{([A-Z0-9_]+)\}", _variable, joined).strip():
                    self._read_line(text, path.parent, as_constraints)
            except ValueError as error:
                raise error_at(self._files.name(path), number, f"{error}.") from None
            joined = ""

    def _read_line(self, line: str, folder: Path, as_constraints: bool) -> None:
        option = _OPTION.fullmatch(line)
        if option and option[1] not in ("-e", "--editable"):
            value, *rest = shlex.split(option[2]) or [""]
            if value.startswith("-"):
                value, rest = "", [value, *rest]
            self._read_option(option[1], value, folder, as_constraints)
            if rest:
                self._read_line(shlex.join(rest), folder, as_constraints)
            return
        for url in re.findall(r"(?:git\+)?https?://\S+", line):
            self._indexes.address(url)
        if option and re.match(r"(git|hg|svn|bzr)\+", option[2]):
            line = option[2]  # uv has no editable checkouts, and nobody edits one on a node
        elif not option:
            _check_requirement(line)
        if hashes := re.findall(r"\s--hash[= ]\s*sha256:(\w+)", line):
            self._requirements.hashes.setdefault(package_name(line), []).extend(hashes)
        (self._requirements.constraints if as_constraints else self._requirements.lines).append(line)

    def _read_option(self, name: str, value: str, folder: Path, as_constraints: bool) -> None:
        indexes, arguments = self._indexes, self._requirements.arguments
        if name in ("-r", "--requirement", "-c", "--constraint"):
            self._include(value, folder, as_constraints or name in ("-c", "--constraint"))
        elif name in ("-i", "--index-url"):
            indexes.default = indexes.address(value)
        elif name == "--extra-index-url":
            indexes.add_extra(value)
        elif name in ("-f", "--find-links"):
            indexes.links.append(indexes.address(value, folder if (folder / value).exists() else None))
        elif name == "--no-index":
            indexes.is_off = True
        elif name == "--trusted-host":
            indexes.insecure_hosts.append(value)
        elif name == "--pre":
            arguments.append("--prerelease=allow")
        elif name in ("--no-binary", "--only-binary"):
            arguments += [f"{name}={package}" for package in value.split(",")]
        elif name not in _IGNORED_OPTIONS:
            raise ValueError(f"{name} is not an option of a requirements file. Remove it")

    def _include(self, place: str, folder: Path, as_constraints: bool) -> None:
        if not (path := local_path(place)):
            self._indexes.address(place)
            self._requirements.lines.append(f"{'-c' if as_constraints else '-r'} {place}")
        elif self._files.has(folder / path):
            self.read_file(self._files.note(folder / path), as_constraints=as_constraints)
        else:
            raise ValueError(f"there is no file {place or 'named'}. Check the path")


def _variable(match: re.Match[str]) -> str:
    if match[1] == "PROJECT_ROOT" and match[1] not in os.environ:
        return match[0]  # uv's own
    if match[1] not in os.environ:
        raise ValueError(f"the variable {match[1]} is not set here. Export it before you submit")
    return os.environ[match[1]]


def _check_requirement(line: str) -> None:
    """Here, the message can name the file and the line. Paths and addresses are left to uv."""
    from packaging.requirements import InvalidRequirement, Requirement

    if "/" in line or line.startswith(".") or re.search(r"\.(whl|zip|tar\.\w+)\b", line):
        return
    try:
        Requirement(re.split(r"\s--", line)[0])
    except InvalidRequirement as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{line!r:.100} is not a requirement such as numpy==2.1: {reason}") from None
