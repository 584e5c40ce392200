"""Runs clearml-agent, and lets it leave once it has been idle for long enough.

The decision is made in the agent's own thread, just after the server has said that the queue is empty.
So no task can be taken at that moment, and a server that does not answer never counts as an empty queue.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from . import BUSY, FREE, LEAVING


class IdleExit:
    def __init__(self, state_file: Path, max_idle_s: float) -> None:
        self._state_file = state_file
        self._max_idle_s = max_idle_s
        self._idle_since: float | None = None

    def polled(self, reply: Any) -> None:
        try:
            entry = reply.json()["data"].get("entry") if reply.ok else None
        except (ValueError, LookupError, TypeError, AttributeError):
            return
        if entry:
            self._idle_since = None
            self.tell(BUSY)
            print(f"tidemill: took the task {entry.get('task')}", file=sys.__stderr__, flush=True)
        elif reply.ok:
            if self._idle_since is None:
                self._idle_since = time.monotonic()
            elif time.monotonic() - self._idle_since >= self._max_idle_s:
                self.tell(LEAVING)
                raise SystemExit(0)  # on its way out, the agent unregisters
            self.tell(FREE)

    def tell(self, state: str) -> None:
        """In place and at one length, so that a task that filled the disk cannot make it fail."""
        descriptor = os.open(self._state_file, os.O_WRONLY)
        try:
            os.write(descriptor, f"{state:8}{time.monotonic():20.3f}".encode())
        finally:
            os.close(descriptor)

    def install(self) -> None:
        session = importlib.import_module("clearml_agent.backend_api.session").Session
        worker = importlib.import_module("clearml_agent.commands.worker").Worker
        send_request, run_one_task = session.send_request, worker.run_one_task

        def watched_request(this: Any, service: str, action: str, *args: Any, **options: Any) -> Any:
            reply = send_request(this, service, action, *args, **options)
            if (service, action) == ("queues", "get_next_task"):
                self.polled(reply)
            return reply

        def watched_task(*args: Any, **options: Any) -> Any:
            try:
                return run_one_task(*args, **options)
            finally:
                self.tell(FREE)

        session.send_request, worker.run_one_task = watched_request, watched_task
        # It would print the extra conf, keys and all, into the job's log.
        importlib.import_module("clearml_agent.session").Session.print_configuration = lambda *_, **__: None


def main(folder: Path) -> Any:
    orders = json.loads((folder / "orders.json").read_text())
    IdleExit(folder / "state", orders["max_idle_s"]).install()
    agent = importlib.import_module("clearml_agent.__main__")
    # The agent works out from these how to run itself for each task.
    sys.argv = [str(agent.__file__), *orders["arguments"]]
    return agent.main()
