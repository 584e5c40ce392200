"""Checks a schedule against the trace and the price list alone, and works out what it cost."""

from collections import defaultdict
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from benchmarks.cost.data import MINIMUM_BILLED_S, Job, Type

SLACK = 1e-6
WORK_SLACK_S = 1e-3  # of a sum of times, which may be Unix times


class AuditError(Exception):
    pass


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise AuditError(what)


class _Stay(NamedTuple):
    start_s: float
    end_s: float
    is_moved: bool
    job: Job


class Audited(NamedTuple):
    cost_usd: float
    mean_wait_s: float  # from a job's submit to its first start
    mean_delay_s: float  # its end, less its submit, less its duration
    moves: int


def audit_schedule(
    schedule: dict, jobs: list[Job], types: list[Type], boot_s: float, idle_s: float, restart_s: float = 0.0
) -> Audited:
    """For machines that are never reclaimed, so that whatever was cut short was moved."""
    kinds = {kind.name: kind for kind in types}
    nodes = {node["id"]: node for node in schedule["nodes"]}
    attempts = audit_attempts(schedule, jobs, boot_s, restart_s)
    stays = defaultdict(list)
    for row, (job, entries) in enumerate(zip(jobs, attempts, strict=True)):
        _require(job.resumable or len(entries) == 1, f"row {row} is moved, and is not resumable")
        for entry in entries:
            for name in entry["nodes"]:
                stays[name].append(_Stay(entry["start_s"], entry["end_s"], entry is not entries[-1], job))
    cost_usd = 0.0
    for name, node in nodes.items():
        kind = kinds[node["instance_type"]]
        _check_over_time(name, kind, stays[name])
        if last := max(stays[name], key=lambda stay: (stay.end_s, stay.is_moved), default=None):
            _require(
                last.is_moved or last.end_s + idle_s <= node["ended_s"] + SLACK, f"{name} ends too early"
            )
        cost_usd += kind.hourly_usd * max(MINIMUM_BILLED_S, node["ended_s"] - node["launched_s"]) / 3600
    pairs = list(zip(jobs, attempts, strict=True))
    return Audited(
        cost_usd,
        fmean(entries[0]["start_s"] - job.submit_s for job, entries in pairs),
        fmean(entries[-1]["end_s"] - job.submit_s - job.duration_s for job, entries in pairs),
        sum(map(len, attempts)) - len(jobs),
    )


def audit_attempts(schedule: dict, jobs: list[Job], boot_s: float, restart_s: float) -> list[list[dict]]:
    """Checks that each row did all its work, on nodes that were up, and never twice at once.

    Returns each row's attempts in order. Only a resumable row keeps the progress of one that was cut short.
    """
    nodes = {node["id"]: node for node in schedule["nodes"]}
    _require(len(nodes) == len(schedule["nodes"]), "two nodes have one id")
    _require(sorted(x["row"] for x in schedule["jobs"]) == list(range(len(jobs))), "a row did not run once")
    attempts = [[] for _ in jobs]
    for entry in (*sorted(schedule["interrupted"], key=lambda x: x["start_s"]), *schedule["jobs"]):
        attempts[entry["row"]].append(entry)
    for row, (job, entries) in enumerate(zip(jobs, attempts, strict=True)):
        _require(entries[0]["start_s"] >= job.submit_s - SLACK, f"row {row} starts before its submit")
        for earlier, later in pairwise(entries):
            _require(earlier["end_s"] <= later["start_s"] + SLACK, f"row {row} runs twice at once")
        spans_s = [x["end_s"] - x["start_s"] - restart_s * (x is not entries[0]) for x in entries]
        done_s = spans_s[-1] + job.resumable * sum(max(0.0, span_s) for span_s in spans_s[:-1])
        _require(abs(done_s - job.duration_s) <= WORK_SLACK_S, f"row {row} does {done_s:g}s of work")
        for entry in entries:
            _require(len(set(entry["nodes"])) == job.nodes, f"row {row} lacks nodes")
            _require(len({nodes[x]["instance_type"] for x in entry["nodes"]}) == 1, "a gang has two types")
            for name in entry["nodes"]:
                up_s = nodes[name]["launched_s"] + boot_s
                _require(entry["start_s"] >= up_s - SLACK, f"{name} is used before it is up")
                _require(entry["end_s"] <= nodes[name]["ended_s"] + SLACK, f"{name} ends too early")
    return attempts


def audit_plan(plan: dict, jobs: list[Job], types: list[Type]) -> float:
    """Returns the dollars an hour."""
    kinds = {kind.name: kind for kind in types}
    rows = sorted(row for node in plan["nodes"] for row in node["jobs"])
    _require(
        rows == [row for row, job in enumerate(jobs) for _ in range(job.nodes)], "a row is not placed once"
    )
    for node in plan["nodes"]:
        _check_load(node["instance_type"], kinds[node["instance_type"]], [jobs[row] for row in node["jobs"]])
    return sum(kinds[node["instance_type"]].hourly_usd for node in plan["nodes"])


def _check_over_time(name: str, kind: Type, stays: list[_Stay]) -> None:
    present = []
    for stay in sorted(stays):
        present = [*(other for other in present if other.end_s > stay.start_s + SLACK), stay]
        _check_load(name, kind, [other.job for other in present])


def _check_load(name: str, kind: Type, jobs: list[Job]) -> None:
    for resource in ("cpus", "memory_gib", "gpus"):
        used = sum(getattr(job, resource) for job in jobs)
        _require(used <= getattr(kind, resource) + SLACK, f"{name} has too few {resource}")
    shares = sorted((job.gpus for job in jobs if 0 < job.gpus < 1), reverse=True)
    free_devices = round(kind.gpus - sum(job.gpus for job in jobs if job.gpus >= 1))
    _require(_shares_fit(shares, [1.0] * free_devices), f"{name} splits a share over two GPUs")


def _shares_fit(shares: list[float], free: list[float]) -> bool:
    if not shares:
        return True
    for room in sorted({room for room in free if room >= shares[0] - SLACK}):
        rest = list(free)
        rest[rest.index(room)] = round(room - shares[0], 9)
        if _shares_fit(shares[1:], rest):
            return True
    return False
