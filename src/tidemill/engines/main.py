"""The life of one rank: picks its engine and its role, and always stops the engine."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from .base import Engine
from .console import EngineOutput
from .head import HeadRank
from .ray_versions import REQUIREMENT as RAY_REQUIREMENT
from .rendezvous import connect_to_head
from .settings import OWNER_VARIABLE, EngineError, RankSettings, module_folders
from .worker import WorkerRank

EXIT_FAILED = 125
# A worker that cannot start is replaced when it exits, and its successor may do no better.
PAUSE_AFTER_FAILURE_S = 20.0
# The module that shows an engine to be installed, and the package that brings it.
_NEEDS = {"ray": ("ray", RAY_REQUIREMENT), "dask": ("distributed", "dask[distributed]")}


class Rank:
    def __init__(self, name: str, command: Sequence[str]) -> None:
        self._name = name
        self._command = command
        self._env = dict(os.environ)  # as it was before the engine changed it
        self._console = EngineOutput()
        self._engine: Engine | None = None

    def run(self) -> int:
        try:
            settings = RankSettings(self._env)
            os.mkdir(settings.folder, 0o700)
            return self._run_worker(settings) if settings.rank else self._run_head(settings)
        except Exception as error:
            self._console.say(self._explain(error))
            return EXIT_FAILED
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if self._engine:
                self._engine.stop()

    def _run_head(self, settings: RankSettings) -> int:
        engine = self._load(settings)
        head = HeadRank(engine, self._console)
        if self._name == "dask" and OWNER_VARIABLE in self._env:
            from .dask_owner import serve_owner

            return serve_owner(engine, head, self._console)
        head.start()
        return head.run_command(self._command, self._env)

    def _run_worker(self, settings: RankSettings) -> int:
        line = connect_to_head(settings.head_address, settings.token, settings.rank, settings.start_timeout_s)
        try:
            worker = WorkerRank(self._load(settings), line)
            worker.start()
        except Exception as error:
            self._console.say(cause := self._explain(error))
            line.send(cause)
            time.sleep(PAUSE_AFTER_FAILURE_S)
            return EXIT_FAILED
        worker.serve()
        return 0

    def _load(self, settings: RankSettings) -> Engine:
        module, package = _NEEDS[self._name]
        if importlib.util.find_spec(module) is None:
            raise EngineError(
                f"--engine {self._name} needs {self._name.title()} in the job's own Python, and"
                f" {sys.executable} has none. On this machine, run: pip install 'tidemill[{self._name}]'."
                f" For other nodes, add: --setup \"pip install '{package}'\""
            )
        if not settings.is_verbose:
            # What Dask's tasks print comes through its workers' stdout. Ray sends it to the command.
            descriptors = [2] if self._name == "dask" else [1, 2]
            self._console.divert(os.path.join(settings.folder, "engine.log"), descriptors)
        if self._name == "ray":
            from .ray_engine import RayEngine

            self._engine = RayEngine(settings, module_folders(self._command))
        else:
            from .dask_engine import DaskEngine

            self._engine = DaskEngine(settings, module_folders(self._command))
        return self._engine

    def _explain(self, error: Exception) -> str:
        if isinstance(error, EngineError):
            return str(error)
        cause = traceback.format_exception_only(type(error), error)[-1].strip()
        log_tails = self._console.log_tails(self._engine.log_files() if self._engine else [])
        return f"{self._name.title()} failed: {cause}{log_tails}"


def main(name: str, command: Sequence[str]) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        code = Rank(name, command).run()
    except SystemExit:
        code = -signal.SIGTERM
    if code < 0:
        _exit_by_signal(-code)
    # The engines' exit hooks wait for processes that are gone.
    os._exit(code if code >= 0 else 128 - code)


def _exit_by_signal(number: int) -> None:
    """So that the job is reported to have ended as its command did."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
