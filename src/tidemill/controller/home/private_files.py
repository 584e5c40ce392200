"""Small JSON files in the home that must be readable when the store is not."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from tidemill.files.blobs import sync_path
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
    draft = path.with_name(f"{path.name}.new")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(data, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        sync_path(path.parent)
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror}. Check that disk's free space.") from error
