"""The durable record of every attempt that has not been released.

The file is filled with zeros in advance. Writing a line then needs no free space, and syncing it does not
wait for the file system's own journal, behind whatever the jobs are writing.
"""

from __future__ import annotations

import json
import os
import zlib
from dataclasses import dataclass, field

from tidemill.common.attempt_key import AttemptKey
from tidemill.common.filesystem import sync_data, write_atomically
from tidemill.common.records import from_peer, to_json
from tidemill.protocol.usage import UsageReport

JOURNAL_BYTES = 1 << 20


@dataclass
class AttemptRecord:
    """Holds no argument, variable or secret of the job."""

    mark: int = 0  # carried by its processes
    container: list[str] = field(default_factory=list)  # the engine's command, then the container's name
    checkpoint: str = ""
    checkpoint_problem: str = ""
    result_problem: str = ""
    command_s: float = 0.0
    kept_s: float = 0.0  # how long its folder was kept, once that is over
    outcome: str = ""  # empty until it has ended
    exit_code: int | None = None
    ended_at: float = 0.0
    detail: str = ""
    outputs: str = ""
    stdout_bytes: int = 0
    stderr_bytes: int = 0
    small_logs: str = ""  # both streams as Latin-1, when they are small enough to go with the ending
    usage: str = ""  # the final totals
    usage_report: UsageReport | None = None  # the latest


def _line(key: AttemptKey, record: AttemptRecord | None) -> bytes:
    state = None if record is None else {n: v for n, v in vars(record).items() if v or n == "exit_code"}
    text = to_json([key.job_id, key.attempt, key.rank, state]).encode("ascii")
    return b"%08x %s\n" % (zlib.crc32(text), text)


def read_journal(path: str) -> dict[AttemptKey, AttemptRecord]:
    """Each key's last line counts. A line torn by a power cut is skipped."""
    try:
        with open(path, "rb") as file:
            lines = file.read().split(b"\n")
    except FileNotFoundError:
        return {}
    records: dict[AttemptKey, AttemptRecord] = {}
    for line in lines:
        if line[:9] != b"%08x " % zlib.crc32(line[9:]):
            continue
        job_id, attempt, rank, state = json.loads(line[9:])
        key = AttemptKey(job_id, attempt, rank)
        if state is None:
            records.pop(key, None)
        else:
            records[key] = from_peer(AttemptRecord, state)
    return records


class Journal:
    def __init__(self, path: str) -> None:
        self.records = read_journal(path)
        self._path = path
        self._descriptor = -1
        self._offset = 0
        self._size = 0
        self._needs_sync = False

    def put(self, key: AttemptKey, record: AttemptRecord) -> None:
        """The record is kept in memory even if it cannot be written."""
        self.records[key] = record
        self._needs_sync = True
        self._append(_line(key, record))

    def forget(self, key: AttemptKey) -> None:
        """Needs no sync: an ending that comes back is released again."""
        del self.records[key]
        self._append(_line(key, None))

    def flush(self) -> None:
        """After this the records outlive the agent, though not yet a power cut."""
        if self._needs_sync and self._offset >= self._size:
            self._rewrite()

    def sync(self) -> None:
        if self._needs_sync:
            self.flush()
            sync_data(self._descriptor)
            self._needs_sync = False

    def _append(self, line: bytes) -> None:
        offset, self._offset = self._offset, self._size  # after a failure, the next call rewrites it all
        if offset + len(line) < self._size and os.pwrite(self._descriptor, line, offset) == len(line):
            self._offset = offset + len(line)
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        content = b"".join(_line(key, record) for key, record in self.records.items())
        size = max(JOURNAL_BYTES, 2 * len(content))
        write_atomically(self._path, content.ljust(size, b"\0"))
        descriptor = os.open(self._path, os.O_WRONLY)
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._offset, self._size = descriptor, len(content), size
