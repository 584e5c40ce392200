"""`Core.validate()`: recomputes all that the core derives from its records. For tests, as it is slow."""

from __future__ import annotations

from dataclasses import fields
from operator import attrgetter

from tidemill.core.jobs import invariants as job_invariants
from tidemill.core.nodes import invariants as node_invariants
from tidemill.core.state import State
from tidemill.model.changes import Changes
from tidemill.model.jobs import JobRecord, Slot
from tidemill.model.nodes import NodeRecord

_NODE_FIELDS = [f.name for f in fields(NodeRecord)]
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
        self._check_saved(state, changes)

    def _check_saved(self, state: State, changes: Changes) -> None:
        records = {node.id: _node_values(node) for node in state.nodes.values()}
        for job in state.jobs.values():
            records[job.id] = (*_job_values(job), [*map(_slot_values, job.slots)])
        for key, former in self._records.items():
            if records.get(key) != former and key not in changes.nodes and key not in changes.jobs:
                assert key in records, f"the end of {key} is not saved"
                node = state.nodes.get(key)
                names = _NODE_FIELDS if node else [*_JOB_FIELDS, "slots"]
                changed = {name for name, a, b in zip(names, former, records[key], strict=True) if a != b}
                assert node and changed <= _saved_later(node), f"{key} is not saved: {sorted(changed)}"
        self._records = records


def _saved_later(node: NodeRecord) -> set[str]:
    """What is not worth a write: the times in a free node's bill, or a listing of a node that is in touch."""
    if not node.offer.total_hourly_usd:
        return {"billed_to", "listed_at", "jobs_changed_at"}
    return {"listed_at"} if node.shared_to is None else set()
