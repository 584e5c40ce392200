"""What `agent.sessions` gets to work with. It provides `async serve(host, reader, writer) -> None`."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tidemill.agent.attempts.attempt import Attempt
from tidemill.agent.context import NodeContext
from tidemill.agent.system.spawning import PopenChild


class SessionHost:
    """An attempt that is ready, or else the node itself. All sessions of one attempt share one host."""

    def __init__(self, context: NodeContext, attempt: Attempt | None) -> None:
        self._attempt = attempt
        self.key = attempt.start.key if attempt else None
        self.is_cloud = context.is_cloud
        self.is_hold = bool(attempt and attempt.start.hold and not attempt.start.in_place)
        self.state: dict[str, Any] = {}  # for what outlasts a connection, such as a shell
        if attempt:
            self.folder = attempt.execution.folder
            self.env = attempt.execution.env
            self.ending = attempt.ending  # once it is set, all that was spawned is about to be ended
            self._tree = attempt.execution.tree
        else:
            self.folder = os.path.expanduser("~") if context.is_cloud else context.layout.directory
            self.env = context.base_env
            self.ending = asyncio.Event()
            self._tree = context.own_tree

    def spawn(self, argv: Sequence[str], **options: Any) -> PopenChild:
        """Starts a process that belongs to the attempt, as a session leader. Takes Popen's options.

        Call it on the event loop. `env` and `cwd` default to the attempt's, and the streams to /dev/null.
        """
        if self.ending.is_set():
            raise ProcessLookupError("this attempt has ended")
        return self._tree.spawn(argv, **{"env": self.env, "cwd": self.folder, **options})

    def log(self, data: bytes) -> None:
        """Adds to the attempt's stdout, until the attempt is ending."""
        if self._attempt and not self.ending.is_set():
            self._attempt.execution.stdout.write(data)

    def touch(self) -> None:
        """Starts the idle time afresh."""
        if self._attempt:
            self._attempt.monitor.touch()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """The attempt does not expire during this block."""
        if self._attempt is None:
            yield
            return
        self._attempt.monitor.busy_count += 1
        try:
            yield
        finally:
            self._attempt.monitor.busy_count -= 1
            self.touch()
