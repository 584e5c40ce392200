"""The worker's job: starts the agent, and ends when it does, or when it is of no use any more.

It needs neither the autoscaler nor the controller. Once it has ended, the node's lease runs out.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import AGENT_LOG, BUSY, LEAVING, LEFT_CODE
from .agent_versions import REQUIREMENT
from .setup import prepared, secret_words

CHECK_EVERY_S = 0.5
# With no task and no answer from ClearML, a worker waits this long, or its idle time if that is longer.
MAX_OUTAGE_S = 1800.0
MAX_LEAVING_S = 30.0
MAX_LINE_BYTES = 1 << 20
CRASH_LINES = 60
MAX_CAUSE_BYTES = 400
CLOUD_VENV = "/clearml_agent_venv"  # where extra scripts expect it
_HERE = Path(__file__).resolve().parent


def overdue(state: str, unchanged_s: float, max_spin_up_s: float, max_idle_s: float) -> str:
    """Why a worker should be ended, which last reported `state`; or nothing."""
    if not state:
        is_late = unchanged_s > max_spin_up_s
        return "the agent did not reach its queue within max_spin_up_time_min" if is_late else ""
    if state == LEAVING:
        return "the agent could not unregister" if unchanged_s > MAX_LEAVING_S else ""
    if state != BUSY and unchanged_s > max(MAX_OUTAGE_S, max_idle_s):
        return f"the agent has had no task, and no answer from its queue, for {unchanged_s / 60:.0f} minutes"
    return ""


def _supervise(
    agent: subprocess.Popen[bytes], state_file: Path, options: argparse.Namespace
) -> tuple[int, str]:
    """Returns the job's exit code and a message for its log. The node then ends whatever is left running."""
    report, reported_at = "", time.monotonic()
    while True:
        with suppress(subprocess.TimeoutExpired):
            agent.wait(CHECK_EVERY_S)
        if (latest := state_file.read_text()) != report:
            report, reported_at = latest, time.monotonic()
        state = report.partition(" ")[0]
        problem = overdue(state, time.monotonic() - reported_at, options.max_spin_up, options.max_idle)
        if agent.returncode is None and not problem:
            continue
        if state == LEAVING:
            return 0, f"the queue has no task for this worker, so it leaves {LEFT_CODE}"
        return 1, problem or f"the {'agent' if state else 'start-up'} {_ending(agent.returncode)}"


def _ending(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"


class _Relay:
    """Copies output to the job's log, without the keys."""

    def __init__(self) -> None:
        self._hidden = secret_words()
        self.last_line = b""

    def copy(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            for word in self._hidden:
                line = line.replace(word, b"********")
            os.write(1, line)
            self.last_line = line.strip() or self.last_line

    def copy_end_of(self, path: Path) -> None:
        with suppress(FileNotFoundError), path.open("rb") as file:
            self.copy(deque(file, CRASH_LINES))


def _become_root() -> None:
    """ClearML's workers run as root, and extra scripts and Docker count on it."""
    try:
        may = subprocess.run(["sudo", "-n", "-E", "true"], capture_output=True).returncode == 0
    except OSError:
        may = False
    if not may:
        print("tidemill: this user may not sudo, so the worker does not run as root", file=sys.stderr)
        return
    # The secrets stay in the environment, which only its owner can read.
    path = f"PATH={os.environ['PATH']}:/usr/local/sbin:/usr/sbin:/sbin"
    again = [sys.executable, "-B", "-m", _HERE.name, *sys.argv[1:]]
    os.execvp("sudo", ["sudo", "-n", "-E", "-H", "env", path, *again])


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    for name in ("--queue", "--id-prefix"):
        parser.add_argument(name, required=True)
    for name in ("--max-idle", "--max-spin-up"):
        parser.add_argument(name, type=float, required=True)
    parser.add_argument("--linger", type=float, default=0.0)
    for name in ("--local", "--cpu-only"):
        parser.add_argument(name, action="store_true")
    return parser.parse_args()


def _work(options: argparse.Namespace, private: Path) -> tuple[int, str]:
    owns_machine = not options.local and os.getuid() == 0
    scratch = os.environ["TIDEMILL_SCRATCH"]
    place = [CLOUD_VENV, "system"] if owns_machine else [f"{scratch}/venv", "user"]
    with prepared(options, private) as env:
        agent = subprocess.Popen(
            ["bash", str(_HERE / "boot.sh"), str(private), str(_HERE.parent), *place, REQUIREMENT],
            env=env,
            cwd="/" if owns_machine else scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert agent.stdout
        relay, lines = _Relay(), iter(partial(agent.stdout.readline, MAX_LINE_BYTES), b"")
        copying = threading.Thread(target=relay.copy, args=(lines,), daemon=True)
        copying.start()
        exit_code, message = _supervise(agent, private / "state", options)
        agent.kill()
        copying.join(CHECK_EVERY_S)
    if exit_code:
        relay.copy_end_of(private / AGENT_LOG)
        if cause := relay.last_line.removeprefix(b"tidemill: ")[:MAX_CAUSE_BYTES]:
            message += f". Its last output: {cause.decode(errors='replace')}"
    return exit_code, message


def main() -> int:
    options = _options()
    if not options.local and os.getuid():
        _become_root()
    # A stop reaches every process of the job. This one outlasts the agent, to remove the secrets.
    is_stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: is_stopped.set())
    private = Path(tempfile.mkdtemp(prefix="tidemill-clearml-"))
    try:
        exit_code, message = _work(options, private)
    finally:
        shutil.rmtree(private, ignore_errors=True)
    print(f"tidemill: {message}", file=sys.stderr, flush=True)
    if not exit_code:
        is_stopped.wait(options.linger)  # a subclass's spin_down_worker expects to find the machine running
    return exit_code


if __name__ == "__main__":
    os._exit(main())  # the relay may still be reading from something that the extra script left running
