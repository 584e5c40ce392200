"""Gives an attempt its own small virtual environment, on top of a cached one.

What a build left that names the working copy it was made in, such as an editable install's .pth file, is
copied into it with this attempt's folder in that one's place.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shutil
import stat
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from tidemill.agent.builds.cache import Build
from tidemill.agent.storage.listing import list_tree

MAX_SCRIPT_BYTES = 1 << 20
MAX_SAVED_BYTES = 256 << 20
# Sorts after a project's own .pth files, so that their folders come first on sys.path.
_LINK_FILE = "~tidemill.pth"
_POINTER_SUFFIXES = (".pth", ".egg-link", ".py")
_NOT_SHARED = ("conda-meta", ".lock")

Moves = list[tuple[str, str]]  # each old path, and the new


def site_packages(prefix: str) -> str:
    """Relative to the prefix; empty if it has no Python."""
    found = glob.glob(f"{glob.escape(prefix)}/lib/p*/site-packages")
    return next((path[len(prefix) + 1 :] for path in found if not os.path.islink(os.path.dirname(path))), "")


def make_venv(folder: str, base: str, *, sees_packages: bool = True) -> None:
    """One with the Python and the packages of `base`, a virtual environment or a conda prefix."""
    os.makedirs(f"{folder}/bin", exist_ok=True)
    packages = site_packages(base)
    if not packages:
        return
    os.makedirs(f"{folder}/{packages}")
    os.symlink("lib", f"{folder}/lib64")
    if os.path.exists(f"{base}/pyvenv.cfg"):
        shutil.copyfile(f"{base}/pyvenv.cfg", f"{folder}/pyvenv.cfg")
    else:
        write_file(f"{folder}/pyvenv.cfg", f"home = {base}/bin\ninclude-system-site-packages = false\n")
    for name in {"python", "python3", packages.split("/")[1]}:
        os.symlink(f"{base}/bin/python", f"{folder}/bin/{name}")
    if sees_packages:
        link_packages(folder, base)


def link_packages(prefix: str, other: str) -> None:
    """Two may be linked to each other."""
    if packages := site_packages(other):
        folder = ascii(f"{other}/{packages}")
        line = f"import site, sys; {folder} in sys.path or site.addsitedir({folder})\n"
        write_file(f"{prefix}/{packages}/{_LINK_FILE}", line)


def unlink_packages(prefix: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{prefix}/{site_packages(prefix)}/{_LINK_FILE}")


def share_rest(folder: str, base: Build, moves: Moves) -> None:
    """Copies its scripts, which must run with this environment's Python, and links to all else."""
    for name in base.scripts:
        prefix = "" if name.startswith("activate") else "/bin/python"
        own_moves = [(base.folder + prefix, folder + prefix), *moves]
        if not os.path.lexists(f"{folder}/bin/{name}"):
            with contextlib.suppress(FileNotFoundError):
                _copy(f"{base.folder}/bin/{name}", f"{folder}/bin/{name}", own_moves)
    for part in ("/bin", "/lib", ""):
        if os.path.isdir(base.folder + part) and os.path.isdir(folder + part):
            for name in set(os.listdir(base.folder + part)) - {*_NOT_SHARED, *os.listdir(folder + part)}:
                os.symlink(f"{base.folder}{part}/{name}", f"{folder}{part}/{name}")


def write_file(path: str, text: str, mode: int = 0o644) -> None:
    with open(path, "wb") as file:
        file.write(os.fsencode(text))
    os.chmod(path, mode)


def _mentions(path: str, text: str) -> bool:
    """Whether a link or a small text file holds this text."""
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return text in os.readlink(path)
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SCRIPT_BYTES:
        return False
    with open(path, "rb") as file:
        content = file.read()
    return b"\0" not in content and os.fsencode(text) in content


def find_scripts(build: Build) -> None:
    """Fills in `scripts`, and `names_sources` if one of them does."""
    for name in os.listdir(f"{build.folder}/bin"):
        path = f"{build.folder}/bin/{name}"
        names_sources = _mentions(path, build.made_in)
        build.names_sources |= names_sources
        if names_sources or name.startswith("activate") or _mentions(path, f"{build.folder}/bin/python"):
            build.scripts.append(name)


def take_out_pointers(build: Build, destination: str) -> None:
    """Moves away the files by which an editable install leads to the working copy."""
    packages = site_packages(build.folder)
    for name in os.listdir(f"{build.folder}/{packages}") if packages else ():
        path = f"{build.folder}/{packages}/{name}"
        if (name.endswith(_POINTER_SUFFIXES) or os.path.islink(path)) and _mentions(path, build.made_in):
            os.makedirs(f"{destination}/{packages}", exist_ok=True)
            os.replace(path, f"{destination}/{packages}/{name}")
            build.names_sources = True


def installed_from(build: Build) -> list[str]:
    """The folders and archives from which a package was installed into it (PEP 610), unless as editable.

    Those of the working copy are relative to it.
    """
    paths = []
    pattern = f"{glob.escape(build.folder)}/lib/p*/site-packages/*.dist-info/direct_url.json"
    for path in glob.glob(pattern):
        with contextlib.suppress(OSError, ValueError, LookupError), open(path, "rb") as file:
            origin = json.load(file)
            source = os.path.realpath(unquote(urlsplit(origin["url"]).path))
            inside = os.path.relpath(source, os.path.realpath(build.made_in))
            if origin["url"].startswith("file:") and not origin.get("dir_info", {}).get("editable"):
                paths.append(source if inside.startswith("..") else inside)
    return paths


def save(folder: str, paths: Iterable[str], destination: str) -> bool:
    """False, with nothing saved, if they are too large."""
    paths = sorted(paths)
    if sum(os.lstat(f"{folder}/{path}").st_size for path in paths) > MAX_SAVED_BYTES:
        return False
    for path in paths:
        os.makedirs(os.path.dirname(f"{destination}/{path}"), exist_ok=True)
        _copy(f"{folder}/{path}", f"{destination}/{path}", [])
    return True


def restore(saved: str, folder: str, moves: Moves) -> bool:
    """Whether there was anything."""
    paths = sorted(list_tree(saved))
    for path in paths:
        _copy(f"{saved}/{path}", f"{folder}/{path}", moves)
    return bool(paths)


def _copy(source: str, target: str, moves: Moves) -> None:
    mode = os.lstat(source).st_mode
    if stat.S_ISDIR(mode):
        os.makedirs(target, exist_ok=True)
        return
    with contextlib.suppress(FileNotFoundError):
        os.unlink(target)
    if stat.S_ISLNK(mode):
        os.symlink(_moved(os.fsencode(os.readlink(source)), moves), target)
    elif stat.S_ISREG(mode) and any(_mentions(source, old) for old, _ in moves):
        with open(source, "rb") as file:
            write_file(target, os.fsdecode(_moved(file.read(), moves)), stat.S_IMODE(mode))
    elif stat.S_ISREG(mode):
        shutil.copy2(source, target)


def _moved(content: bytes, moves: Moves) -> bytes:
    for old, new in moves:
        content = content.replace(os.fsencode(old), os.fsencode(new))
    return content
