"""What is in a folder, in a form that shows any later change."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field

from tidemill.files.manifest import FILE, FOLDER, SYMLINK, Entry
from tidemill.files.times import ClockShift

MAX_LISTED = 2_000_000


class TooManyFilesError(ValueError):
    pass


@dataclass
class FileStamp:
    """Two are equal unless something was done to the file in between."""

    mode: int
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0
    # A file system allocates, compresses and shares blocks in its own time.
    disk_bytes: int = field(default=0, compare=False)
    folder_modified_ns: int = field(default=0, compare=False)

    def is_same_but_for_change_time(self, other: FileStamp) -> bool:
        own = self.mode, self.size, self.modified_ns, self.inode
        return own == (other.mode, other.size, other.modified_ns, other.inode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


Listing = dict[str, FileStamp]


def list_tree(root: str, max_items: int = MAX_LISTED, *, unlock: bool = False) -> Listing:
    """Follows no symlink. With `unlock`, opens folders that their owner has closed, rather than fail."""
    listing: Listing = {}
    folders = [""] if os.path.isdir(root) and not os.path.islink(root) else []
    while folders:
        folder = folders.pop()
        if unlock and not os.access(f"{root}/{folder}", os.R_OK | os.X_OK):
            os.chmod(f"{root}/{folder}", 0o700)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), contextlib.ExitStack() as stack:
            # By descriptor, which spares the kernel a walk along each file's whole path.
            descriptor = os.open(f"{root}/{folder}", os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            for item in stack.enter_context(os.scandir(descriptor)):
                try:
                    status = item.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                listing[folder + item.name] = stamp_of(status)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(f"{folder}{item.name}/")
                if len(listing) > max_items:
                    raise TooManyFilesError(f"there are more than {max_items:,} files")
    return listing


def stamp_of(status: os.stat_result) -> FileStamp:
    if stat.S_ISDIR(status.st_mode):
        return FileStamp(status.st_mode, folder_modified_ns=status.st_mtime_ns)
    times = status.st_mtime_ns, status.st_ctime_ns
    return FileStamp(status.st_mode, status.st_size, *times, status.st_ino, status.st_blocks * 512)


def describe(
    root: str, path: str, stamp: FileStamp, store_file: Callable[[str], str], shift: ClockShift
) -> Entry | None:
    """None for a socket, a pipe or a device."""
    mode = stat.S_IMODE(stamp.mode)
    if stamp.is_folder:
        return Entry(path, FOLDER, mode, modified_ns=shift.from_node(stamp.folder_modified_ns))
    modified_ns = shift.from_node(stamp.modified_ns)
    if stat.S_ISREG(stamp.mode):
        return Entry(path, FILE, mode, stamp.size, store_file(f"{root}/{path}"), modified_ns=modified_ns)
    if stat.S_ISLNK(stamp.mode):
        return Entry(path, SYMLINK, 0o777, target=portable_target(root, path), modified_ns=modified_ns)
    return None


def portable_target(root: str, link: str) -> str:
    """An absolute link into the tree becomes relative, since the tree will be somewhere else."""
    target = os.readlink(f"{root}/{link}")
    for spelling in (root, os.path.realpath(root)) if target.startswith("/") else ():
        if f"{target}/".startswith(f"{spelling}/"):
            return os.path.relpath(target, os.path.dirname(f"{spelling}/{link}"))
    return target


def is_empty(folder: str) -> bool:
    with os.scandir(folder) as items:
        return next(items, None) is None


def disk_bytes(root: str) -> int:
    try:
        return sum(stamp.disk_bytes for stamp in list_tree(root).values())
    except (OSError, TooManyFilesError):
        return 0
