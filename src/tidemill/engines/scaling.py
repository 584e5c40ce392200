"""Decides how many nodes an engine should have, and which may go. It does no I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .settings import Pace


@dataclass(frozen=True)
class Range:
    minimum: int
    maximum: int
    pace: Pace


@dataclass(frozen=True)
class Load:
    # By rank, for each that has joined: how long it has been free to go, or None while it is not.
    idle_s: Mapping[int, float | None]
    needed: int  # nodes in all; 0 if the engine asks for nothing


class ScalingDecision(NamedTuple):
    wanted: int  # nodes in all, once the leavers have left
    to_remove: list[int]


class Scaler:
    """Follows demand that has lasted, so that a flicker neither rents a machine nor cancels one."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()
        self._demand = 0

    def decide(self, load: Load, bounds: Range, now: float) -> ScalingDecision:
        self._follow(min(load.needed, bounds.maximum), bounds.pace.grow_after_s, now)
        joined = len(load.idle_s)
        floor = min(max(bounds.minimum, self._demand), bounds.maximum)
        idle_s = {rank: -1.0 if seconds is None else seconds for rank, seconds in load.idle_s.items()}
        # Rank 0's node stays in any case. So it takes in the others' results, and is the last to stop work.
        order = sorted((r for r in idle_s if r or joined == 1), key=lambda rank: (-idle_s[rank], -rank))
        long_idle = [rank for rank in order if idle_s[rank] >= bounds.pace.idle_s]
        spare = min(len(long_idle), joined - max(floor, load.needed))
        to_remove = order[: max(0, spare, joined - bounds.maximum)]
        return ScalingDecision(max(floor, joined - len(to_remove)), to_remove)

    def _follow(self, needed: int, window_s: float, now: float) -> None:
        samples = self._samples
        samples.append((now, needed))
        while len(samples) > 1 and samples[1][0] <= now - window_s:
            samples.popleft()
        if samples[0][0] <= now - window_s:
            counts = [count for _, count in samples]
            self._demand = min(max(self._demand, min(counts)), max(counts))
