"""Reads the list of a prefix's objects, and finds those that an earlier version in the cache has."""

from __future__ import annotations

import json
import os
import shutil
import threading
from collections.abc import Iterator

from tidemill.agent.inputs.cache import CachedInput, fingerprint_of
from tidemill.common.filesystem import remove_tree
from tidemill.common.progress import Meter
from tidemill.files.downloads import StoppedError
from tidemill.files.manifest import check_path


def objects_in(entry: CachedInput) -> Iterator[tuple[str, int, str]]:
    """Each one's name, size and ETag, in the order of their names."""
    with open(entry.objects) as lines:
        for name, size, etag in map(json.loads, lines):
            check_path(name.removesuffix("/"))
            yield name, size, etag


def copy_unchanged(earlier: CachedInput, entry: CachedInput, meter: Meter, stop: threading.Event) -> bool:
    """False, and nothing is kept, if the earlier one is not intact. Hard links would let harm reach both."""
    copied_bytes = 0
    try:
        for name, size in _in_both(earlier, entry):
            if stop.is_set():
                raise StoppedError
            os.makedirs(os.path.dirname(target := f"{entry.content}/{name}"), exist_ok=True)
            shutil.copy(f"{earlier.content}/{name}", target)
            meter.advance(size)
            copied_bytes += size
        if fingerprint_of(earlier.content) == earlier.fingerprint:
            return True
    except (OSError, ValueError):
        pass  # a fault of the disk will come again in the download
    remove_tree(entry.content)
    meter.advance(-copied_bytes)
    return False


def _in_both(earlier: CachedInput, entry: CachedInput) -> Iterator[tuple[str, int]]:
    had = objects_in(earlier)
    old = next(had, None)
    for new in objects_in(entry):
        while old and old[0] < new[0]:
            old = next(had, None)
        if old == new and not new[0].endswith("/"):
            yield new[:2]
