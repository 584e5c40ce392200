"""Rank 0: starts the engine, keeps it the right size, and runs the command."""

from __future__ import annotations

import errno
import json
import os
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Sequence

from .base import Engine
from .console import EngineOutput
from .rendezvous import DRAIN, ENGINE_ENDED, LEAVE, STAY, RendezvousServer
from .scaling import Scaler
from .settings import EngineError

JOIN_POLL_S = 0.1
SCALE_EVERY_S = 0.5
# A refused drain has disturbed the node's work for a moment.
DRAIN_AGAIN_AFTER_S = 5.0
EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127


class HeadRank:
    def __init__(self, engine: Engine, console: EngineOutput) -> None:
        self._engine = engine
        self._console = console
        self._settings = engine.settings
        self._rendezvous = RendezvousServer(self._settings.address, self._settings.token)
        self._scaler = Scaler()
        self._asked = self._settings.min_nodes
        self.wanted = 0  # nodes with workers
        self._drain_at = 0.0
        self._is_ending = False

    def start(self) -> None:
        """Returns once the least number of nodes has joined."""
        engine = self._engine
        self._rendezvous.announce(engine.start_head())
        if engine.range.minimum:
            engine.work_on_head()
            self._wait_for_workers(engine.range.minimum)
        threading.Thread(target=self._supervise, daemon=True).start()

    def _wait_for_workers(self, count: int) -> None:
        timeout_s = self._settings.start_timeout_s
        deadline = time.monotonic() + timeout_s
        while (joined := len(self._engine.load().idle_s)) < count:
            if self._rendezvous.failure:
                raise EngineError(self._rendezvous.failure)
            if not self._engine.is_alive():
                raise RuntimeError("it ended while the nodes were joining")
            if time.monotonic() >= deadline:
                raise EngineError(
                    f"only {joined} of {count} nodes joined the engine within {timeout_s:g} s."
                    " See the others' logs with `tidemill logs --rank N`."
                )
            time.sleep(JOIN_POLL_S)

    def run_command(self, command: Sequence[str], env: dict[str, str]) -> int:
        """Returns its exit code, or minus the signal that killed it."""
        console = self._console
        if port := self._engine.dashboard_port:
            console.say(f"for the dashboard, run: tidemill forward {env['TIDEMILL_JOB_ID']} {port}")
        env = {**env, **self._engine.command_variables()}
        try:
            process = subprocess.Popen(command, env=env, stdout=console.stdout, stderr=console.stderr)
        except OSError as error:
            is_missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
            cause = "command not found" if is_missing else f"cannot be run: {error.strerror}"
            console.say(f"{command[0]:.200}: {cause}")
            return EXIT_NOT_FOUND if is_missing else EXIT_CANNOT_RUN

        def on_terminate(*_: object) -> None:
            self._is_ending = True
            # The agent signals every process, and the command must not get a second one. A container's
            # runtime signals only this one.
            if env.get("TIDEMILL_IN_CONTAINER"):
                process.terminate()

        signal.signal(signal.SIGTERM, on_terminate)
        code = process.wait()
        if code and not self._is_ending and not self._engine.is_alive():
            console.say(f"the engine ended before the command.{console.log_tails(self._engine.log_files())}")
        self._is_ending = True
        return code

    def _supervise(self) -> None:
        while not self._is_ending and self._engine.is_alive():
            try:
                self._resize()
            except Exception:  # an engine under load may miss a question; the next one follows
                traceback.print_exc()
            time.sleep(SCALE_EVERY_S)
        self._rendezvous.announce(ENGINE_ENDED)
        self._ask_for(self._settings.min_nodes)

    def _resize(self) -> None:
        engine, now = self._engine, time.monotonic()
        wanted, to_remove = self._scaler.decide(engine.load(), engine.range, now)
        self.wanted = wanted
        self._ask_for(max(1, wanted))  # before anyone leaves, who would else be replaced
        if wanted:
            engine.work_on_head()
        if not to_remove or now < self._drain_at:
            return
        for rank in to_remove:
            self._rendezvous.tell(rank, DRAIN)
        gone: list[int] = []
        try:
            gone = engine.drain(to_remove)
        finally:
            for rank in to_remove:
                self._rendezvous.tell(rank, LEAVE if rank in gone else STAY)
            if len(gone) < len(to_remove):
                self._drain_at = time.monotonic() + DRAIN_AGAIN_AFTER_S

    def _ask_for(self, ranks: int) -> None:
        if ranks != self._asked:
            path = self._settings.control_file
            with open(f"{path}.new", "w") as file:
                json.dump({"ranks": ranks}, file)
            os.replace(file.name, path)
            self._asked = ranks
