"""Finds out which of a job's files a build read and wrote, so that it is reused only while they match.

Reads show in access times, which every program leaves, also in a container.
"""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import os
import posixpath
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tidemill.agent.layout import short_hash
from tidemill.agent.storage.listing import Listing, list_tree
from tidemill.files.blobs import file_digest
from tidemill.files.manifest import FILE, FOLDER, Entry

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
COMPILED_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".pxd", ".rs", ".f90", ".toml")
ARCHIVE_SUFFIXES = (".whl", ".tar.gz", ".zip")
MAX_FILES_ELSEWHERE = 20_000


@dataclass
class FilesRead:
    files: dict[str, str] = field(default_factory=dict)  # what each path held; empty if it was absent
    folders: dict[str, str] = field(default_factory=dict)  # a hash of the names that each one held
    settings: dict[str, str] = field(default_factory=dict)  # a hash of each one's value
    elsewhere: dict[str, str] = field(default_factory=dict)  # a hash of the times of what is at each path


@dataclass
class SourceFolder:
    """A folder, and the entries that it was filled with: None for the user's own, which is never touched.

    `settings` has each of the job's variables as "$NAME", and the manifest of each project beside the folder.
    """

    folder: str
    entries: Mapping[str, Entry] | None
    settings: Mapping[str, str]

    def _setting(self, name: str) -> str:
        return short_hash(name, repr(self.settings.get(name)))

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
            if "__pycache__" in path.split("/"):
                continue
            if entry.kind == FOLDER:
                children.setdefault(path, set())
            while path:
                path, name = posixpath.split(path)
                children.setdefault(path, set()).add(name)
        return children

    def names(self, folder: str) -> str:
        """Outputs come and go at the top, so there it is those that Python could import, or fit a pattern."""
        names = self._children.get(folder, set())
        if "*" in folder and folder not in self._children:
            top = os.listdir(self.folder) if self.entries is None else self._children[""]
            names = set(fnmatch.filter(top, folder))
        if folder == ".":
            names = {name for name in self._children[""] if self._is_importable(name)}
        return short_hash(*sorted(names))

    def _is_importable(self, name: str) -> bool:
        return name == "src" or any(each.endswith(".py") for each in self._children.get(name, [name]))

    def first_change(self, reads: FilesRead) -> str:
        """A path that differs from what was read, or empty."""
        changed = (path for path, content in reads.files.items() if self.content(path) != content)
        relisted = (
            path if "*" in path else f"{path or '.'}/"
            for path, names in reads.folders.items()
            if self.names(path) != names
        )
        reset = (name for name, value in reads.settings.items() if self._setting(name) != value)
        # What is gone, such as a temporary clone, has no newer version.
        edited = (p for p, times in reads.elsewhere.items() if os.path.exists(p) and _times(p) != times)
        return next(itertools.chain(changed, relisted, reset, edited), "")

    def reads_of(
        self,
        files: Iterable[str],
        folders: Iterable[str] = (),
        settings: Iterable[str] = (),
        elsewhere: Iterable[str] = (),
    ) -> FilesRead:
        return FilesRead(
            {path: self.content(path) for path in files},
            {path: self.names(path) for path in folders},
            {name: self._setting(name) for name in settings},
            {path: _times(path) for path in elsewhere if os.path.exists(path)},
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
        paths = _files_below(f"{self.folder}/{prefix}")
        return [os.path.relpath(p, self.folder) for p in paths if p.endswith((".py", *COMPILED_SUFFIXES))]


def _files_below(folder: str) -> Iterator[str]:
    """Without environments, hidden folders and what builds leave."""
    for parent, folders, names in os.walk(folder):
        is_environment = "pyvenv.cfg" in names or "conda-meta" in folders
        kept = [name for name in folders if not (name.startswith(".") or name.endswith(".egg-info"))]
        folders[:] = [] if is_environment else sorted(set(kept) - {"build", "__pycache__"})
        yield from (f"{parent}/{name}" for name in sorted(names))


def _times(path: str) -> str:
    """The time of a file's last change cannot be set back."""
    times = []
    for each in itertools.islice(_files_below(path), MAX_FILES_ELSEWHERE) if os.path.isdir(path) else [path]:
        with contextlib.suppress(OSError):
            times.append(f"{each} {os.stat(each).st_ctime_ns}")
    return short_hash(*times)


class FileTrace:
    """Begin one before a build, and end it afterwards. Both are slow for a large folder."""

    def __init__(self, sources: SourceFolder) -> None:
        self._sources = sources
        self._before: Listing = {}
        self.sees_reads = False  # not in the user's own folder, nor on a disk that is mounted with noatime
        self.files: list[str] = []  # that were read
        self.folders: list[str] = []  # that were listed
        self.written: list[str] = []
        self.has_read_built = False  # a file that an earlier build left here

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
            elif "__pycache__/" in path:  # Python then never opens the source
                folder, _, name = path.rpartition("__pycache__/")
                self.files.append(f"{folder}{name.partition('.')[0]}.py")
            elif path in entries:
                self.files.append(path)
            else:
                self.has_read_built = True
        for path, stamp in list_tree(root).items():
            before = self._before.get(path)
            is_same = before and replace(before, changed_ns=stamp.changed_ns) == stamp  # `begin` changed that
            if not is_same and "__pycache__" not in path.split("/"):
                self.written.append(path)
        # What it wrote may depend on what was there, as with `test -f x || make x`.
        self.files += [path for path in self.written if entries.get(path, Entry(path)).kind == FILE]
