"""Counts this process's calls to the cloud. Light to import, for the metrics page."""

from __future__ import annotations

import threading
from collections import Counter

_lock = threading.Lock()
_made: Counter[str] = Counter()
_failed: Counter[tuple[str, str]] = Counter()


def count_call(action: str) -> None:
    with _lock:
        _made[action] += 1


def count_error(action: str, code: str) -> None:
    with _lock:
        _failed[action, code] += 1


def made() -> dict[str, int]:
    """Calls by action, such as RunInstances; failed ones included."""
    with _lock:
        return dict(_made)


def failed() -> dict[tuple[str, str], int]:
    """Failed calls by action and error code."""
    with _lock:
        return dict(_failed)
