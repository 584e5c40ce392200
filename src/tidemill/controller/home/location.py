"""Where a home is, and whether that makes it the folder that it was, or a copy of it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import socket
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_MACHINE_ID = Path("/etc/machine-id")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# A cloned disk brings its machine id along, but not these. On EC2 the asset tag is the instance's id.
_FIRMWARE = Path("/sys/class/dmi/id")
_FIRMWARE_IDS = ("board_asset_tag", "product_uuid")
_MACHINE_KEYS = ("machine_id", "host_uuid", *_FIRMWARE_IDS)
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "afs", "panfs", "weka")

Location = Mapping[str, Any]


def location_of(folder: Path) -> dict[str, Any]:
    status, machine_id = folder.stat(), _read(_MACHINE_ID)
    ids = {"machine_id": machine_id, "host_uuid": _mac_host_uuid()}
    if machine_id:  # a container has none, and moves between machines with its volume
        ids |= {name: _read(_FIRMWARE / name) for name in _FIRMWARE_IDS}
    boot_id = _read(_BOOT_ID)
    return {
        "machine": _digest(machine_id or socket.gethostname()),  # what version 0.1 compares
        "path": str(folder),
        "inode": status.st_ino,
        "host": _digest(socket.gethostname()),
        "mount": _digest(f"{boot_id}/{status.st_dev}") if boot_id else "",
        **{name: _digest(value) for name, value in ids.items() if value},
    }


def is_same_machine(then: Location, now: Location) -> bool:
    then = _upgraded(then, now)
    shared = [key for key in _MACHINE_KEYS if key in then and key in now]
    return all(then[key] == now[key] for key in shared or ["host"])


def is_copy(then: Location, now: Location, holds_this_home: Callable[[Path], bool]) -> bool:
    """False also for a home that was renamed, moved, or put back in place of the original."""
    then = _upgraded(then, now)
    same_path, same_inode = then["path"] == now["path"], then["inode"] == now["inode"]
    if not same_path and _is_another_folder(then, now) and holds_this_home(Path(then["path"])):
        return True
    if same_inode and now["mount"] and then.get("mount") == now["mount"]:
        return False  # the very folder, perhaps seen from a new container
    if any(key in then and key in now and then[key] != now[key] for key in _MACHINE_KEYS):
        return not (same_inode and _is_on_network(Path(now["path"])))
    if same_inode:
        return not (same_path or is_same_machine(then, now))
    return bool(then["host"] != now["host"])


def _is_another_folder(then: Location, now: Location) -> bool:
    try:
        return not Path(then["path"]).samefile(now["path"])
    except OSError:
        return False


def _upgraded(then: Location, now: Location) -> Location:
    """Version 0.1 kept one digest: of the machine id, or without one of the host's name."""
    if "host" in then:
        return then
    if "machine_id" in now:
        return {**then, "machine_id": then["machine"], "host": now["host"]}
    return {**then, "host": then["machine"]}


def _is_on_network(folder: Path) -> bool:
    """As on a cluster, whose login machines all see the same home."""
    import psutil

    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return nearest is not None and nearest.fstype.removeprefix("fuse.").startswith(_NETWORK_FILE_SYSTEMS)


@functools.cache
def _mac_host_uuid() -> str:
    if sys.platform == "darwin":
        uuid, timeout = ctypes.create_string_buffer(16), (ctypes.c_long * 2)(5, 0)
        if ctypes.CDLL(None).gethostuuid(uuid, timeout) == 0:
            return uuid.raw.hex()
    return ""


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
