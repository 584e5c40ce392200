"""What a pool has learnt from its own machines of one instance type."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(slots=True)
class ZoneHistory:
    """Of the spot machines that have ended there. Both sums fade, and stand as of `at`."""

    at: float = 0.0
    run_s: float = 0.0
    reclaims: float = 0.0


@dataclass(slots=True)
class TypeHistory:
    pool: str
    instance_type: str
    boot_s: float | None = None  # from the order until its agent was ready: the slowest of late
    zones: dict[str, ZoneHistory] = field(default_factory=dict)
