"""What a job's command says of its environment: its script, its Python, and the options of `uv run`."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import Path

from tidemill.client.shell_context import command_words
from tidemill.model.errors import InputError
from tidemill.model.spec import JobSpec

# The options of `uv run` that choose packages, as `uv export` takes them too.
_CHOICES = ("--extra", "--no-extra", "--group", "--no-group", "--only-group", "--package")
_CHOICE_FLAGS = (
    *("--all-extras", "--all-groups", "--all-packages"),
    *("--no-dev", "--only-dev", "--no-default-groups"),
)
_ADDITIONS = {"--with": "", "-w": "", "--with-editable": "-e ", "--with-requirements": "-r "}
_WITH_VALUE = (*_CHOICES, *_ADDITIONS, "--python", "-p")
_FLAGS = (
    *_CHOICE_FLAGS,
    *("--frozen", "--locked", "--no-sync", "--no-project", "--active", "--exact", "--isolated"),
    *("--quiet", "-q", "--no-progress", "--script", "-s", "--module", "-m"),
)
# These choose other versions or builds, and are not followed.
_SETTINGS = ("--resolution", "--prerelease", "--exclude-newer", "--config-setting", "-C", "--config-file")
_UPGRADES = ("--upgrade-package", "-P")
_UNFOLLOWED = (*_SETTINGS, *_UPGRADES, "--upgrade", "-U", "--no-sources")
# These leave the command to the real `uv run`, which then finds the environment built.
_OTHERS_WITH_VALUE = (
    *("--env-file", "--directory", "--project", "--cache-dir", "--color", "--link-mode"),
    *("--index", "--default-index", "--index-url", "-i", "--extra-index-url", "--find-links", "-f"),
    *("--index-strategy", *_SETTINGS, *_UPGRADES),
)


@dataclass
class ParsedCommand:
    program: str = ""
    script: str = ""  # the first Python file of the workdir that it runs
    project: str = "."  # the folder in which `uv run` or `poetry run` would look for one
    python: str = ""  # a version that it asks for
    options: list[tuple[str, str]] = field(default_factory=list)  # of `uv run`, each with its value if any
    launcher_words: int = 0
    launcher: list[str] = field(default_factory=list)

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def check_options(self) -> None:
        for name, _ in self.options:
            if name in _UNFOLLOWED:
                raise InputError(
                    f"The job's environment is built beforehand, so `uv run {name}` would have no effect. "
                    "Put that setting under [tool.uv] in pyproject.toml, or give --environment none."
                )

    @property
    def choices(self) -> list[str]:
        chosen = [pair for pair in self.options if pair[0] in (*_CHOICES, *_CHOICE_FLAGS)]
        return [f"{name}={value}" if value else name for name, value in chosen]

    @property
    def additions(self) -> list[str]:
        """As lines of a requirements file."""
        lines = []
        for name, value in self.options:
            if name in _ADDITIONS:  # a comma parts packages, but not the bounds or the extras of one
                lines += [_ADDITIONS[name] + each for each in re.split(r",\s*(?=\w)(?![^\[]*\])", value)]
        return lines


def read_command(spec: JobSpec, workdir: Path) -> ParsedCommand:
    words, command = command_words(spec), ParsedCommand()
    pairs = [(os.path.basename(one), other) for one, other in pairwise(words)]
    start = 0
    if ("uv", "run") in pairs[: None if spec.shell else 1]:
        start = _read_uv_options(words, pairs.index(("uv", "run")) + 2, command)
    elif pairs[:1] == [("poetry", "run")]:
        start = command.launcher_words = 2
    runs = [number for number, pair in enumerate(pairs) if pair in (("uv", "run"), ("poetry", "run"))]
    folder = os.path.join(_folder_after(words[: runs[0]] if runs else words), *command.values("--directory"))
    if runs and (start or spec.shell):
        command.project = os.path.normpath(os.path.join(folder, *command.values("--project")))
    command.program = next(iter(words[start:]), "")
    is_script = command.values("--script", "-s") or command.program.endswith(".py")
    if command.values("--module", "-m"):
        command.launcher = ["python", "-m"]
    elif is_script and start:
        command.launcher = ["python"]
    if spec.shell or not command.launcher_words:
        command.launcher_words, command.launcher = 0, []
    scripts = [word for word in words[start:] if word.endswith(".py")]
    scripts = [command.program, *scripts] if is_script or "/" in command.program else scripts
    scripts = [os.path.normpath(os.path.join(place, word)) for word in scripts for place in (folder, "")]
    command.script = next((word for word in scripts if _is_in(workdir, word)), "")
    named = re.fullmatch(r"python(3\.\d+)", command.program)
    command.python = [named[1] if named else "", *command.values("--python", "-p")][-1]
    return command


def _folder_after(words: list[str]) -> str:
    """Where the `cd` commands before the first Python file lead."""
    before = takewhile(lambda word: not word.endswith(".py"), words)
    return os.path.join("", *(other for one, other in pairwise(before) if one == "cd"))


def _is_in(workdir: Path, word: str) -> bool:
    return os.path.isfile(workdir / word) and (workdir / word).resolve().is_relative_to(workdir)


def _read_uv_options(words: list[str], position: int, command: ParsedCommand) -> int:
    """Returns where the program stands."""
    is_understood = True
    while position < len(words) and words[position].startswith("-"):
        name, equals, value = words[position].partition("=")
        position += 1
        if name == "--":
            break
        if name in (*_WITH_VALUE, *_OTHERS_WITH_VALUE) and not equals:
            value, position = "".join(words[position : position + 1]), position + 1
        command.options.append((name, value))
        is_understood &= name in (*_WITH_VALUE, *_FLAGS)
    command.launcher_words = position if is_understood and position < len(words) else 0
    return position
