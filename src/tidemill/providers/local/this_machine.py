"""What the machine that Tidemill runs on has to offer."""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path

from tidemill.providers.gpus import Gpu, read_gpu

NVIDIA_SMI_TIMEOUT_S = 20.0
# Inside a container, these hold its own limit.
MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in MEMORY_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def find_gpus() -> dict[str, Gpu]:
    """Each device that this process may use, by the name that CUDA knows it by."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=NVIDIA_SMI_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = answer.stdout.decode(errors="replace").strip().splitlines()
    gpus = {str(index): read_gpu(line) for index, line in enumerate(lines)}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not gpus:
        return gpus
    devices = [device.strip() for device in visible.split(",")]
    # A MIG slice has only a part of its card's memory.
    named = {"GPU-": gpus["0"], "MIG-": gpus["0"]._replace(memory_bytes=0)}
    return {device: gpu for device in devices if (gpu := gpus.get(device) or named.get(device[:4]))}
