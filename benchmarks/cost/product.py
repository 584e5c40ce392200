"""Runs Tidemill's own commands on a list of jobs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.cost.data import BOOT_S, IDLE_S, RESTART_S, Job, Type, write_jobs

_RSS_UNITS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


class Tidemill:
    """A home in `folder` with one on-demand pool of these types, with no cap that binds."""

    def __init__(self, folder: Path, prices: Path, types: list[Type]) -> None:
        folder.mkdir(mode=0o700)
        self._folder, self._trace = folder, folder / "trace.csv"
        families = {kind.name.split(".")[0] for kind in types}
        names = [kind.name for kind in types] if len(families) < 20 else ["*"]
        pool = {"provider": "ec2", "region": "us-east-1", "instance_types": names, "max_nodes": 100_000}
        pool |= {"idle_timeout": f"{IDLE_S:g}s", "keep_stopped": "0s"}
        (folder / "config.yaml").write_text(
            json.dumps({"prices": str(prices.resolve()), "pools": {"ec2": pool}})
        )

    def plan(self, jobs: list[Job]) -> dict:
        write_jobs(self._trace, jobs)
        return self._run("plan", "--trace", self._trace)[0]

    def simulate(self, jobs: list[Job]) -> tuple[dict, dict, float, float]:
        """Returns the summary, the schedule, and the command's CPU seconds and peak MiB."""
        write_jobs(self._trace, jobs)
        path = self._folder / "schedule.json"
        times = "--boot", f"{BOOT_S:g}s", "--restart", f"{RESTART_S:g}s"
        summary, usage = self._run("simulate", self._trace, *times, "--schedule", path)
        cpu_s = usage.ru_utime + usage.ru_stime
        return summary, json.loads(path.read_text()), cpu_s, usage.ru_maxrss / _RSS_UNITS_PER_MIB

    def planning_cpu_s(self, jobs: list[Job]) -> float:
        """What `plan` reports as total_s, but in CPU time, as Ray is measured."""
        import tidemill.planner.packing.sampling  # noqa: F401
        from tidemill.config.loader import load_config_file
        from tidemill.sim.plan import plan_now
        from tidemill.sim.scenario import Scenario
        from tidemill.sim.traces import read_trace

        write_jobs(self._trace, jobs)
        scenario, rows = (
            Scenario.of(load_config_file(self._folder / "config.yaml")),
            read_trace(self._trace).jobs,
        )
        began = time.process_time()
        unplaced = plan_now(scenario, rows).unplaced
        if unplaced:
            raise RuntimeError(f"Tidemill left {len(unplaced)} jobs without a node")
        return time.process_time() - began

    def _run(self, *args):
        command = [sys.executable, "-m", "tidemill", *map(str, args), "--json"]
        env = {**os.environ, "TIDEMILL_HOME": str(self._folder)}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"tidemill {args[0]} failed")
        return json.loads(output), usage
