"""The connection, its transactions, and its errors in plain words."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tidemill.common.filesystem import sync_path
from tidemill.common.formatting import caseless
from tidemill.model.errors import StoreError
from tidemill.store.migrations import migrate

BUSY_TIMEOUT_S = 5.0
_MAX_WAL_BYTES = 16 << 20


class Database:
    """For one thread. With no path it is in memory."""

    def __init__(self, path: Path | None) -> None:
        self._name = str(path or ":memory:")
        with self._translated():
            if path:
                os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            self._connection = sqlite3.connect(self._name, timeout=BUSY_TIMEOUT_S, isolation_level=None)
        try:
            with self._translated():
                [mode] = self._connection.execute("PRAGMA journal_mode = WAL").fetchone()
                self._connection.execute("PRAGMA synchronous = FULL")
                self._connection.execute(f"PRAGMA journal_size_limit = {_MAX_WAL_BYTES}")
                self._connection.create_function("caseless", 1, _caseless, deterministic=True)
                migrate(self._connection, self._name)
        except StoreError:
            self.close()
            raise
        self._log_path = f"{os.path.realpath(self._name)}-wal" if mode == "wal" else ""
        self._syncs_commits = True
        self._owes_sync = bool(self._log_path)  # the last process may have died before its own
        self._has_failed_sync = False

    def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._explained(error) from error

    def column(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        return [row[0] for row in self.rows(sql, parameters)]

    def value(self, sql: str, parameters: Sequence[object] = ()) -> Any:
        """The first column of the first row, or None."""
        found = self.rows(sql, parameters)
        return found[0][0] if found else None

    def write(self, sql: str, parameters: Sequence[object]) -> int:
        """One statement, as a transaction of its own. Returns how many rows it changed."""
        with self.transaction() as db:
            return db.execute(sql, parameters).rowcount

    @contextmanager
    def transaction(self, *, sync: bool = True) -> Iterator[sqlite3.Connection]:
        """Once it has ended, it outlasts a crash. Without `sync`, a power cut may yet erase it."""
        sync = sync or not self._log_path  # only a write-ahead log stays whole without it
        with self._translated():
            if sync != self._syncs_commits:
                self._connection.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                self._syncs_commits = sync
            self._owes_sync |= not sync
            self._connection.execute("BEGIN IMMEDIATE")
            try:
                yield self._connection
                self._connection.execute("COMMIT")
            finally:
                if self._connection.in_transaction:
                    self._connection.execute("ROLLBACK")

    def sync(self) -> None:
        """Makes every transaction so far outlast a power cut."""
        if not self._owes_sync:
            return
        is_retry, self._has_failed_sync = self._has_failed_sync, True
        with self._translated():
            if not is_retry:
                sync_path(self._log_path, data_only=True)  # SQLite has no lock there for a close to drop
            # Linux does not write again what it failed to, so another sync would succeed and prove nothing.
            elif not self.shrink_log():
                raise sqlite3.OperationalError("database is locked")
        self._owes_sync = self._has_failed_sync = False

    def shrink_log(self) -> bool:
        """Gives back the room that a transaction took, even one that failed. False if a reader has it."""
        return not self.value("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> StoreError:
        text = str(error)
        if "full" in text or "No space" in text or "I/O error" in text:
            cure = "Free some space on that disk; nothing that was accepted is lost."
        elif "malformed" in text or "not a database" in text or "no such table" in text:
            cure = (
                "It is damaged. `tidemill down` still ends this home's machines; "
                "then restore a backup, or move the file away to start afresh."
            )
        else:
            cure = "Check the file's permissions, and that no other program holds it."
        return StoreError(f"Cannot use the state in {self._name}: {text}. {cure}")


def _caseless(text: bytes) -> str:
    return caseless(text.decode(errors="replace"))


def storable(text: str) -> str:
    """SQLite refuses the surrogates that stand for bytes outside UTF-8."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
