"""Prices and traces, read without Tidemill's help so that the benchmark can check it."""

import csv
from pathlib import Path
from typing import NamedTuple

FAMILIES = ("c6a", "c6i", "m6a", "m6i", "r6a", "r6i", "g4dn", "g5", "g6", "p4d")
USABLE_MEMORY = 0.925
BOOT_S, IDLE_S, MINIMUM_BILLED_S = 45.0, 300.0, 60.0
RESTART_S = 60.0
BURST_ROWS = slice(2000, 3000)


class Type(NamedTuple):
    name: str
    cpus: float
    memory_gib: float  # what jobs can use
    gpus: float
    hourly_usd: float

    def holds(self, job):
        return job.cpus <= self.cpus and job.memory_gib <= self.memory_gib and job.gpus <= self.gpus


class Job(NamedTuple):
    submit_s: float
    duration_s: float
    cpus: float
    memory_gib: float
    gpus: float
    nodes: int = 1
    resumable: int = 0

    @property
    def shape(self):
        return self.cpus, self.memory_gib, self.gpus


def read_types(path: Path, families=FAMILIES) -> list[Type]:
    """Cheapest first. With no families, every type in the file."""
    types = []
    with path.open() as file:
        for row in csv.DictReader(file):
            family, size = row["instance_type"].split(".", 1)
            if not families or (family in families and "metal" not in size):
                sizes = float(row["cpus"]), float(row["memory_gib"]) * USABLE_MEMORY, float(row["gpus"])
                types.append(Type(row["instance_type"], *sizes, float(row["on_demand_usd"])))
    return sorted(types, key=lambda kind: kind.hourly_usd)


def read_jobs(path: Path, types: list[Type]) -> list[Job]:
    """The one-node rows that some type can hold."""
    with path.open() as file:
        jobs = [Job(*(float(row[column]) for column in Job._fields[:-1])) for row in csv.DictReader(file)]
    return holdable([job._replace(nodes=1) for job in jobs if job.nodes == 1], types)


def holdable(jobs: list[Job], types: list[Type]) -> list[Job]:
    return [job for job in jobs if any(kind.holds(job) for kind in types)]


def resumable(jobs: list[Job]) -> list[Job]:
    return [job._replace(resumable=1) for job in jobs]


def write_jobs(path: Path, jobs: list[Job]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([Job._fields, *jobs])


def burst_of(jobs: list[Job]) -> list[Job]:
    """Rows that all arrive at once and last an hour, so that their cost in dollars is dollars an hour."""
    return [job._replace(submit_s=0.0, duration_s=3600.0) for job in jobs[BURST_ROWS]]
