"""One job of a trace, whatever file it came from."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from tidemill.model.resources import GIB, MILLI, Resources
from tidemill.model.spec import JobSpec

MAX_JOBS = 1_000_000
MAX_SUBMIT_S = 1e10  # leaves room for Unix times, though not in milliseconds
MAX_DURATION_S = 10 * 366 * 86400.0
MAX_AMOUNT = 1e6  # of cpus, GiB, GPUs or nodes
_ROUNDING = 1e-6


class TraceJob(NamedTuple):
    row: int
    submit_s: float
    duration_s: float
    spec: JobSpec
    checkpoint_bytes: int = 0


class Trace(NamedTuple):
    jobs: list[TraceJob]
    skipped: int = 0  # records of jobs that never ran, or have not ended


@functools.cache  # most jobs of a trace are alike, and so share one
def spec_of(
    cpus: float,
    memory_gib: float | None,
    gpus: float,
    nodes: int,
    gpu: tuple[str, int] = ("", 0),
    **options: Any,
) -> JobSpec:
    """Unknown memory is 1 GiB a cpu, as at submit. Only one GPU can be shared, so more are whole."""
    milligpus = math.ceil(gpus * MILLI - _ROUNDING) if gpus < 1 else math.ceil(gpus - _ROUNDING) * MILLI
    memory_bytes = int((cpus if memory_gib is None else memory_gib) * GIB)
    need = Resources(max(1, math.ceil(cpus * MILLI - _ROUNDING)), memory_bytes, milligpus, 0, *gpu)
    return JobSpec(("true",), need=need, nodes=nodes, **options)
