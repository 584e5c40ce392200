"""`Core.validate()`: recomputes all that the core derives from its records. For tests, as it is slow."""

from __future__ import annotations

from dataclasses import fields
from operator import attrgetter

from tidemill.core.cloud import invariants as cloud_invariants
from tidemill.core.jobs import invariants as job_invariants
from tidemill.core.money import invariants as money_invariants
from tidemill.core.nodes import invariants as node_invariants
from tidemill.core.state import State
from tidemill.model.changes import Changes
from tidemill.model.jobs import JobRecord, Slot
from tidemill.model.nodes import NodeRecord

# Left out: what moves with the clock alone, and is saved with the record's next change.
_NODE_FIELDS = [
    f.name for f in fields(NodeRecord) if f.name not in ("billed_to", "listed_at", "jobs_changed_at")
]
_JOB_FIELDS = [f.name for f in fields(JobRecord) if f.name != "slots"]
_SLOT_FIELDS = [f.name for f in fields(Slot) if not f.name.startswith("billed_")]
_node_values, _job_values, _slot_values = (attrgetter(*x) for x in (_NODE_FIELDS, _JOB_FIELDS, _SLOT_FIELDS))


class Validator:
    def __init__(self) -> None:
        self._records: dict[str, tuple[object, ...]] = {}  # their values at the last check, by id

    def check(self, state: State, changes: Changes) -> None:
        state.timers.check()
        job_invariants.check(state)
        node_invariants.check(state)
        cloud_invariants.check(state)
        money_invariants.check(state)
        self._check_saved(state, changes)

    def _check_saved(self, state: State, changes: Changes) -> None:
        records = {node.id: _node_values(node) for node in state.nodes.values()}
        for job in state.jobs.values():
            records[job.id] = (*_job_values(job), [*map(_slot_values, job.slots)])
        for key, former in self._records.items():
            if records.get(key) != former and key not in changes.nodes and key not in changes.jobs:
                names = _NODE_FIELDS if key in state.nodes else [*_JOB_FIELDS, "slots"]
                changed = [
                    name for name, a, b in zip(names, former, records.get(key, ()), strict=False) if a != b
                ]
                raise AssertionError(f"{key} changed, and was not marked for saving: {changed or 'it ended'}")
        self._records = records
