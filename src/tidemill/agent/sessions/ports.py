"""Ports for tasks that share one machine."""

from __future__ import annotations

import contextlib
import socket

from tidemill.agent.sessions.client import RequestError

PORTS_TRIED = 2000


def reserve_port(first: int, until: contextlib.ExitStack) -> int:
    """The first free TCP port from `first` on. Holding its UDP twin tells other agents that it is taken."""
    for port in range(first, first + PORTS_TRIED):
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt, socket.socket() as probe:
            attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            until.enter_context(attempt.pop_all())
            return port
    raise RequestError(f"no port from {first} on is free")
