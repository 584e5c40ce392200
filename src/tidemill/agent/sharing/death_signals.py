"""Has the kernel kill an attempt's process groups when the agent dies, which needs no process to survive.

When one end of a pipe closes, Linux signals the owner of the other. The agent holds both ends, each is owned
by the group, and their signal is SIGKILL.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys

from tidemill.agent.system.process_trees import has_members


class DeathSignals:
    def __init__(self) -> None:
        self._pipes: dict[int, tuple[int, int]] = {}  # by group

    def add(self, group: int) -> None:
        for ended in [each for each in self._pipes if each == group or not has_members(each)]:
            self._close(ended)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._pipes[group] = os.pipe()
                for end in self._pipes[group]:
                    fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                    fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                    fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        """Kills whatever is left of them."""
        for group in list(self._pipes):
            self._close(group)

    def _close(self, group: int) -> None:
        for end in self._pipes.pop(group):
            os.close(end)
