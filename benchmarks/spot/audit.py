"""Checks a schedule against the trace and the market file alone, and works out what it cost."""

import csv
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from benchmarks.cost.audit import SLACK, AuditError
from benchmarks.cost.data import MINIMUM_BILLED_S

TRANSFER_USD_PER_GIB = 0.02


class Job(NamedTuple):
    """A row of the trace. Each takes a whole machine."""

    submit_s: float
    duration_s: float
    deadline_s: float | None
    checkpoint_gib: float = 0
    resumable: int = 1
    cpus: float = 8
    memory_gib: float = 32
    gpus: float = 1
    nodes: int = 1


class Bill(NamedTuple):
    cost_usd: float
    transfer_usd: float
    late: list[int]


def read_market(path):
    """Of one instance type: at_s, zone and price."""
    with path.open() as file:
        return [
            (float(x["at_s"]), x["zone"], float(x["spot_usd"] or 0) or None) for x in csv.DictReader(file)
        ]


def audit(schedule, jobs, market, on_demand_usd, boot_s, restart_s):
    nodes = {node["id"]: node for node in schedule["nodes"]}
    _require(sorted(x["row"] for x in schedule["jobs"]) == list(range(len(jobs))), "a row did not end once")
    attempts, stays = defaultdict(list), defaultdict(list)
    for entry in sorted(schedule["interrupted"] + schedule["jobs"], key=lambda x: (x["start_s"], x["end_s"])):
        attempts[entry["row"]].append(entry)
        _require(len(set(entry["nodes"])) == jobs[entry["row"]].nodes, f"row {entry['row']} lacks nodes")
        _require(len({nodes[name]["zone"] for name in entry["nodes"]}) == 1, "a gang is in two zones")
        for name in entry["nodes"]:
            _require(entry["start_s"] >= nodes[name]["launched_s"] + boot_s - SLACK, f"{name} is not up yet")
            _require(entry["end_s"] <= nodes[name]["ended_s"] + SLACK, f"{name} has ended")
            stays[name].append(entry)
    for name, entries in (*stays.items(), *attempts.items()):
        overlap = any(a["end_s"] > b["start_s"] + SLACK for a, b in itertools.pairwise(entries))
        _require(not overlap, f"{name} has two attempts at once")
    transfer_usd, late = 0.0, []
    for row, job in enumerate(jobs):
        _check_work(row, job, attempts[row], restart_s)
        regions = [nodes[entry["nodes"][0]]["zone"][:-1] for entry in attempts[row]]
        changes = sum(one != other for one, other in itertools.pairwise(regions))
        transfer_usd += changes * job.resumable * job.checkpoint_gib * TRANSFER_USD_PER_GIB
        if attempts[row][-1]["end_s"] > job.submit_s + (job.deadline_s or math.inf):
            late.append(row)
    return Bill(sum(_node_usd(node, market, on_demand_usd) for node in nodes.values()), transfer_usd, late)


def _check_work(row, job, attempts, restart_s):
    _require(attempts[0]["start_s"] >= job.submit_s - SLACK, f"row {row} starts before its submit")
    worked_s = [max(0.0, x["end_s"] - x["start_s"] - restart_s * (n > 0)) for n, x in enumerate(attempts)]
    done_s = sum(worked_s) if job.resumable else worked_s[-1]
    _require(abs(done_s - job.duration_s) < 1e-3, f"row {row} worked {done_s} s of {job.duration_s}")


def _node_usd(node, market, on_demand_usd):
    start_s, end_s = node["launched_s"], node["ended_s"]
    billed_h = max(MINIMUM_BILLED_S, end_s - start_s) / 3600
    if node["market"] != "spot":
        return on_demand_usd * billed_h
    changes = [(-math.inf, None), *sorted((at_s, usd) for at_s, zone, usd in market if zone == node["zone"])]
    mean_usd = 0.0
    for (since_s, usd), (until_s, _) in itertools.pairwise([*changes, (math.inf, None)]):
        if (shared_s := min(until_s, end_s) - max(since_s, start_s)) > 0:
            _require(usd is not None, f"{node['id']} runs while {node['zone']} has no machine")
            mean_usd += usd * shared_s / (end_s - start_s)
    return mean_usd * billed_h


def _require(condition, what):
    if not condition:
        raise AuditError(what)
