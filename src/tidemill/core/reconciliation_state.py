"""The core's memory of how far its records may lag behind the fleet. `reconciliation` acts on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tidemill.model.jobs import AttemptKey
from tidemill.model.machines import Machine
from tidemill.model.restores import LastRestore


@dataclass(slots=True, eq=False)
class Reconciliation:
    restore: LastRestore = field(default_factory=LastRestore)
    last_job: int = 0  # the highest number on record
    launch_ids: set[str] = field(default_factory=set)  # all on record, settled ones too
    # The sites where unrecorded work may be running, each with its last listing.
    sites: dict[str, Sequence[Machine] | None] = field(default_factory=dict)
    began: bool = False  # since this core was loaded
    unrecorded_attempts: dict[str, set[AttemptKey]] = field(default_factory=dict)  # by node, until they end
    unrecorded_machines: set[str] = field(default_factory=set)  # that are being terminated
    superseded: bool = False
