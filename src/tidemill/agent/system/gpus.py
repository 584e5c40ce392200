"""Which GPUs a node has, and which of them are an attempt's."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from pathlib import Path

from tidemill.agent.context import CannotStartError, NodeContext
from tidemill.protocol.gpus import describe_missing_gpus
from tidemill.protocol.messages import Start

# Just after a boot, the driver may still be loading.
DRIVER_TRIES = 4
DRIVER_PAUSE_S = 3.0
NVIDIA_VENDOR_ID = "0x10de"


def gpus_of(start: Start, context: NodeContext) -> list[str]:
    wanted = max(start.gpu_devices, default=-1) + 1
    if not context.is_controller_host and wanted > len(context.gpus):
        raise CannotStartError(describe_missing_gpus("its node", len(context.gpus)))
    return [context.gpus[index] if index < len(context.gpus) else str(index) for index in start.gpu_devices]


async def find_gpus(context: NodeContext) -> list[str]:
    """A local node's come from its provider; a cloud node has all that it can see."""
    with contextlib.suppress(FileNotFoundError), open(context.layout.gpus) as file:
        return file.read().split()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [device.strip() for device in visible.split(",")]
    program = (
        None if context.is_controller_host else shutil.which("nvidia-smi", path=context.base_env["PATH"])
    )
    if program is None:
        return []
    question = [program, "--query-gpu=name", "--format=csv,noheader"]
    names = await context.spawner.ask(question, context.base_env)
    for _ in range(DRIVER_TRIES - 1):
        if names is not None or not _has_nvidia_device():
            break
        await asyncio.sleep(DRIVER_PAUSE_S)
        names = await context.spawner.ask(question, context.base_env)
    return [str(index) for index in range(len((names or "").strip().splitlines()))]


def _has_nvidia_device() -> bool:
    return any(
        path.read_text().strip() == NVIDIA_VENDOR_ID for path in Path("/sys/bus/pci").glob("devices/*/vendor")
    )
