"""Reads the inputs that are files of the submitter's, and sends the controller the content that it lacks."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from pathlib import Path

from tidemill.client import blobs
from tidemill.client.connection import Connection
from tidemill.client.folder_cache import FolderCache
from tidemill.client.snapshots.snapshot import Snapshot, snapshot_of
from tidemill.client.snapshots.walk import MAX_SNAPSHOT_FILES, WorkdirListing
from tidemill.config.home import Home
from tidemill.config.jobs.input_sources import inputs_of, scheme_of, sources_by_member
from tidemill.config.jobs.parsing import CheckedJob
from tidemill.files.blobs import digest_of
from tidemill.files.disk import bytes_on_disk
from tidemill.files.manifest import FOLDER, Entry, Manifest
from tidemill.model.errors import InputError
from tidemill.protocol.inputs import CONTENT


class LocalInputs:
    """Those of one submission. No ignore rule applies, and symlinks are followed."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._snapshots: list[Snapshot] = []
        self._trees: dict[str, Manifest] = {}  # by absolute path
        self._manifests: dict[str, bytes] = {}  # by digest
        self._digests: dict[str, str] = {}  # of the manifests, by absolute path

    def read(self, job: CheckedJob) -> None:
        for each in inputs_of(job.spec):
            sources = sources_by_member(each.source, job.spec.columns, job.rows)
            if paths := sorted(set(_local_paths(job, sources).values()) - self._trees.keys()):
                self._read(paths, Path(_absolute(job, each.source)))

    def _read(self, paths: list[str], name_in_cache: Path) -> None:
        below = {path: dict(walk_following_links(path, str(self._home.path))) for path in paths}
        found = {(path + name)[1:]: status for path in paths for name, status in below[path].items()}
        cache = FolderCache(self._home, "inputs", name_in_cache)
        snapshot = snapshot_of(Path("/"), WorkdirListing(found), cache)
        self._snapshots.append(snapshot)
        for path in paths:
            entries = (_as_input(snapshot.manifest.by_path[(path + name)[1:]], name) for name in below[path])
            self._trees[path] = Manifest(entries)
            data = self._trees[path].to_bytes()
            self._digests[path] = digest_of([data])
            self._manifests[self._digests[path]] = data

    def missing(self, connection: Connection) -> list[blobs.OutgoingBlob]:
        files = {
            blob.digest: blob
            for snapshot in self._snapshots
            for blob in snapshot.missing(connection)
            if blob.digest != snapshot.digest
        }
        lacking = blobs.missing(connection, list(self._manifests)) if self._manifests else []
        return [*files.values(), *(_outgoing(digest, self._manifests[digest]) for digest in lacking)]

    def manifests(self, job: CheckedJob) -> dict[str, str]:
        """By source, as the job spells it."""
        return {source: self._digests[path] for source, path in _paths_of(job).items()}

    def most_bytes(self, job: CheckedJob) -> int:
        """The disk space that the largest member's take."""
        paths, total_bytes = _paths_of(job), 0
        for each in inputs_of(job.spec):
            sources = paths.keys() & sources_by_member(each.source, job.spec.columns, job.rows)
            trees = (self._trees[paths[source]] for source in sources)
            total_bytes += max((bytes_on_disk(e.size for e in tree.entries) for tree in trees), default=0)
        return total_bytes


def _outgoing(digest: str, data: bytes) -> blobs.OutgoingBlob:
    return blobs.OutgoingBlob(digest, len(data), lambda: [data])


def _absolute(job: CheckedJob, source: str) -> str:
    return os.path.realpath(job.inputs_folder / os.path.expanduser(source))


def _local_paths(job: CheckedJob, sources: list[str]) -> dict[str, str]:
    return {source: _absolute(job, source) for source in set(sources) if not scheme_of(source)}


def _paths_of(job: CheckedJob) -> dict[str, str]:
    sources = (sources_by_member(each.source, job.spec.columns, job.rows) for each in inputs_of(job.spec))
    return {source: path for each in sources for source, path in _local_paths(job, each).items()}


def _as_input(entry: Entry, name: str) -> Entry:
    """Without its time, so that a node's copy stays good when a file is only touched."""
    mode = 0o555 if entry.kind == FOLDER or entry.mode & stat.S_IXUSR else 0o444
    return entry._replace(path=CONTENT + name, mode=mode, modified_ns=None)


def walk_following_links(root: str, home: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each name is empty for the root, and else begins with "/"."""
    if root in ("/", home):
        raise InputError(
            f"--input: {root} holds Tidemill's own keys, which no job may see. Name a part of it."
        )
    pending: list[tuple[str, frozenset[tuple[int, int]]]] = [("", frozenset())]
    home_status = os.stat(home) if os.path.exists(home) else None
    for _ in range(MAX_SNAPSHOT_FILES):
        name, above = pending.pop()
        path = root + name
        try:
            status = os.stat(path)
            is_home = home_status and os.path.samestat(status, home_status)
            children = os.listdir(path) if stat.S_ISDIR(status.st_mode) and not is_home else []
            if stat.S_ISREG(status.st_mode) and not os.access(path, os.R_OK):
                open(path, "rb").close()
        except OSError as error:
            cause = "it is a broken symlink" if os.path.islink(path) and not os.path.exists(path) else None
            raise InputError(f"--input: cannot read {path}: {cause or error.strerror}. Check it.") from None
        identity = (status.st_dev, status.st_ino)
        if identity in above:
            raise InputError(f"--input: {path} is a symlink to a folder above it. Remove it.")
        if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
            raise InputError(f"--input: {path} is neither a file nor a folder. Save its content in a file.")
        if not is_home:
            yield name, status
        within = above | {identity} if children else above
        pending += [(f"{name}/{child}", within) for child in children]
        if not pending:
            return
    raise InputError(
        f"--input: {root} has more than {MAX_SNAPSHOT_FILES:,} files. Pack them, or put them in a bucket."
    )
