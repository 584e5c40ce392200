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
from contextlib import suppress
from pathlib import Path
from typing import IO

from . import BUSY, LEAVING
from .setup import prepared, secret_words

CHECK_EVERY_S = 0.5
# With no task and no answer from ClearML, a worker waits this long, or its idle time if that is longer.
MAX_OUTAGE_S = 1800.0
MAX_LEAVING_S = 30.0
MAX_LINE_BYTES = 1 << 20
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
            return 0, "the queue is empty, so this worker leaves"
        return 1, problem or f"the {'agent' if state else 'start-up'} ended with code {agent.returncode}"


def _relay(output: IO[bytes], hidden: list[bytes]) -> None:
    while line := output.readline(MAX_LINE_BYTES):
        for word in hidden:
            line = line.replace(word, b"********")
        os.write(1, line)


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
    for name in ("--local", "--cpu-only"):
        parser.add_argument(name, action="store_true")
    return parser.parse_args()


def _work(options: argparse.Namespace, private: Path) -> tuple[int, str]:
    owns_machine = not options.local and os.getuid() == 0
    scratch = os.environ["TIDEMILL_SCRATCH"]
    place = [CLOUD_VENV, "system"] if owns_machine else [f"{scratch}/venv", "user"]
    with prepared(options, private) as env:
        agent = subprocess.Popen(
            ["bash", str(_HERE / "boot.sh"), str(private), str(_HERE.parent), *place],
            env=env,
            cwd="/" if owns_machine else scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        relay = threading.Thread(target=_relay, args=(agent.stdout, secret_words()), daemon=True)
        relay.start()
        ending = _supervise(agent, private / "state", options)
        agent.kill()
        relay.join(CHECK_EVERY_S)
    return ending


def main() -> int:
    options = _options()
    if not options.local and os.getuid():
        _become_root()
    # A stop reaches every process of the job. This one outlasts the agent, to remove the secrets.
    signal.signal(signal.SIGTERM, lambda *_: None)
    private = Path(tempfile.mkdtemp(prefix="tidemill-clearml-"))
    try:
        exit_code, message = _work(options, private)
    finally:
        shutil.rmtree(private, ignore_errors=True)
    print(f"tidemill: {message}", file=sys.stderr, flush=True)
    return exit_code


if __name__ == "__main__":
    os._exit(main())  # the relay may still be reading from something that the extra script left running
