"""What `tidemill doctor` reports."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

OK, WARNING, ERROR = "ok", "warning", "error"

Results = Iterator[tuple[str, str]]  # a status and a message each


@dataclass(frozen=True)
class Finding:
    pool: str
    check: str
    status: str
    message: str  # unless all is well, with the cure
