"""Submitters' variables, sealed. One copy serves every submission that came with the same ones."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field

from tidemill.store.database import Database


@dataclass(frozen=True)
class SealedVariables:
    fingerprint: str  # keyed, so that it gives no value away
    sealed: bytes = field(repr=False)


def insert(db: sqlite3.Connection, variables: SealedVariables, numbers: Iterable[int]) -> None:
    db.execute("INSERT OR IGNORE INTO variables VALUES (?,?)", [variables.fingerprint, variables.sealed])
    db.executemany("INSERT INTO inherited VALUES (?,?)", [(each, variables.fingerprint) for each in numbers])


def sealed_for(database: Database, number: int) -> bytes | None:
    sealed: bytes | None = database.value(
        "SELECT sealed FROM inherited JOIN variables USING (fingerprint) WHERE number = ?", [number]
    )
    return sealed


def drop_unneeded(db: sqlite3.Connection) -> None:
    """Keeps those of jobs that can still run, as secrets are kept."""
    db.execute(
        "DELETE FROM inherited WHERE (SELECT pruned FROM submissions WHERE number = inherited.number) "
        "OR NOT EXISTS (SELECT 1 FROM jobs WHERE state IN ('queued', 'running', 'failed', 'cancelled') "
        "AND number = inherited.number)"
    )
    db.execute("DELETE FROM variables WHERE fingerprint NOT IN (SELECT fingerprint FROM inherited)")
