"""Hands a command to an engine's runner, and reads how many ranks the runner asks for."""

from __future__ import annotations

import json
import os
from importlib import resources

from tidemill.agent.layout import Layout
from tidemill.common.filesystem import write_atomically

MAX_CONTROL_BYTES = 4096


def unpack_runner(layout: Layout) -> str:
    """The job's own python cannot be relied on to run it from the agent's archive."""
    runner = f"{layout.engines}/runner.py"
    if not os.path.exists(runner):
        os.makedirs(layout.engines, exist_ok=True)
        files = [f for f in resources.files("tidemill.engines").iterdir() if f.is_file()]
        for source in sorted(files, key=lambda file: file.name == "runner.py"):
            write_atomically(f"{layout.engines}/{source.name}", source.read_bytes(), mode=0o644, sync=False)
    return runner


def read_ranks_wanted(path: str) -> int | None:
    """None while the file is missing, half written or senseless."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            ranks = json.loads(file.read(MAX_CONTROL_BYTES))["ranks"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return ranks if type(ranks) is int and ranks >= 0 else None
