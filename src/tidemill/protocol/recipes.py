"""How to build a job's Python environment: what the client plans, and the agent carries out."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, field

from tidemill.common.records import from_peer, to_json

# The plan's entry for the submitter's own machine. The others are named by platform.
LOCAL = "local"
# The secret that holds, as JSON, the variables by which the installers log in to indexes.
CREDENTIALS = "TIDEMILL_INDEX_CREDENTIALS"

# On the submitter's machine, entries of these that lead into the workdir go to the working copy.
SEARCH_PATHS = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH"),
    *("CLASSPATH", "NODE_PATH", "PERL5LIB", "RUBYLIB", "R_LIBS", "JULIA_LOAD_PATH", "MATLABPATH"),
)

# Names in a recipe's `files`.
LOCK = "pylock.toml"
UV_CONFIG = "uv.toml"
CONDA_LOCK = "conda.txt"
CERTIFICATES = "certificates.pem"
PACKAGES = "packages"  # the files from the submitter's disk that the lock names
LINKS = "links"  # the small wheels in the submitter's --find-links folders, which builds may need


@dataclass(frozen=True)
class Project:
    """A package that is installed from its source, as editable."""

    path: str  # relative to the working copy, unless it has a manifest
    manifest: str = ""  # of a project outside the workdir
    is_optional: bool = False  # nothing asked for it, so the job runs even if it cannot be installed
    variables: dict[str, str] = field(default_factory=dict)  # for its build


@dataclass(frozen=True)
class Recipe:
    key: str = ""  # equal keys give equal dependencies; empty if nothing is to be built
    source: str = ""  # what it was resolved from, such as "uv.lock"
    python: str = ""  # a version, or on the submitter's machine an interpreter
    files: str = ""  # a manifest
    projects: list[Project] = field(default_factory=list)
    has_isolated_builds: bool = False  # so its projects can be built before its packages are there
    variables: dict[str, str] = field(default_factory=dict)  # settings for the installers
    exports: dict[str, str] = field(default_factory=dict)  # the job's variables that its source sets
    # Each program is a path on the node, or a manifest that holds it under its name.
    uv: str = ""
    micromamba: str = ""
    launcher_words: int = 0  # the command's first words, such as `poetry run`, that `launcher` replaces
    launcher: list[str] = field(default_factory=list)
    has_submitters_files: bool = False  # it is built where their settings and caches are at hand
    workdir: str = ""  # there, search paths that lead into this folder go to the working copy
    has_editables: bool = False  # and so do the editable installs that lead into it
    ignored_files: str = ""  # a manifest of what its editable packages hold besides the snapshot

    def manifests(self) -> list[str]:
        names = [self.files, self.uv, self.micromamba, *(project.manifest for project in self.projects)]
        return [name for name in (*names, self.ignored_files) if name and not name.startswith("/")]

    def without_build(self) -> Recipe:
        return Recipe(
            workdir=self.workdir, has_editables=self.has_editables, ignored_files=self.ignored_files
        )


def dump_plan(recipes: dict[str, Recipe]) -> str:
    return to_json(recipes) if recipes else ""


def load_plan(text: str) -> dict[str, Recipe]:
    """Raises ValueError for anything else than a plan."""
    try:
        return from_peer(dict[str, Recipe], json.loads(text or "{}"))
    except RecursionError as error:
        raise ValueError(str(error)) from None


def plan_manifests(text: str) -> set[str]:
    """Raises ValueError as `load_plan` does."""
    return {name for recipe in load_plan(text).values() for name in recipe.manifests()}


def platform_name(system: str, machine: str) -> str:
    return f"{system}-{'aarch64' if machine == 'arm64' else machine}"


def this_platform() -> str:
    return platform_name(sys.platform, os.uname().machine)


def container_platform(platform: str) -> str:
    return platform_name("linux", platform.partition("-")[2])
