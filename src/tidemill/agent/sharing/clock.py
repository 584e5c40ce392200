"""Clocks that go on while the machine stands still."""

from __future__ import annotations

import time

# On macOS, the monotonic clock is such a one.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def since_boot_s() -> float:
    """It counts a suspension, and nobody can set it."""
    return time.clock_gettime(_CLOCK)


def boot_date() -> float:
    """It changes only when the date is set."""
    return time.time() - since_boot_s()


def at_most_since_boot_s(booted_at: float) -> float:
    """Counts as well how far the date was put forward since `boot_date` gave this.

    No clock runs in a paused virtual machine, so that is the only trace of the pause.
    """
    return max(since_boot_s(), time.time() - booted_at)
