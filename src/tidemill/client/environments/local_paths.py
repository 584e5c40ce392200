"""Finds what, on this machine, would lead a job back into the workdir and so to later edits."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from pathlib import Path

from tidemill.client.environments.bundles import Bundles
from tidemill.client.snapshots import Snapshot
from tidemill.client.walking import Omitted
from tidemill.model.spec import JobSpec
from tidemill.protocol.recipes import SEARCH_PATHS, Recipe

MAX_SCANNED_CHARS = 1 << 20
# What a build leaves inside a package, and git ignores.
_BUILT_SUFFIXES = (".so", ".dylib", ".pyd", ".py")


def local_recipe(spec: JobSpec, snapshot: Snapshot, bundles: Bundles) -> Recipe:
    """Empty if nothing leads there, which keeps small jobs quick."""
    variables = {**os.environ, "PATH": f"{spec.local_path}:{os.environ.get('PATH', '')}", **spec.env}
    entries = [entry for name in SEARCH_PATHS for entry in variables.get(name, "").split(os.pathsep)]
    # Only the client makes PATH's relative entries absolute; the others already follow the job.
    entries += [
        os.path.abspath(entry) for entry in variables["PATH"].split(os.pathsep) if entry not in ("", ".")
    ]
    is_searched = any(_is_sent(entry, snapshot) for entry in entries if os.path.isabs(entry))
    has_editables = not spec.image and _has_editables(spec, snapshot, variables["PATH"])
    if not (is_searched or has_editables):
        return Recipe()
    built = {
        path: snapshot.folder / path
        for path, why in snapshot.found.left_out.items()
        if why is Omitted.IGNORED and path.endswith(_BUILT_SUFFIXES) and _is_importable(path, snapshot)
    }
    ignored_files = bundles.add(built, are_programs=True) if built else ""
    return Recipe(workdir=str(snapshot.folder), has_editables=has_editables, ignored_files=ignored_files)


def _is_sent(entry: str, snapshot: Snapshot) -> bool:
    path = os.path.relpath(os.path.realpath(entry), snapshot.folder)
    return path == "." or path in snapshot.manifest.by_path


def _is_importable(path: str, snapshot: Snapshot) -> bool:
    return not path.endswith(".py") or f"{os.path.dirname(path)}/__init__.py" in snapshot.manifest.by_path


def _has_editables(spec: JobSpec, snapshot: Snapshot, search_path: str) -> bool:
    programs = [shutil.which(name, path=search_path) for name in ("python", "python3", *spec.command[:1])]
    prefixes = {str(Path(program).absolute().parent.parent) for program in programs if program}
    prefixes |= {os.path.expanduser("~/.local"), f"{snapshot.folder}/.venv", f"{snapshot.folder}/venv"}
    patterns = [f"{glob.escape(prefix)}/lib/p*/site-packages/[!.]*.p[ty]*" for prefix in prefixes]
    for path in (path for pattern in patterns for path in glob.glob(pattern)):
        if path.endswith(".pth") or "editable" in os.path.basename(path):
            paths = re.findall(r"""(?m)^/.*|(?<=['"])/[^'"\n]+""", beginning(path))
            if any(_is_sent(each, snapshot) for each in paths):
                return True
    # A script, or a shim such as pyenv's, may choose any environment, which may hold any package here.
    is_plain_python = programs[-1] and not spec.shell and os.path.basename(programs[-1]).startswith("python")
    if is_plain_python and not beginning(str(programs[-1]), 2).startswith("#!"):
        return False
    return any(
        path.endswith("setup.py")
        or re.search(r"\[(build-system|project)\]", beginning(f"{snapshot.folder}/{path}"))
        for path in snapshot.manifest.by_path
        if path.endswith(("setup.py", "pyproject.toml"))
    )


def beginning(path: str, size_chars: int = MAX_SCANNED_CHARS) -> str:
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read(size_chars)
    return ""
