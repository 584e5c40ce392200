"""What a client remembers about a folder between commands. Losing it costs time, never data."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tidemill.common.caches import CACHE_FOLDER, load_cache, save_cache
from tidemill.config.home import Home
from tidemill.model.errors import InputError

FORGET_AFTER_S = 60 * 86400


class FolderCache:
    """A map from a path inside `folder` to a row of plain values."""

    def __init__(self, home: Home, kind: str, folder: Path) -> None:
        self._home = home
        self._file = (
            home.path / CACHE_FOLDER / f"{kind}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}"
        )

    def load(self) -> dict[str, list[Any]]:
        return load_cache(self._file)

    def save(self, rows: dict[str, list[Any]]) -> None:
        with contextlib.suppress(OSError, InputError):
            self._make_folder()
            if not self._file.exists():
                self._forget_old()
            save_cache(self._file, rows)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, InputError):
                self._make_folder()
                fcntl.flock(stack.enter_context(open(self._file.with_suffix(".lock"), "wb")), fcntl.LOCK_EX)
            yield

    def _make_folder(self) -> None:
        self._home.ensure()
        self._file.parent.mkdir(exist_ok=True)

    def _forget_old(self) -> None:
        for file in self._file.parent.iterdir():
            if time.time() - file.stat().st_mtime > FORGET_AFTER_S:
                file.unlink()
