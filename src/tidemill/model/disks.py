"""Work that waits for room on a disk."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class DiskWaitKind(Enum):
    START = "start"  # for room on its node
    PROGRESS = "progress"  # it runs, and its log or checkpoint waits for room in the home
    RESULTS = "results"  # it has ended, and its results wait for room in the home


class DiskWait(NamedTuple):
    what: DiskWaitKind
    size_bytes: int
    since: float
