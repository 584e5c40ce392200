"""What a session runs in: its folder, its variables and its process tree."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from tidemill.agent.attempts.attempt import Attempt
from tidemill.agent.context import NodeContext
from tidemill.agent.system.spawning import Child


class SessionHost:
    """An attempt that is ready, or else the node itself. All sessions of one attempt share one host."""

    def __init__(self, context: NodeContext, attempt: Attempt | None) -> None:
        self._attempt = attempt
        self.owns_machine = context.owns_machine
        self.is_controller_host = context.is_controller_host
        self.is_hold = bool(attempt and attempt.start.hold and not attempt.start.in_place)
        self.state: dict[str, Any] = {}  # for what outlasts a connection, such as a shell
        if attempt:
            self.folder = attempt.execution.folder
            self.env = attempt.execution.env
            self.ending = attempt.ending  # once it is set, all that was spawned is about to be ended
            self._tree = attempt.execution.tree
        else:
            self.folder = context.own_folder
            self.env = context.base_env
            self.ending = asyncio.Event()
            self._tree = context.own_tree
        # A hold has its cloud machine to itself, so there sessions start in the user's home.
        self.start_folder = context.own_folder if self.is_hold and self.owns_machine else self.folder

    def resolve(self, path: str) -> str:
        return os.path.join(self.start_folder, os.path.expanduser(path))

    def spawn(self, argv: Sequence[str], **options: Any) -> Child:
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

    def set_busy(self, user: object, is_busy: bool) -> None:
        """The attempt does not expire while any client, shell or pane is busy with it."""
        if self._attempt:
            self._attempt.monitor.set_busy(user, is_busy)
