"""The packages of the submitter's active environment, for a project that lists none."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from tidemill.client.environments.declarations.indexes import Indexes, local_path
from tidemill.client.environments.declarations.project_files import ProjectFiles
from tidemill.client.environments.declarations.requirements import (
    CondaRequirements,
    Requirements,
    package_name,
)
from tidemill.client.environments.interpreters import active_python
from tidemill.client.environments.local_paths import MAX_SCANNED_FILES, read_start
from tidemill.client.environments.uv_program import ResolveError, run_tool
from tidemill.model.spec import JobSpec

# Tidemill has no part in a job, and the others come with every environment.
_LEFT_OUT = ("tidemill", "pip", "uv")
_IMPORT = re.compile(
    r"\bimport\s+([\w, ]+)|\bfrom\s+(\w+)[\w.]*\s+import\b|\s-m\s*(\w+)|import_module\(.(\w+)"
)
_CODE_SUFFIXES = (".py", ".ipynb", ".sh", ".bash", "Makefile", ".sbatch")


class ActiveEnvironment:
    def __init__(self, files: ProjectFiles, python: str = "") -> None:
        """By default, that of the Python at the prompt."""
        self._files = files
        self.packages: dict[str, dict[str, Any]] = {}
        self.prefix = Path()
        own = files.workdir / ".venv/bin/python"
        is_activated = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
        if not (python := python or (str(own) if files.has(own) and not is_activated else active_python())):
            return
        probe = Path(__file__).with_name("active_probe.py").read_text()
        try:
            answer = json.loads(run_tool([python, "-c", probe], files.workdir, {}).splitlines()[-1])
        except (ResolveError, ValueError, IndexError):  # older than Python 3.8, or a shim that leads nowhere
            return
        self.prefix = Path(answer["prefix"])
        for folder in answer["path"]:
            files.note(folder)
        for package in answer["packages"]:
            name = canonicalize_name(package["name"])
            # The system's own packages, such as Debian's, are on no index.
            if package["installer"] not in ("", "debian", "rpm") and name not in _LEFT_OUT:
                self.packages.setdefault(name, package)

    def has_project(self, folder: Path) -> bool:
        origins = [local_path(package["origin"].get("url", "")) for package in self.packages.values()]
        return any(origin and Path(origin).resolve() == folder for origin in origins)

    def is_used_by(self, spec: JobSpec, paths: Iterable[str]) -> bool:
        """Whether the command, or code in the workdir, imports or runs any of its packages."""
        modules = {module for package in self.packages.values() for module in package["modules"]}
        programs = {program for package in self.packages.values() for program in package["programs"]}
        for name, package in self.packages.items():  # an editable install's record names no module
            modules |= {name.replace("-", "_")} if "dir_info" in package["origin"] else set()
        code = [path for path in paths if path.endswith(_CODE_SUFFIXES)]
        if len(code) > MAX_SCANNED_FILES:
            return bool(self.packages)
        for path in ("", *code):
            text = read_start(f"{self._files.workdir}/{path}") if path else " ".join(spec.command)
            imported = {
                word for found in _IMPORT.findall(text) for word in re.findall(r"\w+", " ".join(found))
            }
            run = set() if path.endswith(".py") else set(re.findall(r"(?m)(?:^|[;&|(])\s*([\w.-]+)", text))
            if imported & modules or run & programs:
                return True
        return False

    def requirements(self, indexes: Indexes, *, is_this_platform: bool) -> Requirements:
        """On another platform, what only this one needs is left out, and what that one needs is added."""
        found = Requirements(f"the packages of {self.prefix}", keeps_pins_alone=True)
        needs = [need for package in self.packages.values() for need in package["requires"]]
        conditional = [package_name(need) for need in needs if re.search(";.*platform", need)]
        for name, package in self.packages.items():
            if package["installer"] != "conda":
                is_optional = not is_this_platform and name in {*map(canonicalize_name, conditional)}
                (found.constraints if is_optional else found.lines).append(_pin(name, package, indexes))
        if (self.prefix / "conda-meta").is_dir():
            found.conda = self._conda_requirements()
        return found

    def _conda_requirements(self) -> CondaRequirements:
        """What nothing else needs, and the Python packages; the libraries below differ between platforms."""
        records = [
            json.loads(p.read_bytes()) for p in self._files.note(self.prefix / "conda-meta").glob("*.json")
        ]
        needed = {need.split()[0] for record in records for need in record["depends"]}
        kept = [r for r in records if r["name"] not in needed or r["name"] in ("python", *self.packages)]
        channels = [record["url"].rsplit("/", 2)[0] for record in records if record.get("url")]
        ranked = sorted(set(channels), key=lambda channel: (channels.count(channel), channel))
        return CondaRequirements(ranked, sorted(f"{record['name']}={record['version']}" for record in kept))


def _pin(name: str, package: dict[str, Any], indexes: Indexes) -> str:
    origin = package["origin"]
    url = origin.get("url", "")
    if not url or (local_path(url) and not os.path.exists(local_path(url))):
        return f"{name}=={package['version']}"
    indexes.address(url)
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    below = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{name} @ {url}{below}"
