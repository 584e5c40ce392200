"""Chooses the Python version: the one that the project pins, or else the submitter's."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from tidemill.client.environments.declarations.commands import ParsedCommand
from tidemill.client.environments.declarations.project_files import ProjectFiles
from tidemill.client.environments.uv_program import ResolveError, run_tool, run_uv
from tidemill.model.errors import InputError

_MINORS = range(8, 20)
_PATCHES = range(30)
_ASK = "import os, sys; print(*sys.version_info[:3], sep='.'); print(os.path.realpath(sys.executable))"


@dataclass(frozen=True)
class PythonVersion:
    version: str  # with its patch
    bounds: str = ""  # the project's
    path: str = ""  # empty if this machine lacks it

    @property
    def minor(self) -> str:
        return self.version.rpartition(".")[0]

    @property
    def request(self) -> str:
        """For a node, where any patch will do that the project allows."""
        return ",".join(filter(None, [f"=={self.minor}.*", self.bounds]))


def active_python() -> str:
    """What `python` means at the prompt; empty if nothing."""
    return shutil.which("python") or shutil.which("python3") or ""


def choose_python(files: ProjectFiles, command: ParsedCommand, requires_python: str) -> PythonVersion:
    try:
        bounds = SpecifierSet(requires_python)
    except InvalidSpecifier:
        raise InputError(f"requires-python is {requires_python!r:.100}. Write it as in '>=3.11'.") from None
    pin = command.python or os.environ.get("UV_PYTHON", "") or _pinned(files)
    version = re.search(r"(?<![\w.])(?:c?python[-@]?)?(3\.\d+)", os.path.basename(pin))
    wanted = bounds & SpecifierSet(f"=={version[1]}.*" if version else "")
    own = [str(files.workdir / ".venv/bin/python"), active_python()]
    own = own[::-1] if os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") else own
    for program in [pin] if "/" in pin else own:
        if (found := _ask(program, files)) and found[0] in wanted:
            return PythonVersion(found[0], str(bounds), found[1])
    with contextlib.suppress(ResolveError):
        program = run_uv(["python", "find", "--no-project", str(wanted) or "3"], files.workdir).strip()
        if found := _ask(program, files):
            return PythonVersion(found[0], str(bounds), found[1])
    for minor in _MINORS:
        if fitting := [each for patch in _PATCHES if (each := f"3.{minor}.{patch}") in wanted]:
            return PythonVersion(fitting[-1], str(bounds))
    asked = f"Python {pin} is asked for, but the project" if version else "No Python 3 fits: the project"
    raise InputError(f"{asked} requires Python {bounds}. Correct .python-version or requires-python.")


def _pinned(files: ProjectFiles) -> str:
    """The nearest .python-version, up to the top of the repository."""
    for folder in (files.workdir, *files.workdir.parents):
        if files.has(folder / ".python-version"):
            lines = [line.strip() for line in files.text(folder / ".python-version").split("\n")]
            return next((line for line in lines if line and not line.startswith("#")), "")
        if (folder / ".git").exists():
            break
    return ""


def _ask(program: str, files: ProjectFiles) -> list[str]:
    """Its version and its real path, or nothing."""
    with contextlib.suppress(ResolveError):
        if program and files.has(program):
            answer = run_tool([program, "-S", "-c", _ASK], files.workdir, {}).splitlines()[-2:]
            return answer if len(answer) == 2 and files.has(answer[1]) else []
    return []
