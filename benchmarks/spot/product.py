"""Replays jobs in a market of one instance type, as `tidemill simulate` does, and audits the result."""

import csv
import json
import math

from benchmarks.cost.audit import AuditError
from benchmarks.spot.audit import Job, audit
from benchmarks.spot.generated import ON_DEMAND_USD
from tidemill.config.loader import load_config_file
from tidemill.sim.driver import Conditions
from tidemill.sim.replay import replay
from tidemill.sim.scenario import Scenario
from tidemill.sim.spot_market import read_spot_market
from tidemill.sim.traces import read_trace

TYPE = "p3.2xlarge"


def write_files(folder, jobs, market, zones=None, budget=None, **settings):
    """Returns the paths of the trace, the market and the config."""
    zones = zones or sorted({zone for _, zone, _ in market})
    pool = {"provider": "ec2", "regions": sorted({zone[:-1] for zone in zones}), "zones": zones}
    pool |= {"instance_types": [TYPE], "market": "spot-first", "boot_timeout": "30m", **settings}
    config = {"prices": "prices.csv", "pools": {"cloud": pool}} | ({"budget": budget} if budget else {})
    (folder / "config.yaml").write_text(json.dumps(config))
    for name, rows in {
        "prices.csv": [
            ("instance_type", "arch", "cpus", "memory_gib", "gpus", "gpu_model", "on_demand_usd", "spot_usd"),
            (TYPE, "x86_64", 8, 61, 1, "V100", ON_DEMAND_USD, 0.918),
        ],
        "trace.csv": [Job._fields, *jobs],
        "market.csv": [("at_s", "zone", "spot_usd", "instance_type"), *((*row, TYPE) for row in market)],
    }.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    return folder / "trace.csv", folder / "market.csv", folder / "config.yaml"


def simulate(folder, jobs, market, boot_s, restart_s=0, **settings):
    """Returns the audit's bill, and the schedule."""
    trace, market_path, config = write_files(folder, jobs, market, **settings)
    scenario = Scenario.of(load_config_file(config), market=read_spot_market(market_path))
    result = replay(scenario, read_trace(trace).jobs, Conditions(boot_s, restart_s=restart_s))
    summary, schedule = result.summary(), result.schedule()
    bill = audit(schedule, jobs, market, ON_DEMAND_USD, boot_s, restart_s)
    same_usd = all(
        math.isclose(summary[x], getattr(bill, x), abs_tol=1e-6) for x in ("cost_usd", "transfer_usd")
    )
    if not same_usd or summary["late"] != bill.late:
        raise AuditError(f"Tidemill reports {summary}, and its schedule gives {bill}")
    return bill, schedule
