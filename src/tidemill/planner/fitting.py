"""How needs add up on one machine, with GPUs counted per device as `FreeResources.take` counts them."""

from __future__ import annotations

from collections.abc import Iterable

from tidemill.model.resources import MILLI, FreeResources, Resources

MAX_JOBS_PER_NODE = 1_000_000  # bounds a need of next to nothing


def copies_on(capacity: Resources, need: Resources) -> int:
    """How many jobs of one shape an empty machine holds."""
    if not capacity.holds(need):
        return 0
    copies = _plain_copies(capacity, need)
    if need.milligpus >= MILLI:
        return min(copies, capacity.milligpus // need.milligpus)
    if need.milligpus:
        return min(copies, capacity.milligpus // MILLI * (MILLI // need.milligpus))
    return copies


def copies_in(room: FreeResources, need: Resources) -> int:
    """How many more jobs of one shape fit."""
    if not room.fits(need):
        return 0
    copies = _plain_copies(room, need)
    if need.milligpus >= MILLI:
        return min(copies, room.gpus.count(MILLI) * MILLI // need.milligpus)
    if need.milligpus:
        return min(copies, sum(free // need.milligpus for free in room.gpus if free > 0))
    return copies


def _plain_copies(free: Resources | FreeResources, need: Resources) -> int:
    return min(
        free.millicpus // need.millicpus if need.millicpus else MAX_JOBS_PER_NODE,
        free.memory_bytes // need.memory_bytes if need.memory_bytes else MAX_JOBS_PER_NODE,
        free.scratch_bytes // need.scratch_bytes if need.scratch_bytes else MAX_JOBS_PER_NODE,
    )


def take_many(room: FreeResources, need: Resources, jobs: int) -> None:
    if need.milligpus:
        for _ in range(jobs):
            room.take(need)
    else:
        room.millicpus -= need.millicpus * jobs
        room.memory_bytes -= need.memory_bytes * jobs
        room.scratch_bytes -= need.scratch_bytes * jobs


def all_fit(room: FreeResources, load: Iterable[tuple[Resources, int]]) -> bool:
    room = room.copy()
    for need, jobs in load:
        if copies_in(room, need) < jobs:
            return False
        take_many(room, need, jobs)
    return True


def footprint(load: Iterable[tuple[Resources, int]]) -> Resources | None:
    """The least capacity that takes these jobs in this order; None if no GPU model suits them all."""
    millicpus = memory_bytes = scratch_bytes = whole_milligpus = 0
    shared: list[int] = []  # what is free on each device that holds shares
    models, gpu_memory_bytes = "", 0
    for need, jobs in load:
        millicpus += need.millicpus * jobs
        memory_bytes += need.memory_bytes * jobs
        scratch_bytes += need.scratch_bytes * jobs
        if need.milligpus >= MILLI:
            whole_milligpus += need.milligpus * jobs
        elif need.milligpus:
            _share_devices(shared, need.milligpus, jobs)
        if need.gpu_memory_bytes > gpu_memory_bytes:
            gpu_memory_bytes = need.gpu_memory_bytes
        if need.gpu_model and need.gpu_model != models:
            accepted = need.gpu_model.split(",")
            models = ",".join(model for model in accepted if not models or model in models.split(","))
            if not models:
                return None
    milligpus = whole_milligpus + MILLI * len(shared)
    return Resources(millicpus, memory_bytes, milligpus, scratch_bytes, models, gpu_memory_bytes)


def _share_devices(shared: list[int], milligpus: int, jobs: int) -> None:
    shared.sort()
    device = 0
    while jobs:
        if device == len(shared):
            shared.append(MILLI)
        taken = min(jobs, shared[device] // milligpus)
        shared[device] -= taken * milligpus
        jobs -= taken
        device += 1
