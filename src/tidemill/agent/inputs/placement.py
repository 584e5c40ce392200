"""Puts cached inputs in a working copy so that the job cannot harm the cache, and takes them out."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import stat

from tidemill.agent.context import CannotStartError, NodeContext
from tidemill.agent.inputs.cache import CachedInput, fingerprint_of
from tidemill.agent.inputs.mounts import mount_read_only, unmount_below
from tidemill.agent.storage.workspaces import Workspace
from tidemill.common.filesystem import remove_tree
from tidemill.files.disk import free_and_total_bytes

# Where nothing can be mounted, a job gets a copy of its own, up to this size and this share of the free disk.
MAX_COPY_BYTES = 4 << 30
MAX_COPY_SHARE = 0.1


class Placement:
    """One attempt's. `volumes` is given for a container, whose engine does the mounting."""

    def __init__(self, context: NodeContext, workspace: Workspace, volumes: dict[str, str] | None) -> None:
        self._context, self._workspace, self._volumes = context, workspace, volumes
        self._paths: list[str] = []
        self._made_folders: list[str] = []
        self._shared: dict[str, CachedInput] = {}  # by path: those that the job reads in the cache itself
        self._linked: set[CachedInput] = set()  # only their modes protect these
        self._harmless_before: dict[CachedInput, int] = {}
        self._changed: list[str] = []
        self._may_have_mounted = False
        self._putting: asyncio.Task[None] | None = None

    async def put(self, path: str, entry: CachedInput) -> None:
        """It goes on if the caller is cancelled, so that nothing is mounted after `take_away`."""
        self._putting = asyncio.create_task(self._put(path, entry))
        await asyncio.shield(self._putting)

    async def _put(self, path: str, entry: CachedInput) -> None:
        target = f"{self._workspace.copy}/{path}"
        self._make_folders_above(path)
        self._paths.append(path)
        self._shared[path] = entry
        self._harmless_before.setdefault(entry, entry.harmless_linkers)
        self._workspace.forget(path)
        await asyncio.to_thread(_remove, target)
        if os.path.isdir(entry.content):
            os.mkdir(target)
        else:
            open(target, "xb").close()
        if self._volumes is not None:
            self._volumes[target] = entry.content
            return
        self._may_have_mounted = True
        if await mount_read_only(self._context.spawner, entry.content, target):
            self._workspace.input_bytes += entry.disk_bytes
            return
        _remove(target)
        if entry.disk_bytes <= min(
            MAX_COPY_BYTES, MAX_COPY_SHARE * free_and_total_bytes(self._workspace.root)[0]
        ):
            self._workspace.input_bytes += entry.disk_bytes
            copy = shutil.copytree if os.path.isdir(entry.content) else shutil.copy2
            await asyncio.to_thread(copy, entry.content, target)
            if await self._has_changed(self._shared.pop(path)):
                self._changed.append(path)
        else:
            os.symlink(entry.content, target)
            entry.linkers += entry not in self._linked
            self._linked.add(entry)

    def _make_folders_above(self, path: str) -> None:
        names = path.split("/")
        for above in ("/".join(names[:count]) for count in range(1, len(names))):
            folder = f"{self._workspace.copy}/{above}"
            if not os.path.lexists(folder):
                os.mkdir(folder)
                self._made_folders.append(above)
            elif not _is_plain_folder(folder):
                raise CannotStartError(
                    f"the input {path} needs a folder at {above}, which is a file or a link"
                )

    async def take_away(self) -> list[str]:
        """Once the job's processes are dead. Returns the paths of those that changed while it ran."""
        if self._putting is None:
            return []
        await asyncio.gather(self._putting, return_exceptions=True)
        if self._may_have_mounted:
            await unmount_below(self._context.spawner, self._workspace.root)
        await asyncio.to_thread(self._remove_all)
        changed = {entry for entry in set(self._shared.values()) if await self._has_changed(entry)}
        for entry in self._linked:
            entry.harmless_linkers += self._context.inputs.entries.get(entry.id) is entry
        return self._changed + [path for path, entry in self._shared.items() if entry in changed]

    async def _has_changed(self, entry: CachedInput) -> bool:
        """Of another job's doings any trace counts, since it may have set a file's time back.

        Of its own, a new mode or a hard link does not, but the cache gives up the input.
        """
        is_linked = entry in self._linked
        has_other_linker = entry.linkers - is_linked > self._harmless_before[entry]
        if not (is_linked or has_other_linker):
            return False
        now, then = await asyncio.to_thread(fingerprint_of, entry.content), entry.fingerprint
        if now == then:
            return False
        self._context.inputs.drop(entry)
        return has_other_linker or not (now and then) or now.content != then.content

    def _remove_all(self) -> None:
        root = self._workspace.copy
        for path in self._paths:
            above = os.path.dirname(f"{root}/{path}")
            if os.path.isdir(above) and os.path.realpath(above) == above:  # a link could lead anywhere
                if not os.access(above, os.W_OK | os.X_OK):
                    os.chmod(above, stat.S_IMODE(os.stat(above).st_mode) | stat.S_IRWXU)
                _remove(f"{root}/{path}")
        for folder in reversed(self._made_folders):
            with contextlib.suppress(OSError):
                os.rmdir(f"{root}/{folder}")


def _is_plain_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _remove(path: str) -> None:
    if _is_plain_folder(path):
        remove_tree(path)
    elif os.path.lexists(path):
        os.unlink(path)
