"""Stops or replaces a home's controller. Jobs and machines go on meanwhile."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Collection

import psutil

from tidemill.client.local_controller import starting
from tidemill.common.waiting import polls
from tidemill.config.home import Home
from tidemill.config.loader import load_config
from tidemill.config.lock_holder import is_in_background, lock_holder
from tidemill.model.errors import ConflictError, TidemillError

EXIT_TIMEOUT_S = 30.0
MIN_FREE_BYTES = 32 << 20  # for the next controller to bring the store to its own format
_POLL_S = 0.02


def stop_controller(home: Home) -> int | None:
    """Returns the id of the process once it has exited, or None if there was none."""
    process = _find(home)
    if process is None:
        return None
    with contextlib.suppress(psutil.NoSuchProcess):
        process.terminate()
    if not has_exited(process.pid):
        raise TidemillError(
            f"The controller has not exited within {EXIT_TIMEOUT_S:g} s. It may be finishing a `down`; "
            f"if it hangs, `kill -9 {process.pid}` does no harm to jobs."
        )
    return int(process.pid)


def restart_controller(home: Home) -> None:
    """The next one gets this process's environment."""
    with starting.start_lock(home):
        _check_can_replace(home)
        stop_controller(home)
        starting.spawn_controller(home, ())


def replace_controller(home: Home, hidden_variables: Collection[str], is_due: Callable[[], bool]) -> bool:
    """Unasked, so the next one keeps the AWS settings of the last. False if another command was first."""
    if os.environ.get("TIDEMILL_JOB_ID"):
        raise ConflictError("This command runs inside a job. Run `tidemill controller restart` outside it.")
    with starting.start_lock(home):
        if not is_due():
            return False
        if shutil.disk_usage(home.path).free < MIN_FREE_BYTES:
            raise ConflictError(f"The disk of {home.path} is full. Free some space.")
        process = _check_can_replace(home)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        try:
            former = process.environ() if process else os.environ
        except psutil.Error:
            raise ConflictError(
                "Its environment cannot be read. Run `tidemill controller restart`."
            ) from None
        environment |= {name: value for name, value in former.items() if name.startswith("AWS_")}
        stop_controller(home)
        starting.spawn_controller(home, hidden_variables, environment)
        return True


def has_exited(pid: int) -> bool:
    """Waits for that, for a bounded time."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return any(process.status() == psutil.STATUS_ZOMBIE for _ in polls(EXIT_TIMEOUT_S, _POLL_S))
    return True


def _find(home: Home) -> psutil.Process | None:
    process = lock_holder(home)
    if process is None and starting.is_running(home):
        raise ConflictError(
            "The controller runs as another user or in another container. Stop it there; its jobs go on."
        )
    return process


def _check_can_replace(home: Home) -> psutil.Process | None:
    """A controller that works is never given up for one that could not start."""
    process = _find(home)
    if process and starting.is_running(home) and not is_in_background(process):
        raise ConflictError(
            f"Process {process.pid} is a `tidemill serve`, whose options a restart from here would lose. "
            "Restart that command or its service; its jobs go on."
        )
    load_config(home)
    return process
