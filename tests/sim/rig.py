"""A config with a small price list, and replays that are audited by the benchmark's independent checks."""

import json

import pytest

from benchmarks.cost.audit import audit_schedule
from benchmarks.cost.data import Job, read_types
from tidemill.config.loader import load_config_file
from tidemill.sim.driver import Conditions
from tidemill.sim.jobs import TraceJob, spec_of
from tidemill.sim.replay import replay
from tidemill.sim.scenario import Scenario

PRICES = """\
instance_type,arch,cpus,memory_gib,gpus,gpu_model,on_demand_usd,spot_usd
c6a.large,x86_64,2,4,0,,0.08,0.03
c6a.2xlarge,x86_64,8,16,0,,0.32,0.12
c6a.8xlarge,x86_64,32,64,0,,1.28,0.48
m6a.large,x86_64,2,8,0,,0.09,0.035
m6a.2xlarge,x86_64,8,32,0,,0.36,0.14
r6a.large,x86_64,2,16,0,,0.12,0.04
r6a.8xlarge,x86_64,32,256,0,,1.92,0.6
g4dn.2xlarge,x86_64,8,32,1,T4,0.75,0.3
g4dn.12xlarge,x86_64,48,192,4,T4,3.9,1.4
"""
JOBS = [Job(0, 600, 4, 15, 1), Job(5, 60, 2, 1, 0, 2), Job(900, 60, 2, 1, 0)]


class Rig:
    def __init__(self, folder):
        self.folder = folder
        (folder / "prices.csv").write_text(PRICES)
        self.types = read_types(folder / "prices.csv")

    def config(self, name="config.yaml", *, budget=None, pools=None, **settings):
        pool = {"provider": "ec2", "region": "us-east-1", "max_nodes": 1000, "keep_stopped": "0s", **settings}
        config = {"prices": "prices.csv", "pools": {**(pools or {}), "cloud": pool}}
        (self.folder / name).write_text(json.dumps(config | ({"budget": budget} if budget else {})))
        return self.folder / name

    def scenario(self, **settings):
        return Scenario.of(load_config_file(self.config(**settings)))

    def replay(self, jobs, conditions=None, **settings):
        return replay(self.scenario(**settings), rows_of(jobs), conditions or Conditions())

    def audited(self, jobs, *, idle_s=300, restart_s=0, **settings):
        result = self.replay(jobs, Conditions(restart_s=restart_s), **settings)
        summary = result.summary()
        audit = audit_schedule(result.schedule(), jobs, self.types, 45, idle_s, restart_s)
        assert {key: summary[key] for key in audit._fields} == pytest.approx(audit._asdict())
        return result


def rows_of(jobs):
    return [
        TraceJob(
            row, job.submit_s, job.duration_s, spec_of(*job.shape, job.nodes, resumable=bool(job.resumable))
        )
        for row, job in enumerate(jobs)
    ]
