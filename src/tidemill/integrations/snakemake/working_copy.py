"""Chooses what one job's working copy holds: the workflow's code, and the files that the job reads."""

from __future__ import annotations

import contextlib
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
from tidemill.integrations.snakemake.workflow_files import WorkflowFiles, is_bulky
from tidemill.model.errors import InputError

STATE_FOLDER = ".snakemake"
# From this size an input is given as by --input: a node keeps one read-only copy for all its jobs.
LARGE_INPUT_BYTES = 256 << 20
MAX_LARGE_INPUTS = 80
# Another job's input or output is a broken symlink: a pattern finds it, and reading it fails.
NOT_SENT = "not-sent/list-it-under-input"


def lies_in(path: str, paths: set[str]) -> bool:
    return path in paths or any(str(folder) in paths for folder in Path(path).parents)


class WorkingCopy:
    """`extras` are further files to send, and `undeclared` are paths that the job may read too."""

    def __init__(
        self,
        files: WorkflowFiles,
        home: Home,
        inputs: list[str],
        outputs: list[str],
        extras: list[str],
        undeclared: Iterable[str],
    ) -> None:
        self._undeclared = sorted(undeclared)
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
        self.partial_folders: list[str] = []  # and the undeclared folders that were too large to complete
        self._withheld = {*self._kept_out, str(home.path)}  # never sent unless declared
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
        secret_files = list(secret_files)
        self._withheld.update(map(str, secret_files))
        found = self._list_trees(secret_files)
        undeclared = self._read_undeclared(found)
        found |= undeclared
        found |= {path: os.stat(path) for path in self._named}
        for path in self._inputs.keys() - large:
            found |= self._inputs[path]
        taken = {*self._inputs, *self._outputs}
        unsent = [
            path
            for path in {*files.first_inputs, *filter(os.path.exists, files.products)} - found.keys()
            if path.startswith(f"{self.root.rstrip('/')}/") and not lies_in(path, taken)
        ]
        # A symlink on the way to a file, as in `data -> /mnt/data`, becomes a folder.
        leaves = [*self._named, *undeclared, *taken, *unsent, f"{files.start}/-", f"{files.workdir}/-"]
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

    def listing_orders(self) -> dict[str, list[str]]:
        """The order in which this computer lists the folders that hold inputs, and those above them."""
        inner = (path for found in self._inputs.values() for path in found)
        holders = set(map(os.path.dirname, [*self._files.first_inputs, *inner]))
        folders = {str(up) for each in holders for up in Path(each, "-").parents}
        readable = (each for each in folders if is_within(each, [self.root]) and os.access(each, os.R_OK))
        return {self.relative(each): os.listdir(each) for each in sorted(readable)}

    def _read_undeclared(self, sent: dict[str, os.stat_result]) -> dict[str, os.stat_result]:
        """Whether or not git ignores them. A hidden file, such as `.env`, is not sent unasked."""
        files, found = self._files, {}
        barred = {*self._withheld, *self._inputs, *self._outputs, *files.unfinished_products, *files.shared}

        def may_send(path: str) -> bool:
            is_hidden = "/." in "/" + os.path.relpath(path, files.workdir).replace("../", "")
            return not (is_hidden or lies_in(path, barred))

        for path in self._undeclared:
            is_inside = is_within(path, [self.root]) and not any(is_within(f, [path]) for f in files.folders)
            if not (is_inside and may_send(path)):
                continue
            if os.path.isdir(path) and is_bulky(path):
                if any(str(each) not in sent for each in Path(path).rglob("*")):
                    self.partial_folders.append(path)
                continue
            with contextlib.suppress(InputError):  # one that cannot be read here is of no use to the job
                for name, status in walk_following_links(path, str(self._home.path)):
                    if may_send(path + name) and os.path.realpath(path + name) not in sent:
                        found[path + name] = status
        return found

    def _list_trees(self, secret_files: list[Path]) -> dict[str, os.stat_result]:
        """What any job would get of the workflow's folders, less the results and the data."""
        files = self._files
        found: dict[str, os.stat_result] = {}
        passed_over = {*self._kept_out, *files.products, *files.bulky_inputs, *self._inputs}
        for tree in files.trees:
            listing = list_workdir(Path(tree), self._home, secret_files, passed_over)
            found |= {f"{tree}/{path}": status for path, status in listing.found.items()}
            for path, why in listing.left_out.items():
                if why is Omitted.IGNORED:
                    self.ignored.append(path)
                else:
                    self._withheld.add(f"{tree}/{path}".rstrip("/"))
        return found
