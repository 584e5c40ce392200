"""Serves a TidemillCluster, whose script runs elsewhere, for as long as that script is heard from."""

from __future__ import annotations

import json
import os
import time
from typing import Any

from .base import Engine
from .console import EngineOutput
from .dask_engine import DaskEngine
from .head import HeadRank
from .scaling import Range
from .settings import OWNER_VARIABLE, Pace, read_number

DEFAULT_ABANDON_AFTER_S = 300.0
POLL_S = 0.1


class _OwnerState:
    def __init__(self, engine: DaskEngine, head: HeadRank) -> None:
        self._engine = engine
        self._head = head
        self.heard_at = time.monotonic()
        self.has_left = False

    def set_range(self, minimum: int, maximum: int, pace: dict[str, float]) -> dict[str, Any]:
        """The script repeats it as a sign of life."""
        self.heard_at = time.monotonic()
        self._engine.range = Range(minimum, maximum, Pace(**{**vars(self._engine.settings.pace), **pace}))
        scheduler = self._engine.scheduler
        return {
            "nodes": self._head.wanted,
            "has_waiting_tasks": bool(scheduler.unrunnable or scheduler.queued),
        }

    def leave(self) -> None:
        self.has_left = True


def serve_owner(engine: Engine, head: HeadRank, console: EngineOutput) -> int:
    """Only certificates, which are public, pass through the job's variables and log."""
    assert isinstance(engine, DaskEngine)
    abandon_after_s = read_number(os.environ, "TIDEMILL_DASK_ABANDON_AFTER_S", DEFAULT_ABANDON_AFTER_S)
    engine.trust(os.environ[OWNER_VARIABLE])
    engine.range = Range(0, 0, engine.settings.pace)
    head.start()
    owner = _OwnerState(engine, head)
    engine.scheduler.handlers.update(tidemill_wish=owner.set_range, tidemill_leave=owner.leave)
    notice: dict[str, Any] = {
        "scheduler_port": engine.scheduler.listeners[-1].get_host_port()[1],
        "dashboard_port": engine.dashboard_port,
        "certificate": engine.certificate,
    }
    os.write(console.stdout, f"{json.dumps(notice)}\n".encode())
    while engine.is_alive() and not owner.has_left:
        if time.monotonic() - owner.heard_at > abandon_after_s:
            console.say(f"the script of this Dask cluster was not heard from for {abandon_after_s:g} s")
            return 1
        time.sleep(POLL_S)
    return 0
