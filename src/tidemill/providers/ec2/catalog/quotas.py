"""EC2's vCPU quotas: which one a type counts against, and how to ask for more."""

from __future__ import annotations

import re
import shlex

from tidemill.model.offers import SPOT

STANDARD = "standard"

_GROUP_BY_PREFIX = {
    "g": "G and VT",
    "gr": "G and VT",
    "vt": "G and VT",
    "p": "P",
    "x": "X",
    "f": "F",
    "inf": "Inf",
    "trn": "Trn",
    "dl": "DL",
    "hpc": "HPC",
    "u": "High Memory",
}
# Service Quotas' codes: on-demand, then spot.
_CODES = {
    STANDARD: ("L-1216C47A", "L-34B43A08"),
    "G and VT": ("L-DB2E81BA", "L-3819A6DF"),
    "P": ("L-417A185B", "L-7212CCBC"),
    "X": ("L-7295265B", "L-E3A00192"),
    "F": ("L-74FC7D96", "L-88CF9481"),
    "Inf": ("L-1945791B", "L-B5D1601B"),
    "Trn": ("L-2C3B7624", "L-6B0D517C"),
    "DL": ("L-6E869C2A", "L-85EED4F7"),
    "HPC": ("L-F7808C92", None),
    "High Memory": ("L-43DA4232", None),
}


def quota_group(instance_type: str) -> str:
    return _GROUP_BY_PREFIX.get(re.split(r"[^a-z]", instance_type, maxsplit=1)[0], STANDARD)


def quota_code(group: str, market: str) -> str | None:
    """None where the group is not sold in that market."""
    on_demand, spot = _CODES[group]
    return spot if market == SPOT else on_demand


def increase_command(code: str, vcpus: int, region: str, profile: str | None = None) -> str:
    words = ["aws", "service-quotas", "request-service-quota-increase", "--service-code", "ec2"]
    words += ["--quota-code", code, "--desired-value", str(vcpus), "--region", region]
    return shlex.join([*words, "--profile", profile] if profile else words)
