"""Runs clearml-agent, and lets it leave once it has been idle for long enough.

The decision is made in the agent's own thread, just after the server has said that the queue is empty or
paused. So no task can be taken at that moment, and a server that does not answer never counts as either.
"""

from __future__ import annotations

import importlib
import inspect
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import AGENT_LOG, BUSY, FREE, LEAVING
from .agent_versions import REQUIREMENT, installed_version, is_supported


class IdleExit:
    def __init__(self, folder: Path, max_idle_s: float) -> None:
        self._folder = folder
        self._max_idle_s = max_idle_s
        self._idle_since: float | None = None
        self._state = ""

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
            self._found_no_task()

    def _found_no_task(self) -> None:
        if self._idle_since is None:
            self._idle_since = time.monotonic()
        elif time.monotonic() - self._idle_since >= self._max_idle_s:
            self._leave()
        self.tell(FREE)

    def _leave(self) -> None:
        self.tell(LEAVING)
        raise SystemExit(0)  # on its way out, the agent unregisters

    def tell(self, state: str) -> None:
        """In place and at one length, so that a task that filled the disk cannot make it fail."""
        self._state = state
        descriptor = os.open(self._folder / "state", os.O_WRONLY)
        try:
            os.write(descriptor, f"{state:8}{time.monotonic():20.3f}".encode())
        finally:
            os.close(descriptor)

    def install(self) -> None:
        session = importlib.import_module("clearml_agent.backend_api.session").Session
        worker = importlib.import_module("clearml_agent.commands.worker").Worker
        _wrap(session, "send_request", self._send_request)
        _wrap(worker, "run_tasks_loop", self._run_tasks_loop)
        _wrap(worker, "get_worker_properties", self._get_worker_properties)
        _wrap(worker, "should_be_currently_active", self._should_be_currently_active)
        _wrap(worker, "run_one_task", self._free_afterwards)
        # It would print the extra conf, keys and all, into the job's log.
        _wrap(
            importlib.import_module("clearml_agent.session").Session, "print_configuration", lambda *_: None
        )

    def _send_request(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        reply = call()
        if (arguments["service"], arguments["action"]) == ("queues", "get_next_task"):
            self.polled(reply)
        return reply

    def _run_tasks_loop(self, call: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        # The agent deletes its own file of output as it exits, and with it the reason for a crash.
        sys.stdout = sys.stderr = (self._folder / AGENT_LOG).open("a", buffering=1, errors="replace")
        return self._free_afterwards(call, arguments)

    def _get_worker_properties(self, call: Callable[[], Any], _: dict[str, Any]) -> Any:
        queues, properties = call()
        if not queues:  # it was deleted, and a new one of that name has another id
            self._leave()
        return queues, properties

    def _should_be_currently_active(self, call: Callable[[], Any], _: dict[str, Any]) -> Any:
        if not (is_active := call()):  # the agent then does not ask for a task
            self._found_no_task()
        return is_active

    def _free_afterwards(self, call: Callable[[], Any], _: dict[str, Any]) -> Any:
        try:
            return call()
        finally:
            if self._state == BUSY:
                self.tell(FREE)


def _wrap(owner: type, name: str, wrapper: Callable[[Callable[[], Any], dict[str, Any]], Any]) -> None:
    """`wrapper` is given the original call to make, and its arguments by name."""
    original = getattr(owner, name)
    signature = inspect.signature(original)

    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(lambda: original(*args, **options), signature.bind(*args, **options).arguments)

    setattr(owner, name, wrapped)


def main(folder: Path) -> Any:
    orders = json.loads((folder / "orders.json").read_text())
    cure = f"Tidemill works with {REQUIREMENT}; see that the image and extra_vm_bash_script install no other."
    if not is_supported(version := installed_version()):
        return f"tidemill: this is clearml-agent {version}. {cure}"
    try:
        IdleExit(folder, orders["max_idle_s"]).install()
    except (ImportError, AttributeError) as error:
        return f"tidemill: clearml-agent {version} is not as it was released ({error}). {cure}"
    agent = importlib.import_module("clearml_agent.__main__")
    # The agent works out from these how to run itself for each task.
    sys.argv = [str(agent.__file__), *orders["arguments"]]
    return agent.main()
