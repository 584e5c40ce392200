"""Chooses what one job's working copy holds: the workflow's code, its own inputs, and no earlier result."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tidemill.client.folder_cache import FolderCache
from tidemill.client.local_inputs import walk_following_links
from tidemill.client.snapshots.snapshot import Snapshot, snapshot_of
from tidemill.client.snapshots.walk import Omitted, WorkdirListing, list_workdir
from tidemill.config.home import Home
from tidemill.files.blobs import digest_of
from tidemill.files.manifest import SYMLINK, Entry, Manifest
from tidemill.integrations.snakemake.node_main import is_within
from tidemill.integrations.snakemake.workflow_files import WorkflowFiles

STATE_FOLDER = ".snakemake"
# From this size an input is given as by --input: a node keeps one read-only copy for all its jobs.
LARGE_INPUT_BYTES = 256 << 20
MAX_LARGE_INPUTS = 80
# Another job's input is a broken symlink: a pattern in the Snakefile finds it, and reading it fails.
NOT_SENT = "not-sent/list-it-under-input"


def lies_in(path: str, paths: set[str]) -> bool:
    return path in paths or any(str(folder) in paths for folder in Path(path).parents)


class WorkingCopy:
    """`extras` are further files to send."""

    def __init__(
        self, files: WorkflowFiles, home: Home, inputs: list[str], outputs: list[str], extras: list[str]
    ) -> None:
        self._files = files
        self._home = home
        self._outputs = outputs
        self._named = [*files.sources(), *extras]
        # The copy reaches as far up as any `../` does.
        places = [files.start, files.workdir, *files.trees]
        self.root = os.path.commonpath([*places, *map(os.path.dirname, [*self._named, *inputs, *outputs])])
        self._kept_out = {f"{files.workdir}/{STATE_FOLDER}", f"{files.start}/{STATE_FOLDER}"}
        all_inputs = set(inputs)
        self._inputs = {
            path: self._read(path, set(outputs) - all_inputs)
            for path in inputs
            if not lies_in(os.path.dirname(path), all_inputs)
        }
        self.large_inputs = self._choose_large_inputs()
        self.ignored: list[str] = []  # after `snapshot`: what git's rules kept out
        self.stamps = {
            path: (status.st_size, status.st_mtime_ns)
            for found in self._inputs.values()
            for path, status in found.items()
            if stat.S_ISREG(status.st_mode)
        }

    def relative(self, path: str) -> str:
        return os.path.relpath(path, self.root)

    def _read(self, path: str, old_outputs: set[str]) -> dict[str, os.stat_result]:
        left_out = self._kept_out | old_outputs
        inner = [each for each in left_out if is_within(each, [path])]
        found = walk_following_links(path, str(self._home.path))
        return {path + name: status for name, status in found if not is_within(path + name, inner)}

    def _choose_large_inputs(self) -> list[str]:
        written = [*self._outputs, *self._named]
        sizes = {path: sum(s.st_size for s in found.values()) for path, found in self._inputs.items()}
        large = [
            path
            for path, size_bytes in sizes.items()
            if size_bytes >= LARGE_INPUT_BYTES
            and "=" not in self.relative(path)
            and not any(is_within(each, [path]) for each in written)
        ]
        return sorted(large, key=sizes.__getitem__, reverse=True)[:MAX_LARGE_INPUTS]

    def snapshot(self, secret_files: Iterable[Path]) -> Snapshot:
        files, large = self._files, set(self.large_inputs)
        found = self._list_trees(list(secret_files))
        found |= {path: os.stat(path) for path in self._named}
        for path in self._inputs.keys() - large:
            found |= self._inputs[path]
        taken = {*self._inputs, *self._outputs}
        unsent = [
            path
            for path in files.first_inputs - found.keys()
            if path.startswith(f"{self.root.rstrip('/')}/") and not lies_in(path, taken)
        ]
        # A symlink on the way to a file, as in `data -> /mnt/data`, becomes a folder.
        leaves = [*self._named, *taken, *unsent, f"{files.start}/-", f"{files.workdir}/-"]
        folders = {str(up) for each in set(map(os.path.dirname, leaves)) for up in Path(each, "-").parents}
        folders = {each for each in folders if is_within(each, [self.root]) and os.path.isdir(each)}
        found |= {each: os.stat(each) for each in folders}
        found.pop(self.root)
        listing = WorkdirListing({self.relative(path): status for path, status in found.items()})
        root = Path(self.root)
        snapshot = snapshot_of(root, listing, FolderCache(self._home, "workflows", root))
        links = [
            Entry(self.relative(path), SYMLINK, target=NOT_SENT) for path in unsent if path not in folders
        ]
        manifest = Manifest([*snapshot.manifest.entries, *links])
        data = manifest.to_bytes()
        return replace(snapshot, manifest=manifest, manifest_bytes=data, digest=digest_of([data]))

    def _list_trees(self, secret_files: list[Path]) -> dict[str, os.stat_result]:
        """What any job would get of the workflow's folders, less the results and the data."""
        files = self._files
        found: dict[str, os.stat_result] = {}
        passed_over = {*self._kept_out, *files.products, *files.bulky_inputs, *self._inputs}
        for tree in files.trees:
            listing = list_workdir(Path(tree), self._home, secret_files, passed_over)
            found |= {f"{tree}/{path}": status for path, status in listing.found.items()}
            self.ignored += [path for path, why in listing.left_out.items() if why is Omitted.IGNORED]
        return found
