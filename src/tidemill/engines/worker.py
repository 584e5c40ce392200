"""A rank above 0: joins the engine, and stays until it is drained or the job ends."""

from __future__ import annotations

import threading
import time

from .base import Engine
from .rendezvous import DRAIN, LEAVE, REST, STAY, Line

POLL_S = 0.2
# The engine's own connections may close a moment before rank 0 says why.
WAIT_FOR_WORD_S = 3.0
# A rank that exited before the job's end is known would be replaced, perhaps by renting a machine.
WAIT_TO_BE_STOPPED_S = 60.0


class Worker:
    def __init__(self, engine: Engine, line: Line) -> None:
        self._engine = engine
        self._line = line
        self._word = STAY
        self._dismissed = threading.Event()

    def start(self) -> None:
        address = self._line.hear()
        if address is None:
            self._dismissed.set()
            return
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._engine.start_worker(address)
        except Exception:
            if not self._is_excused():
                raise

    def serve(self) -> None:
        """Raises RuntimeError if its part of the engine dies."""
        while not self._dismissed.wait(POLL_S):
            if not self._engine.is_alive() and not self._is_excused():
                raise RuntimeError("its processes on this node ended")
        self._engine.stop()
        if self._word != LEAVE:
            time.sleep(WAIT_TO_BE_STOPPED_S)

    def _is_excused(self) -> bool:
        return self._dismissed.wait(WAIT_FOR_WORD_S) or self._word in (DRAIN, REST)

    def _listen(self) -> None:
        while self._word != LEAVE and (word := self._line.hear()):
            self._word = word
        self._dismissed.set()
