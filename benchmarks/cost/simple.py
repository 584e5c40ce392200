"""The two simple policies. Both buy the cheapest type that holds a job, as soon as it finds no place."""

import heapq
import math
from dataclasses import dataclass

from benchmarks.cost.audit import SLACK
from benchmarks.cost.data import BOOT_S, IDLE_S, Job, Type


@dataclass
class _Node:
    id: int
    kind: Type
    launched_s: float
    cpus: float
    memory_gib: float
    gpus: list[float]
    jobs: int = 0
    ended_s: float = math.inf

    def devices_for(self, job: Job) -> list[int] | None:
        """None if the job does not fit."""
        if job.cpus > self.cpus + SLACK or job.memory_gib > self.memory_gib + SLACK:
            return None
        devices = [index for index, free in enumerate(self.gpus) if free >= min(job.gpus, 1) - SLACK]
        return devices[: math.ceil(job.gpus)] if len(devices) >= job.gpus else None

    def add(self, job: Job, devices: list[int], sign: int) -> None:
        self.jobs += sign
        self.cpus -= sign * job.cpus
        self.memory_gib -= sign * job.memory_gib
        for index in devices:
            self.gpus[index] -= sign * min(job.gpus, 1)


def simple_schedule(jobs: list[Job], types: list[Type], *, share: bool) -> dict:
    """With `share`, first fit. Without, one job a node, reusing idle nodes of the job's cheapest type."""
    nodes, live, endings, entries = [], [], [], []

    def end_jobs(until_s: float) -> None:
        while endings and endings[0][0] <= until_s:
            end_s, row, node, devices = heapq.heappop(endings)
            node.add(jobs[row], devices, -1)
            node.ended_s = math.inf if node.jobs else end_s + IDLE_S

    for row, job in enumerate(jobs):
        end_jobs(job.submit_s)
        live = [node for node in live if node.ended_s > job.submit_s]
        kind = next(kind for kind in types if kind.holds(job))
        usable = live if share else (node for node in live if node.kind is kind and not node.jobs)
        node = next((node for node in usable if node.devices_for(job) is not None), None)
        if node is None:
            node = _Node(len(nodes), kind, job.submit_s, kind.cpus, kind.memory_gib, [1.0] * int(kind.gpus))
            nodes.append(node)
            live.append(node)
        devices, start_s = node.devices_for(job), max(job.submit_s, node.launched_s + BOOT_S)
        node.add(job, devices, +1)
        node.ended_s = math.inf
        heapq.heappush(endings, (start_s + job.duration_s, row, node, devices))
        entries.append(
            {"row": row, "start_s": start_s, "end_s": start_s + job.duration_s, "nodes": [node.id]}
        )
    end_jobs(math.inf)
    spans = [
        {
            "id": node.id,
            "instance_type": node.kind.name,
            "launched_s": node.launched_s,
            "ended_s": node.ended_s,
        }
        for node in nodes
    ]
    return {"nodes": spans, "jobs": entries, "interrupted": []}


def simple_plan(jobs: list[Job], types: list[Type], *, share: bool) -> dict:
    """For jobs that all arrive at once."""
    schedule = simple_schedule(jobs, types, share=share)
    nodes = [{"instance_type": node["instance_type"], "jobs": []} for node in schedule["nodes"]]
    for entry in schedule["jobs"]:
        nodes[entry["nodes"][0]]["jobs"].append(entry["row"])
    return {"nodes": nodes}
