"""Locks that all Tidemills on a host share, whoever runs them.

Each is a socket with an abstract name. So it needs no folder that everybody may write, is never seen by
another host of the same NFS home, and goes when its holder dies. Only Linux has them.
"""

from __future__ import annotations

import contextlib
import errno
import socket
import sys
from collections import Counter


def _address(name: str) -> bytes:
    """Every version of Tidemill must keep to this."""
    return b"\0tidemill-" + name.encode()


class HostLocks:
    """This agent may take one of its own locks again."""

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}
        self._counts: Counter[str] = Counter()

    def take(self, name: str) -> bool:
        if name not in self._sockets and sys.platform == "linux":
            lock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            try:
                lock.bind(_address(name))
            except OSError as error:
                lock.close()
                if error.errno == errno.EADDRINUSE:
                    return False
                raise
            self._sockets[name] = lock
        self._counts[name] += 1
        return True

    def release(self, name: str) -> None:
        self._counts[name] -= 1
        if not self._counts[name]:
            del self._counts[name]
            if lock := self._sockets.pop(name, None):
                lock.close()

    def is_anothers(self, name: str) -> bool:
        if name in self._counts:
            return False
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            probe.connect(_address(name))
            return True
        return False
