"""Writing a file whole, syncing, locking, and removing a tree."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator

_PRIVATE = 0o600


def write_atomically(
    path: str | os.PathLike[str], content: str | bytes, *, mode: int = _PRIVATE, sync: bool = True
) -> None:
    """Readers see the old file or the new one, whole. With `sync`, the new one outlasts a power cut."""
    with _partial_file(path, content, mode) as partial:
        (replace_durably if sync else os.replace)(partial, path)


def create_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Of several that race to make the file, the first wins, and the rest change nothing."""
    with _partial_file(path, content, _PRIVATE) as partial, contextlib.suppress(FileExistsError):
        sync_path(partial)
        os.link(partial, path)


@contextlib.contextmanager
def _partial_file(path: str | os.PathLike[str], content: str | bytes, mode: int) -> Iterator[str]:
    partial = f"{os.fspath(path)}.{os.urandom(4).hex()}.part"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PRIVATE), "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        if mode != _PRIVATE:
            os.chmod(partial, mode)
        yield partial
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def replace_durably(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    sync_path(source)
    os.replace(source, target)
    sync_path(os.path.dirname(target) or ".")


def sync_data(descriptor: int) -> None:
    """Unlike fsync, it does not wait for the file system's journal, behind whatever others write."""
    getattr(os, "fdatasync", os.fsync)(descriptor)  # macOS lacks it


def sync_path(path: str | os.PathLike[str], *, data_only: bool = False) -> None:
    """Makes a file's content, or a folder's names, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        (sync_data if data_only else os.fsync)(descriptor)
    finally:
        os.close(descriptor)


def file_stamp(path: str | os.PathLike[str]) -> tuple[int, int, int, int] | None:
    """Differs once the file has changed. Never raises."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def write_all(descriptor: int, data: bytes) -> None:
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """False if another holds the file's lock. Closing the descriptor releases it."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def remove_tree(path: str | os.PathLike[str]) -> None:
    """Also what a job has made read-only. What cannot be removed stays."""
    shutil.rmtree(path, ignore_errors=True)
    folders = [path]
    while folders:
        folder = folders.pop()
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(os.lstat(folder).st_mode):
                os.chmod(folder, 0o700)
                folders += [item.path for item in os.scandir(folder) if item.is_dir(follow_symlinks=False)]
    shutil.rmtree(path, ignore_errors=True)
