"""What a script's user reads while it runs."""

from __future__ import annotations

import codecs
import sys
import time
from typing import TextIO

from tidemill.common.formatting import describe_bytes

NOTE_TRANSFER_EVERY_S = 10.0


def report(subject: str, text: str) -> None:
    """Tidemill's own progress."""
    if text:
        _write(sys.stderr, f"tidemill: {subject}: {text}\n")


class TransferNotes:
    """Says now and then how much a long transfer has moved, and how fast. Its total is not known."""

    def __init__(self, subject: str, what: str) -> None:
        self._subject, self._what = subject, what
        self._moved_bytes = self._noted_bytes = 0
        self._noted_at = time.monotonic()

    def count(self, size_bytes: int) -> None:
        self._moved_bytes += size_bytes
        if (passed_s := time.monotonic() - self._noted_at) > NOTE_TRANSFER_EVERY_S:
            rate = describe_bytes(int((self._moved_bytes - self._noted_bytes) / passed_s))
            report(self._subject, f"{self._what}: {describe_bytes(self._moved_bytes)} so far, at {rate}/s")
            self._noted_bytes, self._noted_at = self._moved_bytes, time.monotonic()


class Named:
    """A run, a job or a task."""

    name: str

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def log(self, message: object, *args: object) -> None:
        text = str(message) % args if args else message
        _write(sys.stdout, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {self.name}: {text}\n")


class OutputPrinter:
    """Prints bytes as they come, also where a piece ends within a character."""

    def __init__(self, *, to_stderr: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._to_stderr = to_stderr

    def print(self, data: bytes) -> None:
        _write(sys.stderr if self._to_stderr else sys.stdout, self._decoder.decode(data))


def _write(file: TextIO, text: str) -> None:
    try:
        file.write(text)
    except UnicodeEncodeError:
        file.write(text.encode("ascii", "backslashreplace").decode())
    file.flush()
