"""A rank above 0: joins the engine, and stays until it is drained or the job ends."""

from __future__ import annotations

import threading
import time

from .base import Engine
from .rendezvous import DRAIN, ENGINE_ENDED, LEAVE, STAY, LineSocket

POLL_S = 0.2
# The engine's own connections may close a moment before rank 0 says why.
WAIT_FOR_ORDER_S = 3.0
# A rank that exited before the job's end is known would be replaced, perhaps by renting a machine.
WAIT_TO_BE_STOPPED_S = 60.0


class WorkerRank:
    def __init__(self, engine: Engine, connection: LineSocket) -> None:
        self._engine = engine
        self._connection = connection
        self._order = STAY
        self._disconnected = threading.Event()

    def start(self) -> None:
        address = self._connection.receive()
        if address is None:
            self._disconnected.set()
            return
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._engine.start_worker(address)
        except Exception:
            if not self._is_exit_expected():
                raise

    def serve(self) -> None:
        """Raises RuntimeError if its part of the engine dies."""
        while not self._disconnected.wait(POLL_S):
            if not self._engine.is_alive() and not self._is_exit_expected():
                raise RuntimeError("its processes on this node ended")
        self._engine.stop()
        if self._order != LEAVE:
            time.sleep(WAIT_TO_BE_STOPPED_S)

    def _is_exit_expected(self) -> bool:
        return self._disconnected.wait(WAIT_FOR_ORDER_S) or self._order in (DRAIN, ENGINE_ENDED)

    def _listen(self) -> None:
        while self._order != LEAVE and (order := self._connection.receive()):
            self._order = order
        self._disconnected.set()
