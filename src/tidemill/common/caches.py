"""Small JSON files that spare slow work. Losing one costs time, never data."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from tidemill.common.filesystem import write_atomically

CACHE_FOLDER = "memos"  # in the home


def home_from_env() -> Path:
    return Path(os.path.expanduser(os.environ.get("TIDEMILL_HOME") or "~/.tidemill"))


def load_cache(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        rows = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return rows if isinstance(rows, dict) else {}


def save_cache(path: Path, rows: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(rows, separators=(",", ":")), sync=False)
