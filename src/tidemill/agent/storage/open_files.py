"""Whether any process can still reach a file that an ended job had. Only Linux can tell.

A job's own processes are dead by then, but not a daemon that it started through sudo, tmux or Docker.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
from pathlib import Path

HAS_LEASES = hasattr(fcntl, "F_SETLEASE")
_STARTED_FIELD = 19  # of /proc/PID/stat, after the program's name


def take_lease(descriptor: int) -> None:
    """Raises BlockingIOError if the file is open or mapped elsewhere. Closing the descriptor ends it."""
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # sent if another opens it; SIGIO would kill us
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)


def has_lease(descriptor: int) -> bool:
    """False once another has tried to open the file."""
    return fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_WRLCK


def is_known_to_be_open(path: str) -> bool:
    if not HAS_LEASES:
        return False
    with open(path, "rb", buffering=0) as file:
        try:
            take_lease(file.fileno())
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def is_mounted(name: str) -> bool:
    """Whether something in the folder of this unique name is a mount's source or place, in any namespace."""
    seen = set()
    for pid in _pids():
        with contextlib.suppress(OSError):
            if (namespace := os.readlink(f"/proc/{pid}/ns/mnt")) in seen:
                continue
            seen.add(namespace)
        with contextlib.suppress(OSError):
            if f"/{name}".encode() in Path(f"/proc/{pid}/mountinfo").read_bytes():
                return True
    return False


def may_be_mapped(name: str, since_boot_s: float) -> bool:
    """Likewise for mmap, which a lease on overlayfs misses. Another user's process counts if it is newer."""
    for pid in _pids():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            try:
                if f"/{name}/".encode() in Path(f"/proc/{pid}/maps").read_bytes():
                    return True
            except PermissionError:
                ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[_STARTED_FIELD]
                if (int(ticks) + 1) / os.sysconf("SC_CLK_TCK") >= since_boot_s:
                    return True
    return False


def _pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]
