"""Asks nvidia-smi what is on each GPU."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from tidemill.agent.system.spawning import Spawner

_WSL_PROGRAMS = "/usr/lib/wsl/lib"  # which a login by SSH does not have on its PATH
_FORMAT = "--format=csv,noheader,nounits"
_DEVICES = "--query-gpu=index,uuid,memory.used"
_PROCESSES = "--query-compute-apps=gpu_uuid,pid,process_name"  # the name last, as it may hold commas


class GpuProcess(NamedTuple):
    pid: int  # 0 if it is not told
    program: str  # empty if it is not told


@dataclass
class Gpu:
    index: str
    uuid: str
    used_bytes: int
    processes: list[GpuProcess] = field(default_factory=list)  # those that compute, and that can be seen


async def read_gpus(spawner: Spawner, env: dict[str, str]) -> list[Gpu] | None:
    """None if nvidia-smi is missing, fails or hangs."""
    env = {**env, "PATH": f"{env['PATH']}:{_WSL_PROGRAMS}"}
    devices, processes = await asyncio.gather(
        *(spawner.ask(["nvidia-smi", question, _FORMAT], env) for question in (_DEVICES, _PROCESSES))
    )
    if devices is None or processes is None:
        return None
    gpus = {uuid: Gpu(index, uuid, _number(mib) << 20) for index, uuid, mib in _rows(devices)}
    for uuid, pid, path in _rows(processes):
        if uuid in gpus:
            program = "" if path.startswith("[") else path.partition(" ")[0].rpartition("/")[2]
            gpus[uuid].processes.append(GpuProcess(_number(pid), program))
    return list(gpus.values())


def _rows(text: str) -> list[list[str]]:
    """Warnings come on the same stream."""
    rows = ([cell.strip() for cell in line.split(",", 2)] for line in text.splitlines())
    return [row for row in rows if len(row) == 3]


def _number(cell: str) -> int:
    """What it cannot tell is in brackets, such as [N/A] or [Insufficient Permissions]."""
    return int(cell) if cell.isdecimal() else 0
