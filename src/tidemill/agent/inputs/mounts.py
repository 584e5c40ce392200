"""Read-only mounts, through which not even root can change a cached input."""

from __future__ import annotations

import contextlib
import os
import re
import sys

from tidemill.agent.system.spawning import Spawner

_MOUNT_TABLE = "/proc/self/mounts"
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_TOOLS_ENV = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}


def _as_root(argv: list[str]) -> list[str]:
    return ["sudo", "-n", *argv] if os.getuid() else argv


async def mount_read_only(spawner: Spawner, source: str, target: str) -> bool:
    """False where the agent may not mount. `target` exists, and is of the same kind as `source`."""
    if sys.platform != "linux" or (os.getuid() and not spawner.may_sudo):
        return False
    if await spawner.ask(_as_root(["mount", "--bind", "-o", "ro", source, target]), _TOOLS_ENV) is None:
        return False
    if os.statvfs(target).f_flag & os.ST_RDONLY:
        return True
    await unmount_below(spawner, target)  # some versions of mount pass over the option
    return False


def _mounts_below(folder: str) -> list[str]:
    if not os.path.exists(_MOUNT_TABLE):
        return []
    with open(_MOUNT_TABLE, "rb") as table:
        fields = [line.split(b" ")[1] for line in table]
    points = [os.fsdecode(_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), each)) for each in fields]
    return [point for point in reversed(points) if f"{point}/".startswith(f"{folder}/")]


async def unmount_below(spawner: Spawner, folder: str) -> None:
    """Looks them up, as a job may have moved the folder that holds one. Raises OSError if one stays."""
    if points := _mounts_below(folder):
        await spawner.ask(_as_root(["umount", "--lazy", *points]), _TOOLS_ENV)
        if left := _mounts_below(folder):
            raise OSError(f"{left[0]} could not be unmounted")


async def unmount_leftovers(spawner: Spawner, folder: str) -> None:
    """Those of a daemon that was killed. A working copy whose mount stays is merely not deleted."""
    with contextlib.suppress(OSError):
        await unmount_below(spawner, folder)
