"""Reads what an environment is resolved from, and notes it, so that any later edit shows."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from tidemill.files.blobs import file_digest
from tidemill.inputs.text import read_text
from tidemill.inputs.toml_text import parse_toml

MAX_COMPARED_BYTES = 4 << 20


def fingerprint(path: str) -> str:
    """Differs after an edit to the file, or to a file in the folder. Empty if there is neither."""
    try:
        status = os.stat(path)
        if os.path.isdir(path):
            return repr(sorted((item.name, _stamp(item.stat())) for item in os.scandir(path)))
        return file_digest(path) if status.st_size <= MAX_COMPARED_BYTES else _stamp(status)
    except OSError:
        return ""


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class ProjectFiles:
    """Paths start at the workdir."""

    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir
        self.seen: dict[str, str] = {}  # each one's fingerprint
        self._tables: dict[Path, dict[str, Any]] = {}

    def note(self, path: str | Path) -> Path:
        full = Path(os.path.abspath(self.workdir / path))
        if str(full) not in self.seen:
            self.seen[str(full)] = fingerprint(str(full))
        return full

    def has(self, path: str | Path) -> bool:
        return self.note(path).is_file()

    def text(self, path: str | Path) -> str:
        return read_text(self.note(path))

    def toml(self, path: str | Path) -> dict[str, Any]:
        """Empty if there is no such file."""
        full = self.note(path)
        if full not in self._tables:
            self._tables[full] = parse_toml(read_text(full), self.name(full)) if full.is_file() else {}
        return self._tables[full]

    def pyproject(self, folder: Path, *keys: str) -> dict[str, Any]:
        """The table at these keys of the folder's pyproject.toml. Empty if there is none."""
        return table(self.toml(folder / "pyproject.toml"), *keys)

    def name(self, path: str | Path) -> str:
        """As the user would write it."""
        with contextlib.suppress(ValueError):
            return str((self.workdir / path).relative_to(self.workdir))
        return str(path)


def table(document: Any, *keys: str) -> dict[str, Any]:
    """Empty if there is none at these keys."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}
