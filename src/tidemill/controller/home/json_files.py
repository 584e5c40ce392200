"""Small JSON files in the home that must be readable when the store is not."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from tidemill.common.filesystem import write_atomically
from tidemill.model.errors import StoreError


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        data = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise StoreError(f"Cannot read {path}: {error}. Restore it from a backup.") from error
    if not isinstance(data, dict):
        raise StoreError(f"{path} is damaged. Restore it from a backup.")
    return data


def write_json(path: Path, data: dict[str, Any]) -> None:
    """Whole or not at all, and durable."""
    try:
        write_atomically(path, json.dumps(data, indent=1))
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror}. Check that disk's free space.") from error
