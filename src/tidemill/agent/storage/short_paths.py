"""Short names for attempts' scratch folders.

Programs put sockets in TMPDIR, as PyTorch's data loaders and Ray do, and a socket's path may have only about
100 bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile

from tidemill.agent.layout import Layout

# Ray adds up to 67 bytes.
MAX_PATH_BYTES = 40
# Not TMPDIR, which may be long itself.
SHORT_ROOT = "/tmp"
_PREFIX = "tm-"


class ShortPaths:
    def __init__(self, layout: Layout) -> None:
        self._pointer = f"{layout.directory}/short-paths"  # a link to the folder, for whoever cleans up
        self._work = layout.work
        self._folder = ""

    def shorten(self, scratch: str) -> str:
        """The same folder by way of a link, if one can be made. On an instance store its path is short."""
        if len(os.fsencode(scratch)) <= MAX_PATH_BYTES or not scratch.startswith(f"{self._work}/"):
            return scratch
        with contextlib.suppress(OSError):
            if not (self._folder and os.path.isdir(self._folder)):
                self._make_folder()
            link = f"{self._folder}/w"
            if not os.path.islink(link):
                os.symlink(self._work, link)
            return link + scratch.removeprefix(self._work)
        return scratch

    def _make_folder(self) -> None:
        self.remove()
        self._folder = tempfile.mkdtemp(prefix=_PREFIX, dir=SHORT_ROOT)
        # Held until the agent exits: systemd's cleaning of /tmp leaves a locked folder alone.
        fcntl.flock(os.open(self._folder, os.O_RDONLY), fcntl.LOCK_SH)
        os.symlink(self._folder, self._pointer)

    def remove(self) -> None:
        """Also an earlier agent's links. What they lead to stays."""
        with contextlib.suppress(OSError):
            folder = self._folder or os.readlink(self._pointer)
            if folder.startswith(f"{SHORT_ROOT}/{_PREFIX}"):
                shutil.rmtree(folder, ignore_errors=True)
            os.unlink(self._pointer)
