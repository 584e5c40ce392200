"""The Standard Workload Format: a job a line, in 18 numbers, where -1 means unknown."""

from __future__ import annotations

import io
import math
import re

from tidemill.inputs.text import FilePath, error_at
from tidemill.sim.jobs import MAX_AMOUNT, MAX_DURATION_S, MAX_JOBS, MAX_SUBMIT_S, Trace, TraceJob, spec_of

FIELDS = 18
_FIELDS_USED = 10
_SAMPLE_CHARS = 1 << 16
_KIB_PER_GIB = 1 << 20
_RECORD = re.compile(rf"(-?[\d.]+\s+){{{FIELDS - 1}}}")
_MACHINE_SIZE = re.compile(r";\s*(MaxNodes|MaxProcs):\s*([1-9]\d{0,8})\b")


def recognises(text: str) -> bool:
    lines = (line.strip() for line in io.StringIO(text[:_SAMPLE_CHARS]))
    return bool(_RECORD.match(next((line for line in lines if line and not line.startswith(";")), "")))


def parse(text: str, source: FilePath) -> Trace:
    """A job is one node, unless the header gives the cluster's size and the job spans several nodes."""
    jobs: list[TraceJob] = []
    header: dict[str, int] = {}
    row = -1
    for number, line in enumerate(map(str.strip, io.StringIO(text)), start=1):
        if size := _MACHINE_SIZE.match(line):
            header[size[1]] = int(size[2])
        if not line or line.startswith(";"):
            continue
        row += 1
        if row == MAX_JOBS:
            raise error_at(source, number, f"there are more than {MAX_JOBS:,} jobs. Split the file.")
        _, submit_s, _, duration_s, used, _, used_kib, asked, _, asked_kib = _numbers(line, source, number)
        cpus, kib_per_cpu = asked if asked > 0 else used, asked_kib if asked_kib > 0 else used_kib
        if submit_s < 0 or duration_s <= 0 or cpus <= 0:
            continue
        if submit_s > MAX_SUBMIT_S or duration_s > MAX_DURATION_S or cpus > MAX_AMOUNT:
            raise error_at(source, number, "a time or a count of processors is too large. Correct it.")
        node_cpus = header.get("MaxProcs", 0) // header["MaxNodes"] if "MaxNodes" in header else 0
        nodes = math.ceil(cpus / node_cpus) if node_cpus > 1 else 1
        cpus = math.ceil(cpus / nodes)
        memory_gib = min(MAX_AMOUNT, kib_per_cpu * cpus / _KIB_PER_GIB) if kib_per_cpu > 0 else None
        jobs.append(TraceJob(row, submit_s, duration_s, spec_of(cpus, memory_gib, 0, nodes)))
    return Trace(jobs, skipped=row + 1 - len(jobs))


def _numbers(line: str, source: FilePath, number: int) -> list[float]:
    fields = line.split()
    try:
        values = [float(field) for field in fields[:_FIELDS_USED]]
    except ValueError:
        values = [math.nan]
    if len(fields) < FIELDS or not all(map(math.isfinite, values)):
        message = f"a job in the Standard Workload Format is {FIELDS} numbers. Correct or remove the line."
        raise error_at(source, number, message)
    return values
