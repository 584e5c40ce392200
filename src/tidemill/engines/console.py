"""Keeps the engine's chatter out of the job's log, and at hand for when the engine fails."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

TAIL_BYTES = 3000


class EngineOutput:
    def __init__(self) -> None:
        # The job's own streams.
        self.stdout, self.stderr = os.dup(1), os.dup(2)
        self._log_files: list[str] = []

    def divert(self, path: str, descriptors: Sequence[int]) -> None:
        """For this process, and all that the engine starts."""
        self._log_files = [path]
        with open(path, "ab") as log:
            for descriptor in descriptors:
                os.dup2(log.fileno(), descriptor)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self.stderr, f"tidemill: {text}\n".encode(errors="replace"))

    def log_tails(self, more_files: Sequence[str]) -> str:
        tails = [(path, _tail(path)) for path in [*self._log_files, *more_files]]
        return "".join(f"\nThe end of {os.path.basename(path)}:\n{text}" for path, text in tails if text)


def _tail(path: str) -> str:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
            return file.read(TAIL_BYTES).decode(errors="replace").strip()
    except OSError:
        return ""
