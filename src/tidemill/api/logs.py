"""Where a controller's own messages go."""

from __future__ import annotations

import logging
import os
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

MAX_LOG_BYTES = 5 << 20  # and as much again in one older file
# uvicorn says this of a stream that was cut on purpose.
_EXPECTED = "ASGI callable returned without"


class _LogFile(RotatingFileHandler):
    """Takes stdout and stderr along to each new file, so that stray output is kept and bounded too."""

    def __init__(self, file: Path) -> None:
        super().__init__(file, "a", MAX_LOG_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace")
        self._capture_streams()

    def doRollover(self) -> None:
        super().doRollover()
        self._capture_streams()

    def _capture_streams(self) -> None:
        assert self.stream
        for stream in (sys.stdout, sys.stderr):
            os.dup2(self.stream.fileno(), stream.fileno())


def start_logging(file: Path | None) -> None:
    """To stderr, or to `file`."""
    handler = _LogFile(file) if file else logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    # Not the libraries: at their finer levels they print requests, with what those carry.
    level = logging.DEBUG if os.environ.get("TIDEMILL_DEBUG") else logging.INFO
    logging.getLogger("tidemill").setLevel(level)
    logging.getLogger("uvicorn.error").addFilter(lambda record: not str(record.msg).startswith(_EXPECTED))
