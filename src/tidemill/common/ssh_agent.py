"""Gives the controller the ssh agent of the latest command. The one that it started with may be long gone."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from tidemill.common.caches import CACHE_FOLDER, load_cache, save_cache

SOCKET_VARIABLE = "SSH_AUTH_SOCK"
_FILE = f"{CACHE_FOLDER}/ssh-agent.json"


def note_ssh_agent(home: Path) -> None:
    """Only a home in which a controller has run has the folder."""
    socket = os.environ.get(SOCKET_VARIABLE)
    if socket and load_cache(home / _FILE).get("socket") != socket:
        with contextlib.suppress(OSError):
            save_cache(home / _FILE, {"socket": socket})


def latest_ssh_agent(home: Path) -> dict[str, str]:
    """As a variable, or nothing if that agent has ended."""
    socket = str(load_cache(home / _FILE).get("socket", ""))
    return {SOCKET_VARIABLE: socket} if os.path.exists(socket) else {}
