"""Lists what a machine forgets when it stops or reboots, so that two moments can be compared."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import stat

from tidemill.agent.context import NodeContext
from tidemill.agent.layout import read_note
from tidemill.agent.system.lease import INSTANCE_STORE
from tidemill.common.filesystem import write_atomically

_TEMPORARY_FOLDERS = ("/tmp", "/dev/shm", "/mnt", INSTANCE_STORE, "/opt/dlami/nvme")
_SYSTEMS_OWN_MOUNTS = ("/proc/", "/sys/", "/run/")
_KERNEL_SETTINGS = ("vm", "fs", "fs/inotify", "kernel", "kernel/yama", "net/core", "net/ipv4")


def boot_id() -> str:
    """Empty where the system has none."""
    return _read("/proc/sys/kernel/random/boot_id")


def note_for_later_boots(path: str, items: set[str]) -> None:
    write_atomically(path, json.dumps([boot_id(), sorted(items)]))


def noted_in_earlier_boot(path: str) -> set[str]:
    with contextlib.suppress(ValueError):
        boot, items = json.loads(read_note(path) or "")
        if boot != boot_id():
            return set(items)
    return set()


async def transient_state(context: NodeContext) -> set[str]:
    """On a local node only the agent's own processes, since others use that machine too."""
    pids = set(context.own_tree.pids())
    found: list[str] = []
    if context.owns_machine:
        pids |= _session_pids()
        found = [*_mounts(), *_temporary_files(), *_kernel_settings(), *await _services(context)]
    boot = boot_id()
    return {*found, *(f"process {pid} of boot {boot}" for pid in pids if context.system.is_alive(pid))}


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read().strip()
    return ""


def _session_pids() -> set[int]:
    """A daemon that was started through sudo has left the agent's tree, but not its control group."""
    own = _read("/proc/self/cgroup")
    return {int(path.split("/")[2]) for path in glob.glob("/proc/[0-9]*/cgroup") if _read(path) == own}


def mount_points() -> list[str]:
    points = [line.split()[1] for line in _read("/proc/self/mounts").splitlines()]
    return [point for point in points if not point.startswith(_SYSTEMS_OWN_MOUNTS)]


def _mounts() -> list[str]:
    swaps = [f"swap {line.split()[0]}" for line in _read("/proc/swaps").splitlines()[1:]]
    return [*swaps, *(f"mount {point}" for point in mount_points())]


def _temporary_files() -> list[str]:
    paths = [path for folder in _TEMPORARY_FOLDERS for path in glob.glob(f"{folder}/*")]
    return [f"file {path}" for path in paths if not path.startswith("/tmp/systemd-private-")]


def _kernel_settings() -> list[str]:
    found = []
    for path in (path for folder in _KERNEL_SETTINGS for path in glob.glob(f"/proc/sys/{folder}/*")):
        with contextlib.suppress(OSError):
            # Those that cannot be written are counters, and so is the last pid.
            if os.stat(path).st_mode & stat.S_IWUSR and not path.endswith("/ns_last_pid"):
                found.append(f"setting {path}={_read(path)}")
    return found


async def _services(context: NodeContext) -> list[str]:
    """Less those that start on demand."""
    answer = await context.spawner.ask(["systemctl", "show", "--property=Id,Type,SubState", "*.service"])
    found = []
    for block in (answer or "").split("\n\n"):
        unit = dict(line.split("=", 1) for line in block.splitlines() if "=" in line)
        is_on_demand = unit.get("Type") == "dbus" or unit.get("Id", "").startswith(("systemd-", "user@"))
        if unit.get("SubState") == "running" and not is_on_demand:
            found.append(f"service {unit['Id']}")
    return found
