"""Free space on a disk."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterable

BLOCK_BYTES = 4096
_ZEROS_BYTES = 1 << 20
_TRIAL_BYTES = 256 << 10


def is_disk_full_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def free_and_total_bytes(path: str | os.PathLike[str]) -> tuple[int, int]:
    """A disk with no inode left has no free space. Some file systems report no inodes at all."""
    status = os.statvfs(path)
    has_inodes = status.f_favail or not status.f_files
    return status.f_bavail * status.f_frsize if has_inodes else 0, status.f_blocks * status.f_frsize


def bytes_on_disk(sizes: Iterable[int]) -> int:
    """What files of these sizes take, in whole blocks."""
    return sum(-(-size // BLOCK_BYTES) for size in sizes) * BLOCK_BYTES


def allocate(descriptor: int, size_bytes: int) -> None:
    """Makes an empty file take this much room."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size_bytes)
        return
    while size_bytes > 0:
        size_bytes -= os.write(descriptor, bytes(min(size_bytes, _ZEROS_BYTES)))


def is_disk_full(folder: str | os.PathLike[str], size_bytes: int = _TRIAL_BYTES) -> bool:
    """By a trial write, since a quota does not show in the disk's figures."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            allocate(file.fileno(), size_bytes)
    except OSError as error:
        return is_disk_full_error(error)
    return False
