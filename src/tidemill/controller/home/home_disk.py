"""Keeps a home usable when its disk is full: a reserve of space, and a record of `down` that needs none."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from tidemill.common.filesystem import sync_path
from tidemill.config.home import Home
from tidemill.controller.context import Context
from tidemill.core import events
from tidemill.files.disk import allocate, is_disk_full
from tidemill.model.errors import StoreError
from tidemill.model.nodes import NodeState

RESERVE_FILE = "reserve"
DOWN_FILE = "is-down"
# Enough to open the store, and to record the end of some thousands of jobs.
RESERVE_BYTES = 2 << 20


def watch(context: Context) -> None:
    """Call every few seconds. It warns of a full disk, and has stopped nodes resumed when there is room."""
    with contextlib.suppress(OSError):
        if context.space.room_bytes():
            context.problems.pop("disk", None)
            _keep_reserve(context.home.path / RESERVE_FILE)
        else:
            context.problems["disk"] = (
                f"The disk of {context.home.path} is full, so no files are taken in, and results wait. "
                "Free some space on that disk."
            )
        for node, key, wait in context.queries.disk_waits():
            if node.state in (NodeState.STOPPING, NodeState.STOPPED) and context.space.fits(wait.size_bytes):
                context.post(events.DiskWaitChanged(node.id, key))
        if context.space.is_recheck_due:
            context.spawn(context.space.recheck())


def _keep_reserve(path: Path) -> None:
    if not path.exists() or path.stat().st_size < RESERVE_BYTES:
        with open(path, "wb", buffering=0) as file:
            allocate(file.fileno(), RESERVE_BYTES)


def release_reserve_if_full(home: Home) -> None:
    """The empty file stays, since `mark_down` may need its inode."""
    if is_disk_full(home.path, RESERVE_BYTES):
        with contextlib.suppress(OSError):
            os.truncate(home.path / RESERVE_FILE, 0)


def mark_down(home: Home) -> None:
    """Comes before the store is written. Until `clear_down`, each start cancels every live job."""
    release_reserve_if_full(home)
    marker = home.path / DOWN_FILE
    with contextlib.suppress(OSError):
        try:
            marker.touch()
        except OSError:
            (home.path / RESERVE_FILE).replace(marker)
        sync_path(home.path)


def is_marked_down(home: Home) -> bool:
    return (home.path / DOWN_FILE).exists()


def clear_down(home: Home) -> None:
    """Only once the store holds no job from before the `down`, and before it takes a new one."""
    try:
        (home.path / DOWN_FILE).unlink(missing_ok=True)
        sync_path(home.path)
    except OSError as error:
        raise StoreError(f"Cannot remove {home.path / DOWN_FILE}: {error.strerror}.") from error
