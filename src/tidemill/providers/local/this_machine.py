"""What the machine that Tidemill runs on has to offer."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tidemill.model.resources import MIB, gpu_memory_as_sold

NVIDIA_SMI_TIMEOUT_S = 20.0
# Inside a container, these hold its own limit.
MEMORY_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BRAND_WORDS = ("NVIDIA", "TESLA", "GEFORCE", "QUADRO", "GRID")


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in MEMORY_LIMIT_FILES:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def gpu_model(name: str) -> str:
    """ "A10G" for "NVIDIA A10G", "A100" for "NVIDIA A100-SXM4-40GB", "RTX4090" for "GeForce RTX 4090"."""
    words = [word for word in re.split(r"[\s-]+", name.strip().upper()) if word not in _BRAND_WORDS]
    numbered = next((index for index, word in enumerate(words) if re.search(r"\d", word)), len(words))
    return "".join(words[: numbered + 1])


class Gpu(NamedTuple):
    model: str
    memory_bytes: int  # as it is sold; 0 if the driver does not say


def _read_gpu(line: str) -> Gpu:
    name, _, memory_mib = line.partition(", ")
    # A device that shares the machine's memory reports "[N/A]".
    return Gpu(gpu_model(name), gpu_memory_as_sold(int(memory_mib) * MIB) if memory_mib.isdecimal() else 0)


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
    gpus = {str(index): _read_gpu(line) for index, line in enumerate(lines)}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not gpus:
        return gpus
    devices = [device.strip() for device in visible.split(",")]
    # A MIG slice has only a part of its card's memory.
    named = {"GPU-": gpus["0"], "MIG-": gpus["0"]._replace(memory_bytes=0)}
    return {device: gpu for device in devices if (gpu := gpus.get(device) or named.get(device[:4]))}
