"""Remembers AWS's answers for a while, in memory or on disk."""

from __future__ import annotations

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

from tidemill.common.filesystem import write_atomically
from tidemill.providers.base import ProviderError

T = TypeVar("T")
log = logging.getLogger(__name__)


class MemoryCache:
    """Threads that want the same key share one fetch. Failures are not remembered."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._key_locks: dict[Hashable, threading.Lock] = {}
        self._values: dict[Hashable, tuple[float, Any]] = {}

    def get(self, key: Hashable, max_age_s: float, fetch: Callable[[], T]) -> T:
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            # By the wall clock, which also runs while a laptop sleeps.
            entry = self._values.get(key)
            if entry is None or not 0 <= time.time() - entry[0] < max_age_s:
                value = fetch()
                entry = self._values[key] = time.time(), value
            return cast(T, entry[1])

    def clear(self) -> None:
        self._values = {}


class DiskCache:
    """JSON files in a folder. `scope` keeps apart what different accounts, regions and clouds said."""

    def __init__(self, folder: Path, scope: str) -> None:
        self._folder = folder
        self._scope = scope
        self._lock = threading.Lock()

    def get(self, name: str, max_age_s: float, fetch: Callable[[], T], detail: str = "") -> T:
        """Where the fetch fails, an answer that is too old is better than none."""
        digest = hashlib.sha256(f"{self._scope} {detail}".encode()).hexdigest()[:12]
        path = self._folder / f"{name}-{digest}.json"
        with self._lock:
            try:
                age_s, old = time.time() - path.stat().st_mtime, json.loads(path.read_bytes())
            except (OSError, ValueError):
                age_s, old = 0.0, None
            if old is not None and 0 <= age_s < max_age_s:
                return cast(T, old)
            try:
                value = fetch()
            except ProviderError as error:
                if old is None:
                    raise
                log.warning("Using %s from %.0f hours ago: %s", name, age_s / 3600, error)
                return cast(T, old)
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_atomically(path, json.dumps(value), sync=False)
            except OSError as error:
                log.warning("Could not cache %s: %s", path, error)
            return value
