import os
import shutil
import sqlite3

import pytest

from tidemill.model.errors import StoreError
from tidemill.store.database import Database

NORMAL, FULL = 1, 2


@pytest.fixture
def synced(monkeypatch):
    inodes = []
    for name in {"fsync", "fdatasync"} & set(dir(os)):
        monkeypatch.setattr(os, name, lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    return inodes


def level_in_a_transaction(database, **options):
    with database.transaction(**options) as db:
        db.execute("INSERT INTO drains VALUES (hex(randomblob(8)), 'ada')")
        return db.execute("PRAGMA synchronous").fetchone()[0]


def test_only_a_transaction_that_asks_for_it_goes_unsynced(tmp_path):
    database = Database(tmp_path / "state.db")
    levels = [level_in_a_transaction(database, **options) for options in ({}, {"sync": False}, {})]
    assert levels == [FULL, NORMAL, FULL]


def test_the_log_is_synced_once_for_an_earlier_process_and_once_for_each_group(tmp_path, synced):
    (tmp_path / "state.db").symlink_to("elsewhere.db")  # SQLite keeps the log beside the real file
    database = Database(tmp_path / "state.db")
    log = (tmp_path / "elsewhere.db-wal").stat().st_ino
    database.sync()
    level_in_a_transaction(database)
    database.sync()
    assert synced == [log]
    for _ in range(3):
        level_in_a_transaction(database, sync=False)
    database.sync()
    database.sync()
    assert synced == [log, log]


def test_after_a_failed_sync_the_log_is_not_trusted_but_written_to_the_database(tmp_path):
    database, log = Database(tmp_path / "state.db"), tmp_path / "state.db-wal"
    database.rows("PRAGMA busy_timeout = 0")
    reader = sqlite3.connect(tmp_path / "state.db")
    reader.executescript("BEGIN; SELECT * FROM drains")
    level_in_a_transaction(database, sync=False)
    log.rename(tmp_path / "away")
    with pytest.raises(StoreError, match="Cannot use the state"):
        database.sync()
    (tmp_path / "away").rename(log)
    with pytest.raises(StoreError, match="locked"):
        database.sync()
    reader.close()
    database.sync()
    shutil.copy(tmp_path / "state.db", tmp_path / "without-log.db")
    assert Database(tmp_path / "without-log.db").column("SELECT user FROM drains") == ["ada"]
