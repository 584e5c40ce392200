"""A second process, which kills a cut-off host's attempts if the agent has died or hangs.

It takes its orders from a pipe and touches no file, since a home on NFS hangs when the network is cut.
"""

from __future__ import annotations

import asyncio
import json
import math
import os
import select
import signal

from tidemill.agent.sharing.clock import at_most_since_boot_s
from tidemill.agent.system.process_table import this_system
from tidemill.agent.system.process_trees import ProcessTree
from tidemill.agent.system.spawning import Spawner

# Timers stand still while a machine is suspended, so this is how long a job can run on after it wakes.
POLL_S = 0.1
KILL_AGAIN_S = 1.0
READ_BYTES = 1 << 16


class _Orders:
    def __init__(self) -> None:
        self.kill_at, self.booted_at = math.inf, 0.0
        self.containers: dict[int, list[str]] = {}  # by each attempt's mark; empty for none
        self.is_agent_dead = False
        self._unread = b""

    def read(self, wait_s: float) -> None:
        """All that has arrived, as the last of it may put the time off."""
        while not self.is_agent_dead and select.select([0], [], [], wait_s)[0]:
            data, wait_s = os.read(0, READ_BYTES), 0.0
            self.is_agent_dead = not data
            *lines, self._unread = (self._unread + data).split(b"\n")
            for verb, *words in map(json.loads, lines):
                if verb == "kill_at":
                    self.kill_at, self.booted_at = words
                elif verb == "watch":
                    self.containers[words[0]] = words[1]
                else:
                    del self.containers[words[0]]


async def _kill(spawner: Spawner, mark: int, container: list[str]) -> None:
    await ProcessTree(spawner, mark).end(grace_s=0.0)
    if container:
        *engine, name = container
        await spawner.ask([*engine, "kill", name])


async def _watch() -> None:
    spawner, orders = Spawner(this_system()), _Orders()
    wait_s = POLL_S
    while not orders.is_agent_dead:
        orders.read(wait_s)
        is_due = orders.is_agent_dead or at_most_since_boot_s(orders.booted_at) >= orders.kill_at
        if is_due:
            await asyncio.gather(*(_kill(spawner, *each) for each in orders.containers.items()))
        wait_s = KILL_AGAIN_S if is_due else POLL_S


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    asyncio.run(_watch())
