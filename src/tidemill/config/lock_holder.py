"""Finds the process that holds a home."""

from __future__ import annotations

import contextlib
import os

import psutil

from tidemill.config.home import Home


def lock_holder(home: Home) -> psutil.Process | None:
    """The number in the lock's file is checked, since it may be stale, or of another container."""
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        holder = psutil.Process(int(home.lock_file.read_bytes()))
        if holder.pid != os.getpid() and any(
            file.path == str(home.lock_file) for file in holder.open_files()
        ):
            return holder
    return None


def is_in_background(process: psutil.Process) -> bool:
    """Whether a command started this controller. A `serve` that a person started has options of its own."""
    with contextlib.suppress(psutil.Error):
        return bool(process.cmdline()[-2:] == ["serve", "--background"])
    return False
