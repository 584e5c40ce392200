"""Tidemill's cost beside Ray's scheduler, two simple policies and the lower bound, and its planning speed."""

import argparse
import math
import tempfile
from pathlib import Path
from random import Random

from benchmarks.cost import chart
from benchmarks.cost.audit import AuditError, audit_plan, audit_schedule
from benchmarks.cost.bound import lower_bound_usd
from benchmarks.cost.data import (
    BOOT_S,
    IDLE_S,
    RESTART_S,
    burst_of,
    holdable,
    read_jobs,
    read_types,
    resumable,
)
from benchmarks.cost.product import Tidemill
from benchmarks.cost.ray_scheduler import ray_plan
from benchmarks.cost.simple import simple_plan, simple_schedule
from benchmarks.cost.workloads import WORKLOADS, all_different

PARTS = ("burst", "replay", "resumable", "speed")
TRACES = {"Philly": "philly-2017.csv", "MetaCentrum": "metacentrum-2013.csv"}
SIMPLE = {"one job a node": False, "first fit": True}
SEEDED_JOBS = 5000


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with prices-us-east-1.csv and traces/")
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part; repeats")
    parser.add_argument("--seed", type=int, default=100, help="of the made-up workloads")
    parser.add_argument("--chart", type=Path, metavar="OUT.svg")
    args = parser.parse_args()
    prices, parts = args.data / "prices-us-east-1.csv", args.only or PARTS
    for path in (prices, *(args.data / "traces" / name for name in TRACES.values())):
        if not path.is_file():
            parser.error(
                f"{path} is missing; docs/internals/cost-benchmark.md says where the data comes from"
            )
    types = read_types(prices)
    workloads = {name: read_jobs(args.data / "traces" / file, types) for name, file in TRACES.items()}
    workloads |= {name: holdable(make(args.seed, SEEDED_JOBS), types) for name, make in WORKLOADS.items()}
    rows = {}
    with tempfile.TemporaryDirectory(prefix="tidemill-cost-") as folder:
        tidemill = Tidemill(Path(folder, "few"), prices, types)
        print_row("cost / bound", *chart.COLOURS, "")
        measures = {"burst": measure_burst, "replay": measure_replay, "resumable": measure_moves}
        for part, measure in measures.items():
            for name, jobs in workloads.items() if part in parts else ():
                ratios, remark = measure(tidemill, name, jobs, types)
                if part != "resumable":  # the chart compares policies, and no other moves jobs
                    rows[f"{part}, {name}"] = ratios
                cells = (f"{ratios[policy]:.3f}" if policy in ratios else "" for policy in chart.COLOURS)
                print_row(f"{part}, {name}", *cells, remark)
        if "speed" in parts:
            measure_scaling(
                Tidemill(Path(folder, "all"), prices, read_types(prices, ())), workloads, args.seed
            )
    if args.chart and rows:
        args.chart.write_text(chart.draw(rows))


def measure_burst(tidemill, workload, jobs, types):
    jobs = burst_of(jobs)
    costs, plan, cpu_s = {}, tidemill.plan(jobs), tidemill.planning_cpu_s(jobs)
    remark = f"{len({job.shape for job in jobs})} shapes, {cpu_s:.2f} s"
    if workload in TRACES:
        costs["Ray"], ray_s = ray_plan(jobs, types)
        remark += f", {cpu_s / ray_s:.2f} of Ray's {ray_s:.1f} s"
    for name, share in SIMPLE.items():
        costs[name] = audit_plan(simple_plan(jobs, types, share=share), jobs, types)
    costs["Tidemill"] = audit_plan(plan, jobs, types)
    require_same(plan["hourly_usd"], costs["Tidemill"])
    return ratios_to_bound(costs, jobs, types), remark


def measure_replay(tidemill, _, jobs, types):
    costs = {}
    for name, share in SIMPLE.items():
        schedule = simple_schedule(jobs, types, share=share)
        costs[name] = audit_schedule(schedule, jobs, types, BOOT_S, IDLE_S).cost_usd
    audited, speed = audited_replay(tidemill, jobs, types)
    costs["Tidemill"] = audited.cost_usd
    return ratios_to_bound(costs, jobs, types), f"mean wait {audited.mean_wait_s:.0f} s; {speed}"


def measure_moves(tidemill, _, jobs, types):
    audited, speed = audited_replay(tidemill, resumable(jobs), types)
    remark = f"mean delay {audited.mean_delay_s:.0f} s, {audited.moves / len(jobs):.2f} moves a job; {speed}"
    return ratios_to_bound({"Tidemill": audited.cost_usd}, jobs, types), remark


def audited_replay(tidemill, jobs, types):
    summary, schedule, cpu_s, peak_mib = tidemill.simulate(jobs)
    audited = audit_schedule(schedule, jobs, types, BOOT_S, IDLE_S, RESTART_S)
    for key, figure in audited._asdict().items():
        require_same(summary[key], figure)
    return audited, f"{len(jobs):,} jobs in {cpu_s:.1f} s and {peak_mib:.0f} MiB"


def measure_scaling(tidemill, workloads, seed):
    print("\nplanning over every type, in CPU seconds")
    print_row("", "10,000 jobs", "100,000 jobs", "ratio", "")
    drawn = Random(seed).choices(workloads["Philly"] + workloads["MetaCentrum"], k=100_000)
    few = Random(seed).choices(workloads["Philly"], k=100_000)
    for name, jobs in {
        "Philly": few,
        "both traces": drawn,
        "all different": all_different(seed, 100_000),
    }.items():
        small_s, large_s = tidemill.planning_cpu_s(jobs[:10_000]), tidemill.planning_cpu_s(jobs)
        shapes = f"{len({job.shape for job in jobs}):,} shapes"
        print_row(name, f"{small_s:.1f}", f"{large_s:.1f}", f"{large_s / small_s:.1f}", shapes)


def ratios_to_bound(costs, jobs, types):
    bound_usd = lower_bound_usd(jobs, types)
    return {name: usd / bound_usd for name, usd in costs.items()}


def require_same(reported, audited):
    if not math.isclose(reported, audited, rel_tol=1e-6):
        raise AuditError(f"Tidemill reports {reported}, and its schedule gives {audited}")


def print_row(label, *cells):
    print(f"{label:25}", *(f"{cell:>14}" for cell in cells[:-1]), f" {cells[-1]}", flush=True)


main()
