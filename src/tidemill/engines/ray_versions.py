"""The versions of Ray that Tidemill works with. It relies on parts of Ray that any release may change."""

from __future__ import annotations

import os
import re

OLDEST, NEWEST = (2, 52), (2, 61)
REQUIREMENT = f"ray[default]>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"
ANY_VERSION_VARIABLE = "TIDEMILL_ANY_RAY_VERSION"


def version_problem(version: str) -> str:
    """Empty if that version may be used."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if OLDEST <= release <= NEWEST or os.environ.get(ANY_VERSION_VARIABLE) == "1":
        return ""
    return (
        f"Tidemill works with Ray {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and this is Ray"
        f" {version}. Install '{REQUIREMENT}', or set {ANY_VERSION_VARIABLE}=1 to try this one."
    )
