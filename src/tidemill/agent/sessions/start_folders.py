"""Where a session starts, and what its paths mean."""

from __future__ import annotations

import os

from tidemill.agent.server.session_host import SessionHost


def start_folder(host: SessionHost) -> str:
    """A hold has its cloud machine to itself, so there it is the user's home."""
    return os.path.expanduser("~") if host.is_hold and host.is_cloud else host.folder


def resolve(host: SessionHost, path: str) -> str:
    return os.path.join(start_folder(host), os.path.expanduser(path))
