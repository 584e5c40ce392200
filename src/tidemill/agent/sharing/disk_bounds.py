"""How much a node may keep on a shared disk for the sake of later jobs.

Free space is no guide there: the disk is everybody's, and a quota does not show in its figures.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Collection

from tidemill.files.disk import free_and_total_bytes

MAX_UNUSED_BLOB_BYTES = 1 << 30
MAX_UNUSED_BLOB_SHARE = 0.05
MAX_UNUSED_ENVIRONMENTS = 3
KEEP_UNUSED_BUILDS_S = 7 * 86400.0


def age_of_excess_blobs_s(folder: str, in_use: Collection[str]) -> float:
    """Deleting the unused blobs of this age and older brings the rest within the bound."""
    unused = []
    with os.scandir(folder) as items:
        for item in items:
            if item.name not in in_use:
                with contextlib.suppress(FileNotFoundError):
                    unused.append((item.stat().st_mtime, item.stat().st_size))
    left_bytes = min(MAX_UNUSED_BLOB_BYTES, free_and_total_bytes(folder)[1] * MAX_UNUSED_BLOB_SHARE)
    for used_at, size_bytes in sorted(unused, reverse=True):
        left_bytes -= size_bytes
        if left_bytes < 0:
            return time.time() - used_at
    return math.inf
