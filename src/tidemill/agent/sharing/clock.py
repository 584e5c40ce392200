"""A clock that goes on while the machine is suspended, and that nobody can set."""

from __future__ import annotations

import time

# On macOS, the monotonic clock is such a one.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def since_boot_s() -> float:
    return time.clock_gettime(_CLOCK)
