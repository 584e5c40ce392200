"""The builds that a node keeps. Only ever used on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from tidemill.agent.builds.file_tracing import FilesRead, SourceFolder
from tidemill.agent.layout import Layout
from tidemill.agent.sharing.disk_bounds import KEEP_UNUSED_BUILDS_S, MAX_UNUSED_ENVIRONMENTS
from tidemill.common.filesystem import remove_tree
from tidemill.common.records import from_stored, to_json

ENVIRONMENT = "env"
PROJECT = "project"
MAX_KEPT = {ENVIRONMENT: 12, PROJECT: 64}
# Before a build, unused ones are deleted until this much is free, or this share of a small disk.
WANTED_FREE_BYTES = 15 << 30
WANTED_FREE_FRACTION = 0.2
# Flushing a new build holds up every other write to the disk. So it waits for the job to start, or to end.
FLUSH_AFTER_BUILD_S = 5.0
FLUSH_AFTER_RELEASE_S = 0.2


@dataclass
class Build:
    folder: str  # a virtual environment, a conda prefix or a project's installed files
    kind: str
    key: str
    made_in: str  # the folder of the sources that it was made from
    made_for: str = ""  # the environment that its scripts name
    reads: FilesRead = field(default_factory=FilesRead)
    scripts: list[str] = field(default_factory=list)  # those of its bin that name either folder
    variables: dict[str, str] = field(default_factory=dict)  # that conda's packages set
    names_sources: bool = False  # it refers to `made_in`, so an attempt needs its own version of it
    used_at: float = 0.0

    @property
    def extras(self) -> str:
        """A folder for all that belongs to it and is not installed in it."""
        return f"{self.folder}.files"

    @property
    def record(self) -> str:
        """It counts as whole only once this file exists."""
        return f"{self.folder}.json"


class BuildCache:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.tools = f"{layout.envs}/tools"
        self.pythons = f"{layout.envs}/pythons"
        self.downloads = f"{layout.envs}/downloads"
        self.hooks = f"{layout.envs}/hooks"
        self._users: Counter[str] = Counter()
        self._unfinished: set[str] = set()
        self._unflushed: list[Build] = []
        self._cleaning = asyncio.Lock()

    @cached_property
    def _kept(self) -> list[Build]:
        """Read at first use, which also deletes what an earlier daemon left unfinished."""
        builds = []
        paths = {f"{self._layout.envs}/{name}" for name in os.listdir(self._layout.envs)}
        for path in [path for path in paths if path.endswith(".json")]:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError), open(path) as file:
                build = from_stored(Build, json.load(file))
                if build.record == path and build.folder in paths:
                    builds.append(build)
                    paths -= {build.folder, build.extras, build.record}
        paths -= {self._layout.plain_env, self.tools, self.pythons, self.downloads, self.hooks}
        asyncio.get_running_loop().run_in_executor(None, _remove, *paths)
        return builds

    def take(self, key: str, sources: SourceFolder) -> tuple[Build | None, str]:
        """A build that these sources would give again, or else a path whose change rules out the newest."""
        changes = []
        for build in sorted((b for b in self._kept if b.key == key), key=lambda build: -build.used_at):
            changes.append(sources.first_change(build.reads))
            if not changes[-1] and os.path.isdir(build.folder):
                build.used_at = time.time()
                self._users[build.folder] += 1
                return build, ""
        return None, changes[0] if changes else ""

    async def begin(self, kind: str, key: str, sources: SourceFolder) -> Build:
        """Release it afterwards. Unless it was kept, that deletes it."""
        async with self._cleaning:
            await self._make_room(kind)
        build = Build(f"{self._layout.envs}/{key}-{os.urandom(3).hex()}", kind, key, sources.folder)
        os.mkdir(build.extras)
        self._users[build.folder] += 1
        self._unfinished.add(build.folder)
        return build

    def keep(self, build: Build) -> None:
        build.used_at = time.time()
        self._unfinished.discard(build.folder)
        self._kept.append(build)
        self._unflushed.append(build)
        asyncio.get_running_loop().call_later(FLUSH_AFTER_BUILD_S, self._flush)

    def _flush(self) -> None:
        builds, self._unflushed = [build for build in self._unflushed if build in self._kept], []
        if builds:
            # Their files go to the disk first, or a power cut would leave a record of a damaged build.
            synced = asyncio.get_running_loop().run_in_executor(None, os.sync)
            synced.add_done_callback(lambda _: self._write_records(builds))

    def _write_records(self, builds: list[Build]) -> None:
        """Not of those that were given up during the sync, which may be half deleted."""
        for build in builds:
            if build in self._kept:
                with contextlib.suppress(OSError), open(build.record, "w") as file:
                    file.write(to_json(build))

    def release(self, build: Build) -> None:
        if build in self._unflushed:
            asyncio.get_running_loop().call_later(FLUSH_AFTER_RELEASE_S, self._flush)
        self._users[build.folder] -= 1
        if not self._users[build.folder]:
            del self._users[build.folder]
            self._unfinished.discard(build.folder)
            if build not in self._kept:
                asyncio.get_running_loop().run_in_executor(None, _delete, build)

    async def keep_within_shared_bounds(self) -> None:
        def is_excess(build: Build) -> bool:
            unused = sum(b.kind == ENVIRONMENT and b.folder not in self._users for b in self._kept)
            return time.time() - build.used_at > KEEP_UNUSED_BUILDS_S or (
                build.kind == ENVIRONMENT and (unused > MAX_UNUSED_ENVIRONMENTS or self._is_tight())
            )

        async with self._cleaning:
            await self._delete_unused(is_excess)

    async def _make_room(self, kind: str) -> None:
        def is_excess(build: Build) -> bool:
            is_full = sum(other.kind == kind for other in self._kept) >= MAX_KEPT[kind]
            return build.kind == kind and (is_full or (kind == ENVIRONMENT and self._is_tight()))

        await self._delete_unused(is_excess)

    async def _delete_unused(self, is_excess: Callable[[Build], bool]) -> None:
        has_deleted_packages = False
        for build in sorted(self._kept, key=lambda build: build.used_at):
            if build.folder not in self._users and is_excess(build):
                self._kept.remove(build)
                await asyncio.to_thread(_delete, build)
                has_deleted_packages |= build.kind == ENVIRONMENT
        # Environments hold hard links to the downloads, so those that remain lose nothing.
        if has_deleted_packages and not self._unfinished:
            await asyncio.to_thread(remove_tree, self.downloads)

    def _is_tight(self) -> bool:
        disk = shutil.disk_usage(self._layout.envs)
        return disk.free < min(WANTED_FREE_BYTES, disk.total * WANTED_FREE_FRACTION)


def _delete(build: Build) -> None:
    _remove(build.record, build.folder, build.extras)


def _remove(*paths: str) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
        remove_tree(path)
