"""A job's deadline, as its spec keeps it: seconds after the submit, or a date and time with its offset."""

from __future__ import annotations

import math
from datetime import datetime


def after_submit(seconds: float) -> str:
    return f"{seconds:.3f}s"


def deadline_at(deadline: str, submitted_at: float) -> float:
    """Infinite for none."""
    if not deadline:
        return math.inf
    if deadline.endswith("s"):
        return submitted_at + float(deadline[:-1])
    return datetime.fromisoformat(deadline).timestamp()
