"""Finds what, on this machine, would lead a job back into the workdir and so to later edits."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
from pathlib import Path

from tidemill.client.environments.bundles import Bundles
from tidemill.client.snapshots.snapshot import Snapshot
from tidemill.client.snapshots.walk import Omitted
from tidemill.model.spec import JobSpec
from tidemill.protocol.recipes import SEARCH_PATHS, Recipe

MAX_SCANNED_CHARS = 1 << 20
MAX_SCANNED_FILES = 5000
_PROJECT_FILES = ("pyproject.toml", "setup.py")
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
        for path, why in snapshot.listing.left_out.items()
        if why is Omitted.IGNORED and path.endswith(_BUILT_SUFFIXES) and _is_importable(path, snapshot)
    }
    ignored_files = bundles.add(built, are_programs=True) if built else ""
    return Recipe(workdir=str(snapshot.folder), has_editables=has_editables, ignored_files=ignored_files)


def _is_sent(entry: str, snapshot: Snapshot) -> bool:
    path = os.path.relpath(os.path.realpath(entry), snapshot.folder)
    return path == "." or path in snapshot.manifest.by_path


def _is_importable(path: str, snapshot: Snapshot) -> bool:
    return not path.endswith(".py") or f"{os.path.dirname(path)}/__init__.py" in snapshot.manifest.by_path


def _editable_paths(spec: JobSpec, snapshot: Snapshot, search_path: str) -> list[str]:
    """Where the editable installs of the environments at hand lead."""
    programs = [shutil.which(name, path=search_path) for name in ("python", "python3", *spec.command[:1])]
    prefixes = {str(Path(program).absolute().parent.parent) for program in programs if program}
    prefixes |= {os.path.expanduser("~/.local"), f"{snapshot.folder}/.venv", f"{snapshot.folder}/venv"}
    patterns = [f"{glob.escape(prefix)}/lib/p*/site-packages/*.p[ty]*" for prefix in sorted(prefixes)]
    found = []
    for path in (path for pattern in patterns for path in glob.glob(pattern)):
        if path.endswith(".pth") or "editable" in os.path.basename(path):
            found += re.findall(r"""(?m)^/.*|(?<=['"])/[^'"\n]+""", read_start(path))
    return found


def live_code_note(spec: JobSpec, snapshot: Snapshot) -> str:
    """For a larger project around the workdir, or a library elsewhere, which is read from where it is."""
    tops = [top for top in snapshot.folder.parents if any((top / name).exists() for name in _PROJECT_FILES)]
    for path in _editable_paths(spec, snapshot, os.environ.get("PATH", "")):
        code = Path(os.path.realpath(path))
        code = code if code.exists() else Path(f"{code}.py")
        if code.is_relative_to(snapshot.folder) or not code.exists() or (code / "tidemill").exists():
            continue
        if tops and code.is_relative_to(tops[0]):
            cure = f"Submit from {tops[0]}"
        elif not {"site-packages", "dist-packages"} & {*code.parts} and _is_imported(code, spec, snapshot):
            cure = "Name its project by its path among your requirements, and give --environment auto"
        else:
            continue
        return (
            f"{code} is installed as editable and lies outside the workdir, so on this machine the job "
            f"sees later edits to it. {cure}."
        )
    return ""


def _is_imported(code: Path, spec: JobSpec, snapshot: Snapshot) -> bool:
    """`code` is a module, a package or a folder of them."""
    names = {
        code.stem,
        *(p.stem for p in code.glob("*.py")),
        *(p.parent.name for p in code.glob("*/__init__.py")),
    }
    pattern = re.compile(rf"(?:\bimport|\bfrom|\s-m)\s+(?:[\w.]+, *)*({'|'.join(map(re.escape, names))})\b")
    paths = [path for path in snapshot.manifest.by_path if path.endswith((".py", ".sh"))][:MAX_SCANNED_FILES]
    texts = (read_start(f"{snapshot.folder}/{path}") for path in paths)
    return bool(pattern.search(" ".join(spec.command))) or any(map(pattern.search, texts))


def _has_editables(spec: JobSpec, snapshot: Snapshot, search_path: str) -> bool:
    for path in _editable_paths(spec, snapshot, search_path):
        if _is_sent(path, snapshot) or path.startswith(f"{snapshot.folder}/build/"):
            return True
    program = shutil.which(spec.command[0], path=search_path) if spec.command else None
    # A script, or a shim such as pyenv's, may choose any environment, which may hold any package here.
    is_plain_python = program and not spec.shell and os.path.basename(program).startswith("python")
    if is_plain_python and not read_start(str(program), 2).startswith("#!"):
        return False
    return any(
        path.endswith("setup.py")
        or re.search(r"\[(build-system|project)\]", read_start(f"{snapshot.folder}/{path}"))
        for path in snapshot.manifest.by_path
        if path.endswith(_PROJECT_FILES)
    )


def read_start(path: str, size_chars: int = MAX_SCANNED_CHARS) -> str:
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read(size_chars)
    return ""
