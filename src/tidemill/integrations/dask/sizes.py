"""How many workers a script asks for, checked."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from datetime import timedelta

from dask.utils import parse_bytes, parse_timedelta

from tidemill.model.errors import InputError

Duration = str | float | timedelta


@dataclass(frozen=True)
class NodeRange:
    """In nodes. The scheduler's side reads these fields."""

    minimum: int
    maximum: int
    pace: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeSize:
    workers: int
    cpus: int
    memory_bytes: int

    def counts(
        self,
        workers: float | None,
        cores: float | None = None,
        memory: str | int | None = None,
        jobs: float | None = None,
    ) -> list[float]:
        """How many nodes each of the given amounts is, in fractions. To dask-jobqueue a node is a job."""
        wanted_bytes = None if memory is None else memory_bytes(memory)
        pairs = [(workers, self.workers), (jobs, 1), (cores, self.cpus), (wanted_bytes, self.memory_bytes)]
        for amount, _ in pairs:
            if amount is not None and not (isinstance(amount, int | float) and amount >= 0):
                raise InputError(f"A cluster's size cannot be {amount!r}. Give a number, 0 or more.")
        return [amount / each for amount, each in pairs if amount is not None]


def memory_bytes(memory: str | float) -> int:
    try:
        return parse_bytes(memory)
    except (ValueError, AttributeError, OverflowError):
        raise InputError(f"{memory!r} is not an amount of memory. Give one such as '64GiB'.") from None


def at_least(counts: list[float], max_nodes: int) -> int:
    nodes = max(counts, default=0)
    if nodes > max_nodes:
        raise InputError(
            f"That takes {nodes:g} nodes, and this cluster may have {max_nodes}."
            " Ask for less, or make it with a higher max_nodes."
        )
    return math.ceil(nodes)


def seconds(value: Duration, name: str) -> float:
    try:
        result = float(parse_timedelta(value))
    except (ValueError, TypeError, KeyError, IndexError):
        result = math.nan
    if not 0 < result < math.inf:
        raise InputError(f"{name} is {value!r}. Give a time above 0, such as '90s' or '5m'.")
    return result
