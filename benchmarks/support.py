"""What the benchmarks share: a throwaway home, timing, and the printing of ratios."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tidemill import Client

MIB = 1 << 20
TIDEMILL = str(Path(sys.executable).with_name("tidemill"))


class Bench:
    """A home with one local node, and a folder to work in."""

    def __init__(self, root, cpus):
        self.home, self.work = root / "home", root / "work"
        self.home.mkdir(mode=0o700)
        self.work.mkdir()
        pool = f"{{provider: local, cpus: {cpus}, memory: {cpus}GiB, max_nodes: 1}}"
        (self.home / "config.yaml").write_text(f"pools:\n  here: {pool}\n")
        self.env = {**os.environ, "TIDEMILL_HOME": str(self.home), "TIDEMILL_URL": ""}
        self.client = Client(self.home)

    def start(self, *args, **settings):
        return subprocess.Popen([TIDEMILL, *map(str, args)], cwd=self.work, env=self.env, **settings)

    def cli(self, *args):
        """Runs a command that must succeed, and returns its stdout."""
        process = self.start(*args, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        stdout, stderr = process.communicate()
        if process.returncode:
            raise RuntimeError(f"tidemill {args} exited {process.returncode}: {stderr}")
        return stdout.strip()

    def controller(self):
        return psutil.Process(self.client.status().pid)


@contextlib.contextmanager
def bench(cpus=2):
    with tempfile.TemporaryDirectory(prefix="tidemill-bench-") as root:
        place = Bench(Path(root), cpus)
        try:
            yield place
        finally:
            place.cli("down", "--yes")


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def medians(actions, rounds):
    """The median seconds of each action. They take turns, so that a change in load meets all alike."""
    times = [[seconds(action) for action in actions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def cpu_s(process, *, children=False):
    """`children` adds those that have ended."""
    times = process.cpu_times()
    return times.user + times.system + children * (times.children_user + times.children_system)


def rss_mib(process):
    return process.memory_info().rss / MIB


class Report:
    """Prints each figure beside its target. `finish` exits 1 if any was missed."""

    def __init__(self):
        self._missed = False

    def figure(self, what, value, unit, at_most=None):
        verdict = ""
        if at_most is not None:
            self._missed |= value > at_most
            verdict = f"target {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
        print(f"{what:<58}{value:>10.3f} {unit:<5}{verdict}".rstrip(), flush=True)

    def finish(self):
        sys.exit(int(self._missed))


def agent_of(place):
    """The daemon of the home's one local node."""
    [lock] = place.home.glob("local/*/agent.lock")
    return psutil.Process(int(lock.read_text()))
