"""What a rank learns from its environment."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Set by TidemillCluster, whose script runs elsewhere and takes the place of the command.
OWNER_VARIABLE = "TIDEMILL_DASK_OWNER"
LOOPBACK = "127.0.0.1"
DEFAULT_START_TIMEOUT_S = 1800.0


class EngineError(Exception):
    """Its message is shown to the user, and names the cause and the cure."""


@dataclass(frozen=True)
class Pace:
    grow_after_s: float  # how long demand must last before nodes are asked for
    idle_s: float  # how long a node has no work before it is let go
    backlog_s: float  # Dask gets threads enough to finish its waiting tasks in this time


# A rented machine takes about a minute to come, and is billed for a minute at least.
CLOUD_PACE = Pace(grow_after_s=5.0, idle_s=60.0, backlog_s=30.0)
LOCAL_PACE = Pace(grow_after_s=1.0, idle_s=10.0, backlog_s=3.0)


class RankSettings:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.rank = int(env["TIDEMILL_RANK"])
        self.min_nodes = int(env["TIDEMILL_NODES"])
        self.max_nodes = int(env["TIDEMILL_MAX_NODES"])
        self.address = env["TIDEMILL_ADDRESS"]
        self.is_local = self.address == LOOPBACK
        self.head_address = env["TIDEMILL_HOSTS"].partition(",")[0]
        # The engines count whole cpus and whole devices.
        self.cpus = max(1, int(float(env["TIDEMILL_CPUS"])))
        self.gpus = math.ceil(float(env["TIDEMILL_GPUS"]))
        self.memory_bytes = int(env["TIDEMILL_MEMORY_BYTES"])
        self.token = env["TIDEMILL_JOB_TOKEN"]
        # Private, and removed by the agent however the rank ends.
        self.folder = os.path.join(env["TIDEMILL_SCRATCH"], "engine")
        self.control_file = env["TIDEMILL_CONTROL"]
        usual = LOCAL_PACE if self.is_local else CLOUD_PACE
        self.pace = Pace(
            read_number(env, "TIDEMILL_ENGINE_GROW_AFTER_S", usual.grow_after_s),
            read_number(env, "TIDEMILL_ENGINE_IDLE_S", usual.idle_s),
            read_number(env, "TIDEMILL_ENGINE_BACKLOG_S", usual.backlog_s),
        )
        self.start_timeout_s = read_number(env, "TIDEMILL_ENGINE_START_TIMEOUT_S", DEFAULT_START_TIMEOUT_S)
        self.has_dashboard = _read_switch(env, "TIDEMILL_ENGINE_DASHBOARD")
        self.is_verbose = _read_switch(env, "TIDEMILL_ENGINE_VERBOSE")


def read_number(env: Mapping[str, str], name: str, default: float) -> float:
    if not env.get(name):
        return default
    try:
        value = float(env[name])
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise EngineError(f"{name} is {env[name]!r:.50}. Give a number above 0, or leave it out.")
    return value


def _read_switch(env: Mapping[str, str], name: str) -> bool:
    if env.get(name, "") not in ("", "0", "1"):
        raise EngineError(f"{name} is {env[name]!r:.50}. Give 1 or 0.")
    return env.get(name) == "1"


def module_folders(command: Sequence[str]) -> list[str]:
    """Where this rank's copy has the modules that the command can import: beside its script, and on top."""
    words = command[2].split() if list(command[:2]) == ["/bin/sh", "-c"] and command[2:] else command
    scripts = [word for word in words if word.endswith(".py") and os.path.isfile(word)]
    beside = [os.path.dirname(os.path.abspath(script)) for script in scripts[:1]]
    return list(dict.fromkeys([*beside, os.getcwd()]))
