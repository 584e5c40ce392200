"""Finds, by their processes, what else on this machine may still be running a home's jobs."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from tidemill.agent.layout import Layout
from tidemill.common.filesystem import try_lock
from tidemill.common.waiting import polls
from tidemill.config.home import Home
from tidemill.controller.home import identity
from tidemill.model.errors import StoreError

LEAVING_TIMEOUT_S = 30.0
_POLL_S = 0.1
_AGENT_ARCHIVE = re.compile(r"(/.*/local/local-[^/]+)/agent-\w+\.pyz", re.DOTALL)


def running_copies(home: Home, home_id: str) -> list[Home]:
    """The other folders with this id that have a controller or a local agent."""
    found = {Home(node.parents[1]) for node in _nodes()}
    for process in psutil.process_iter(["cmdline"]):
        if "serve" in (process.info["cmdline"] or ()):
            with contextlib.suppress(psutil.Error):
                files = (Path(file.path) for file in process.open_files())
                found |= {Home(file.parent) for file in files if file.name == home.lock_file.name}
    return [other for other in found if other != home and identity.holds(other, home_id)]


def wait_for_leaving_agents(home: Home) -> None:
    """An agent whose folder was deleted or replaced ends its jobs and then itself, within seconds."""
    for _ in polls(LEAVING_TIMEOUT_S, _POLL_S):
        leaving = [node for node in _nodes() if node.parents[1] == home.path and not _is_locked(node)]
        if not leaving:
            return
    raise StoreError(f"The agent of {leaving[0]} still runs jobs of the lost home. End it first.")


def _nodes() -> Iterator[Path]:
    """The folders in which this user's agents were started."""
    for process in psutil.process_iter(["cmdline", "uids"]):
        match process.info["cmdline"]:
            case [*_, archive, "start", _] if found := _AGENT_ARCHIVE.fullmatch(archive):
                if process.info["uids"].real == os.getuid():
                    yield Path(found[1])


def _is_locked(node: Path) -> bool:
    with contextlib.suppress(OSError), open(Layout(str(node)).lock, "rb") as lock:
        return not try_lock(lock.fileno(), shared=True)
    return False
