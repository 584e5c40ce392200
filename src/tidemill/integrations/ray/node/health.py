"""Tells whether the head's autoscaler works. `ray start` succeeds either way."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from tidemill.common.waiting import polls
from tidemill.integrations.ray.node import NodeError

HEALTHY = "ok"
FIRST_REPORT_TIMEOUT_S = 180
PROBLEM_LASTS_S = 10  # it tries again every 5 s
SHOWN_LOG_LINES = 15
LOGS = "/tmp/ray/session_latest/logs"


def report_file(pid: int) -> Path:
    """Where the provider in that process says how its last call to EC2 went."""
    return Path(f"/tmp/tidemill-ray-{pid}.report")


def wait_for_autoscaler() -> None:
    problem, first_seen_at = f"its autoscaler did not reach EC2 in {FIRST_REPORT_TIMEOUT_S} s.", None
    for _ in polls(FIRST_REPORT_TIMEOUT_S, 0.2):
        monitors = _monitors()
        scaling = [pid for pid, words in monitors.items() if "--autoscaling-config" in words]
        if monitors and not scaling:
            problem = (
                "Ray has no autoscaler. Give `ray start` --autoscaling-config=~/ray_bootstrap_config.yaml."
            )
            break
        if not scaling:
            problem = f"Ray's autoscaler is not running.{_log_tail()}"
            break
        with contextlib.suppress(FileNotFoundError):
            problem = report_file(scaling[0]).read_text()
            if problem == HEALTHY:
                return
            first_seen_at = first_seen_at or time.monotonic()
            if time.monotonic() - first_seen_at > PROBLEM_LASTS_S:
                break
    raise NodeError(
        f"this head cannot scale: {problem}\n"
        "The head is running, and billed. Correct that and run `ray up` again, or run `ray down`."
    )


def _monitors() -> dict[int, str]:
    """The command line of each of Ray's autoscaler processes."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = path.read_text(errors="replace").split("\0")
            if any("/autoscaler/" in word and word.endswith("/monitor.py") for word in words):
                found[int(path.parent.name)] = " ".join(words)
    return found


def _log_tail() -> str:
    for name in ("monitor.err", "monitor.log"):
        with contextlib.suppress(OSError):
            if lines := Path(LOGS, name).read_text(errors="replace").splitlines():
                return "\n".join([f" The end of {LOGS}/{name}:", *lines[-SHOWN_LOG_LINES:]])
    return " Check head_start_ray_commands, and monitor.err among Ray's logs."
