"""Loads botocore's descriptions of AWS's APIs, in little memory."""

from __future__ import annotations

import gzip
import json
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

from botocore.loaders import JSONFileLoader, Loader

# Sessions and their shared loader are not safe to use from two threads. Clients are.
session_lock = threading.RLock()


@cache
def shared_loader() -> Loader:
    """EC2's description is large, so all regions and all renewals of credentials share one copy."""
    return Loader(file_loader=_UndocumentedFiles())


class _UndocumentedFiles(JSONFileLoader):
    def load_file(self, file_path: str) -> Any:
        packed = Path(f"{file_path}.json.gz")
        if not (packed.name.startswith("service-2.") and packed.is_file()):
            return super().load_file(file_path)
        with gzip.open(packed, "rt", encoding="utf-8") as file:
            return json.load(file, object_hook=_without_documentation)


def _without_documentation(entry: dict[str, Any]) -> dict[str, Any]:
    for parameter in entry.get("clientContextParams", {}).values():
        parameter["documentation"] = ""  # botocore demands it here
    return {
        key: sys.intern(value) if isinstance(value, str) else value
        for key, value in entry.items()
        if not (key == "documentation" and isinstance(value, str))
    }
