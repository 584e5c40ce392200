"""Finds out which of a job's files a build read and wrote, so that it is reused only while they match.

Reads show in access times, which every program leaves, also in a container.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tidemill.agent.layout import short_hash
from tidemill.agent.listing import Listing, list_tree
from tidemill.files.blobs import file_digest
from tidemill.files.manifest import FILE, FOLDER, Entry

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
COMPILED_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".pxd", ".rs", ".f90", ".toml")


@dataclass
class Reads:
    files: dict[str, str] = field(default_factory=dict)  # what each path held; empty if it was absent
    folders: dict[str, str] = field(default_factory=dict)  # a hash of the names that each one held


class Sources:
    """A folder, and the entries that it was filled with: None for the user's own, which is never touched."""

    def __init__(self, folder: str, entries: Mapping[str, Entry] | None) -> None:
        self.folder = folder
        self.entries = entries

    def content(self, path: str) -> str:
        if self.entries is None:
            is_file = os.path.isfile(f"{self.folder}/{path}")
            return file_digest(f"{self.folder}/{path}") if is_file else ""
        entry = self.entries.get(path)
        return entry.digest or entry.target if entry else ""

    @cached_property
    def _children(self) -> dict[str, set[str]]:
        children: dict[str, set[str]] = {"": set()}
        for path, entry in (self.entries or {}).items():
            if entry.kind == FOLDER:
                children.setdefault(path, set())
            while path:
                path, name = posixpath.split(path)
                children.setdefault(path, set()).add(name)
        return children

    def names(self, folder: str) -> str:
        """For ".", only those that Python could import: outputs come and go at the top."""
        names = self._children.get(folder, set())
        if folder == ".":
            names = {name for name in self._children[""] if self._is_importable(name)}
        return short_hash(*sorted(names))

    def _is_importable(self, name: str) -> bool:
        return name == "src" or any(each.endswith(".py") for each in self._children.get(name, [name]))

    def first_change(self, reads: Reads) -> str:
        """A path that differs from what was read, or empty."""
        changed = (path for path, content in reads.files.items() if self.content(path) != content)
        relisted = (f"{path or '.'}/" for path, names in reads.folders.items() if self.names(path) != names)
        return next(changed, "") or next(relisted, "")

    def reads_of(self, files: Iterable[str], folders: Iterable[str] = ()) -> Reads:
        return Reads(
            {path: self.content(path) for path in files}, {path: self.names(path) for path in folders}
        )

    def all_below(self, folder: str) -> tuple[list[str], list[str]]:
        """Files and folders."""
        prefix = "" if folder == "." else f"{folder}/"
        if self.entries is None:
            return self._code_below(prefix), []
        files = [path for path in self.entries if path.startswith(prefix)]
        return files, [path for path in self._children if path == folder or path.startswith(prefix)]

    def _code_below(self, prefix: str) -> list[str]:
        """The user's own folder also holds data, results and environments."""
        found = []
        for parent, folders, names in os.walk(f"{self.folder}/{prefix}"):
            is_environment = "pyvenv.cfg" in names or "conda-meta" in folders
            folders[:] = [n for n in folders if not (is_environment or n.startswith(".") or n == "build")]
            code = [name for name in names if name.endswith((".py", *COMPILED_SUFFIXES))]
            found += [os.path.relpath(f"{parent}/{name}", self.folder) for name in code]
        return found

    def named_in(self, text: str) -> list[str]:
        """The files that a script mentions."""
        words = {posixpath.normpath(word) for word in re.findall(r"[\w./+@-]+", text)}
        return [word for word in words if not word.startswith(("/", "..")) and self.content(word)]


class Trace:
    """Begin one before a build, and end it afterwards. Both are slow for a large folder."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._before: Listing = {}
        self.sees_reads = False  # not in the user's own folder, nor on a disk that is mounted with noatime
        self.files: list[str] = []  # that were read
        self.folders: list[str] = []  # that were listed
        self.written: list[str] = []

    def begin(self) -> None:
        root = self._sources.folder
        if self._sources.entries is None:
            return
        self._before = list_tree(root)
        for path in self._before:
            with contextlib.suppress(OSError):
                modified_ns = os.lstat(f"{root}/{path}").st_mtime_ns
                os.utime(f"{root}/{path}", ns=(0, modified_ns), follow_symlinks=False)
        with tempfile.NamedTemporaryFile(dir=root, buffering=0) as probe:
            probe.write(b".")
            for path in (probe.name, root):
                os.utime(path, ns=(0, os.stat(path).st_mtime_ns))
            os.pread(probe.fileno(), 1, 0)
            os.listdir(root)
            self.sees_reads = all(os.stat(path).st_atime_ns for path in (probe.name, root))

    def end(self) -> None:
        root, entries = self._sources.folder, self._sources.entries
        if entries is None:
            return
        for path, stamp in self._before.items() if self.sees_reads else ():
            with contextlib.suppress(OSError):
                if not os.lstat(f"{root}/{path}").st_atime_ns:
                    continue
            if stat.S_ISDIR(stamp.mode):
                self.folders.append(path)
            elif path in entries:
                self.files.append(path)
        for path, stamp in list_tree(root).items():
            before = self._before.get(path)
            is_same = before and replace(before, changed_ns=stamp.changed_ns) == stamp  # `begin` changed that
            if not is_same and "__pycache__" not in path.split("/"):
                self.written.append(path)
        # What it wrote may depend on what was there, as with `test -f x || make x`.
        self.files += [path for path in self.written if entries.get(path, Entry(path)).kind == FILE]
