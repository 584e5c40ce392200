"""A controller keeps the variables that it started with, while `doctor` uses the shell's."""

from __future__ import annotations

import os
from collections.abc import Sequence

import psutil

from tidemill.client.connection import Connection
from tidemill.config.home import Home
from tidemill.model.errors import TidemillError

_STATUS_TIMEOUT_S = 5


def describe_mismatch(home: Home, names: Sequence[str]) -> str | None:
    """With the cure, and never a value. None also if no controller runs, or it cannot be asked."""
    try:
        connection = Connection(home, autostart=False)
        pid = connection.call("GET", "/status", timeout_s=_STATUS_TIMEOUT_S, resend=False)["pid"]
        its_own = psutil.Process(pid).environ()
    except (TidemillError, OSError, psutil.Error):
        return None
    differing = [name for name in names if its_own.get(name, "") != os.environ.get(name, "")]
    if not differing:
        return None
    return (
        f"It started with another {' and '.join(differing)} than this shell has, so these checks may not "
        f"hold for it. Run `tidemill controller restart`, or `kill {pid}`; running jobs go on."
    )
