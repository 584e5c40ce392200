"""Attempts whose processes have survived SIGKILL. Reported as ended, one could be rerun beside itself."""

from __future__ import annotations

import time
from collections.abc import Iterable

from tidemill.agent.system.process_trees import ProcessTree
from tidemill.common.attempt_key import AttemptKey

# After this long, only switching the machine off will end them. A rented one must not be paid for meanwhile.
STUCK_AFTER_S = 300.0
STUCK_NODE = "a job's processes have survived SIGKILL"


def describe_unkillable(pids: list[int], *, owns_machine: bool) -> str:
    cure = (
        f"If they last {STUCK_AFTER_S:g}s, this machine is switched off once its other jobs have ended."
        if owns_machine
        else "End them as root, or restart this machine."
    )
    return (
        f"the processes {pids[:10]} have survived SIGKILL, and the job ends only when they are gone. {cure}"
    )


class UnkillableAttempts:
    def __init__(self) -> None:
        self._since: dict[AttemptKey, float] = {}

    async def wait_until_dead(self, key: AttemptKey, tree: ProcessTree) -> None:
        self._since[key] = time.monotonic()
        try:
            await tree.wait_until_dead()
        finally:
            del self._since[key]

    def are_all_stuck(self, keys: Iterable[AttemptKey]) -> bool:
        """True of no attempts at all."""
        now = time.monotonic()
        return all(now - self._since.get(key, now) > STUCK_AFTER_S for key in keys)
