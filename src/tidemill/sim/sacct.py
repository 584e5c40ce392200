"""Slurm's accounting records, as `sacct --parsable2` prints them."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Mapping
from datetime import datetime, timezone

from tidemill.inputs.names import fold, shown
from tidemill.inputs.text import FilePath, error_at
from tidemill.sim.jobs import MAX_AMOUNT, MAX_DURATION_S, MAX_JOBS, Trace, TraceJob, spec_of

COMMAND = "sacct --allocations --parsable2 --format=JobID,Submit,Elapsed,State,NNodes,NCPUS,ReqMem,AllocTRES"
_SAMPLE_CHARS = 4096
_UNKNOWN = ("", "Unknown", "None", "INVALID")
_NOT_ENDED = ("PENDING", "RUNNING", "SUSPENDED")
_ELAPSED = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+(?:\.\d+)?)")
_MEMORY = re.compile(r"(\d+(?:\.\d+)?)([KMGTP]?)([cn]?)")
_COUNT = re.compile(r"(\d+(?:\.\d+)?)(K?)")
_GIB_PER_UNIT = {"K": 2.0**-20, "M": 2.0**-10, "": 2.0**-10, "G": 1.0, "T": 2.0**10, "P": 2.0**20}
# Of each group, the header must have one.
_NEEDED = (
    ("submit",),
    ("elapsedraw", "elapsed", "end"),
    ("alloccpus", "ncpus", "reqcpus", "alloctres", "reqtres"),
)

Record = Mapping[str, str]


def recognises(text: str) -> bool:
    header = text[:_SAMPLE_CHARS].lstrip().partition("\n")[0].lower()
    names = set(header.split("|") if "|" in header else header.split())
    is_ours = "memorygib" in fold(text[:_SAMPLE_CHARS])
    return not is_ours and bool(names & {"jobid", "jobidraw", "submit"})


def parse(text: str, source: FilePath) -> Trace:
    """Rows count jobs and not their steps. Times count from the first submit."""
    lines = ((number, line.strip()) for number, line in enumerate(io.StringIO(text), start=1) if line.strip())
    number, header = next(lines, (1, ""))
    names = header.lower().split("|")
    if any(not set(group) & set(names) for group in _NEEDED):
        raise error_at(source, number, f"this header lacks fields, or the | between them. Use: {COMMAND}")
    jobs: list[TraceJob] = []
    rows = steps = 0
    for number, line in lines:
        cells = line.split("|")
        if len(cells) != len(names):
            message = f"the line has {len(cells)} fields, and the header {len(names)}. Use: {COMMAND}"
            raise error_at(source, number, message)
        record = {name: cell for name, cell in zip(names, cells, strict=True) if cell not in _UNKNOWN}
        if "." in _first(record, "jobid", "jobidraw"):
            steps += 1
            continue
        if rows == MAX_JOBS:
            raise error_at(source, number, f"there are more than {MAX_JOBS:,} jobs. Split the file.")
        try:
            jobs += filter(None, [_job(rows, record)])
        except ValueError as error:
            raise error_at(source, number, f"{error}. Correct or remove the line.") from None
        rows += 1
    if steps and not rows:
        raise error_at(source, None, f"every JobID has a point in it, as a job's steps do. Use: {COMMAND}")
    first_s = min((job.submit_s for job in jobs), default=0.0)
    return Trace([job._replace(submit_s=job.submit_s - first_s) for job in jobs], skipped=rows - len(jobs))


def _job(row: int, record: Record) -> TraceJob | None:
    duration_s = _duration_s(record)
    if duration_s <= 0 or "submit" not in record or record.get("state") in _NOT_ENDED:
        return None
    if duration_s > MAX_DURATION_S:
        raise ValueError("the job ran for more than ten years")
    parts = (part.partition("=") for part in _first(record, "alloctres", "reqtres").split(","))
    totals = {name: amount for name, _, amount in parts}
    nodes = max(1, _count(_first(record, "nnodes", "allocnodes") or totals.get("node", "1")))
    all_cpus = _count(_first(record, "alloccpus", "ncpus", "reqcpus") or totals.get("cpu", "0"))
    if not all_cpus:
        return None
    cpus = math.ceil(all_cpus / nodes)
    typed_gpus = sum(_count(amount) for name, amount in totals.items() if name.startswith("gres/gpu:"))
    gpus = _count(totals["gres/gpu"]) if "gres/gpu" in totals else typed_gpus
    memory_gib = _memory_gib(totals.get("mem") or record.get("reqmem", "0").rstrip("?"), cpus, nodes)
    spec = spec_of(cpus, memory_gib or None, math.ceil(gpus / nodes), nodes)
    return TraceJob(row, _moment_s(record["submit"]), duration_s, spec)


def _first(record: Record, *names: str) -> str:
    return next((record[name] for name in names if name in record), "")


def _duration_s(record: Record) -> float:
    if elapsed := _first(record, "elapsedraw", "elapsed"):
        if elapsed.isdecimal():
            return float(elapsed)
        if not (match := _ELAPSED.fullmatch(elapsed)):
            raise ValueError(f"{shown(elapsed)} is not a duration such as 1-02:03:04")
        units = (86400, 3600, 60, 1)
        return sum(float(part or 0) * unit for part, unit in zip(match.groups(), units, strict=True))
    if "start" in record and "end" in record:
        return _moment_s(record["end"]) - _moment_s(record["start"])
    return 0.0


def _moment_s(text: str) -> float:
    try:
        if text.isdecimal():
            return datetime.fromtimestamp(int(text), timezone.utc).timestamp()
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{shown(text)} is not a time such as 2026-01-31T09:00:00") from None
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _count(text: str) -> int:
    match = _COUNT.fullmatch(text)
    count = float(match[1]) * (1024 if match[2] else 1) if match else math.inf
    if count > MAX_AMOUNT:
        raise ValueError(f"{shown(text)} is not a count of cpus, GPUs or nodes")
    return round(count)


def _memory_gib(text: str, cpus: int, nodes: int) -> float:
    """For one node. Older Slurm marks an amount as for each cpu or node; unmarked, it is the job's total."""
    if not (match := _MEMORY.fullmatch(text)):
        raise ValueError(f"{shown(text)} is not an amount of memory such as 16G")
    gib = float(match[1]) * _GIB_PER_UNIT[match[2]] * {"c": cpus, "n": 1, "": 1 / nodes}[match[3]]
    return min(gib, MAX_AMOUNT)
