"""Runs on a host, given the pool's directory, and prints its HostFacts. It leaves nothing behind.

It is sent as text, so it may use only the standard library of Python 3.9.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

NVIDIA_SMI_TIMEOUT_S = 20.0
DOCKER_TIMEOUT_S = 5.0
LEAST_FREE_BYTES = 16 << 20  # for the agent itself, and what it records
TRIAL_WRITE_BYTES = 4096
WSL_PROGRAMS = "/usr/lib/wsl/lib"
CGROUPS = Path("/sys/fs/cgroup")


def read(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text().strip()
    return ""


def cgroup_limits(name: str) -> Iterator[list[int]]:
    """A container, or an admin's cap on each user, may leave the login less than the machine has."""
    own = CGROUPS / read("/proc/self/cgroup").rpartition("0::/")[2]
    for folder in (own, *own.parents):
        words = read(folder / name).split()
        if words and all(map(str.isdecimal, words)):
            yield [int(word) for word in words]


def usable_cpus() -> float:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cpus, *(max(1, quota // period) for quota, period in cgroup_limits("cpu.max"))])


def usable_memory_bytes() -> int:
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total_bytes, *(limit for (limit,) in cgroup_limits("memory.max"))])


def find_gpus() -> tuple[list[str], str]:
    """A line for each, and why there is none although nvidia-smi is installed."""
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=WSL_PROGRAMS)
    if program is None:
        return [], ""
    command = [program, "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=NVIDIA_SMI_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return [], f"nvidia-smi did not answer within {NVIDIA_SMI_TIMEOUT_S:g}s"
    except OSError as error:
        return [], f"nvidia-smi cannot be run ({error.strerror})"
    if answer.returncode:
        words = (answer.stdout + answer.stderr).decode(errors="replace").split()
        return [], f"nvidia-smi fails ({' '.join(words):.200})"
    return answer.stdout.decode(errors="replace").strip().splitlines(), ""


def visible_gpus(count: int) -> list[int]:
    words = [word.strip() for word in os.environ.get("CUDA_VISIBLE_DEVICES", "all").split(",")]
    if not all(word.isdecimal() or word in ("", "-1") for word in words):
        return list(range(count))
    return [number for number in range(count) if str(number) in words]


def container_engine() -> str:
    """Of those that the login may use. Its scripts may set the variable that leads to a rootless Docker."""
    if os.path.exists(f"/run/user/{os.getuid()}/docker.sock"):
        return "Docker"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["docker", "version"]
        subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=DOCKER_TIMEOUT_S
        )
        return "Docker"
    return "Podman" if shutil.which("podman") else ""


def write_problem(folder: Path, free_bytes: int) -> tuple[str, bool]:
    """And whether it is a lack of space. Only a write shows a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(TRIAL_WRITE_BYTES))
    except OSError as error:
        return str(error.strerror), error.errno in (errno.ENOSPC, errno.EDQUOT)
    return ("the disk is full", True) if free_bytes < LEAST_FREE_BYTES else ("", False)


def describe(directory: str) -> dict[str, object]:
    path = Path(os.path.abspath(directory))
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
    disk = shutil.disk_usage(nearest)
    gpus, gpu_problem = find_gpus()
    problem, is_full = write_problem(nearest, disk.free)
    connection = os.environ.get("SSH_CONNECTION", "").split()
    return {
        "system": platform.system(),
        "arch": platform.machine(),
        "python": platform.python_version(),
        "cpus": usable_cpus(),
        "memory_bytes": usable_memory_bytes(),
        "disk_bytes": disk.total,
        "free_disk_bytes": disk.free,
        "directory": str(path),
        "gpus": gpus,
        "visible_gpus": visible_gpus(len(gpus)),
        "gpu_problem": gpu_problem,
        "address": connection[2] if connection[2:] else platform.node(),
        "boot_id": f"{platform.node()} {read('/proc/sys/kernel/random/boot_id')}",
        "container_engine": container_engine(),
        "may_run_programs": not os.statvfs(nearest).f_flag & getattr(os, "ST_NOEXEC", 0),
        "write_problem": problem,
        "is_full": is_full,
    }


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1])))
