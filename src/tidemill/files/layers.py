"""Works out a working copy from its layers: the snapshot, other jobs' outputs, and a checkpoint."""

from __future__ import annotations

import bisect
import posixpath
from collections.abc import Collection, Iterable, Mapping, Sequence

from tidemill.files.manifest import ANYTHING, FOLDER, Entry, Manifest
from tidemill.files.times import dated_before

Entries = dict[str, Entry]  # by path


def is_within(path: str, roots: Collection[str]) -> bool:
    """Whether it is one of them, or lies below one."""
    while roots and path:
        if path in roots:
            return True
        path = path.rpartition("/")[0]
    return False


def prefixed(entries: Iterable[Entry], prefix: str) -> list[Entry]:
    return [entry._replace(path=f"{prefix}/{entry.path}") if prefix else entry for entry in entries]


def merge_layers(snapshot: Manifest, overlays: Sequence[tuple[Manifest, str]]) -> Entries:
    """Each overlay is a job's outputs, with the folder that they go into."""
    tree: Entries = {}
    apply_layer(tree, snapshot.entries, {})
    if not overlays:
        return tree
    layers = [prefixed(manifest.entries, prefix) for manifest, prefix in overlays]
    replaced = {entry.path for layer in layers for entry in layer}
    times = sorted(
        entry.modified_ns
        for entry in snapshot.entries
        if entry.modified_ns is not None and entry.kind != FOLDER and entry.path not in replaced
    )
    for layer, (manifest, prefix) in zip(layers, overlays):
        # An output must not look newer than an edit that its job never saw.
        seen = len(times) if manifest.as_of_ns is None else bisect.bisect_right(times, manifest.as_of_ns)
        entries = dated_before(layer, times[seen]) if seen < len(times) else layer
        apply_layer(tree, entries, {} if prefix else manifest.deleted)
    return tree


def apply_layer(tree: Entries, entries: Sequence[Entry], deleted: Mapping[str, str]) -> None:
    """Applies one layer, whose folders come before their content."""
    _delete(tree, deleted)
    _remove_below(
        tree, {e.path for e in entries if e.kind != FOLDER and e.path in tree and tree[e.path].kind == FOLDER}
    )
    listed = {entry.path for entry in entries}
    for entry in entries:
        _add(tree, entry, listed)


def _delete(tree: Entries, deleted: Mapping[str, str]) -> None:
    """Keeps a file that is not the one that was deleted, and a folder that still holds something."""
    _remove_below(tree, {path for path, content in deleted.items() if content == ANYTHING})
    matching = {path for path, content in deleted.items() if path in tree and tree[path].content == content}
    for path in [path for path in tree if path not in matching] if matching else ():
        while path := posixpath.dirname(path):
            matching.discard(path)
    for path in matching:
        del tree[path]


def _remove_below(tree: Entries, roots: Collection[str]) -> None:
    for path in [path for path in tree if is_within(path, roots)] if roots else ():
        del tree[path]


def _add(tree: Entries, entry: Entry, listed: Collection[str]) -> None:
    while True:
        is_new = entry.path not in tree
        tree[entry.path] = entry
        folder = entry.path.rpartition("/")[0]
        if not folder or folder in listed:
            return
        parent = tree.get(folder)
        if parent is not None and parent.kind == FOLDER:
            if is_new and (entry.modified_ns or 0) > (parent.modified_ns or 0):
                tree[folder] = parent._replace(modified_ns=entry.modified_ns)  # as making a file in it does
            return
        entry = Entry(folder, FOLDER, 0o755, modified_ns=entry.modified_ns)
