"""Which nodes have a job's inputs, and whether a node's disk has room for them."""

from __future__ import annotations

from tidemill.core.events import InputsCached
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling.requirements import JobRequirements
from tidemill.core.state import State
from tidemill.model.inputs import InputSize
from tidemill.model.jobs import JobRecord
from tidemill.planner.fitting import copies_in


def on_cached(state: State, event: InputsCached) -> None:
    if node := state.nodes.get(event.node_id):
        node.cached_inputs = event.ids


def inputs_of(job: JobRecord) -> tuple[InputSize, ...]:
    summary = job.spec.input_summary
    return summary.of_member(job.index) if summary else ()


def present_bytes(node: LiveNode, inputs: tuple[InputSize, ...]) -> int:
    """How much of them the node has, or will fetch anyway for the jobs that it has been given."""
    if not inputs:
        return 0
    coming = {each.id for allocation in node.slots.values() for each in inputs_of(allocation.job)}
    return sum(size for input_id, size in inputs if input_id in node.cached_inputs or input_id in coming)


def has_disk_for(node: LiveNode, requirements: JobRequirements) -> bool:
    """Its room leaves out shared inputs, which count once however many of its jobs use them."""
    if not (requirements.shared_inputs or requirements.need.scratch_bytes):
        return True
    return requirements.need.scratch_bytes <= _spare_bytes(node, requirements)


def copies_beside_inputs(node: LiveNode, requirements: JobRequirements) -> int:
    """How many more of the job's ranks fit."""
    room = node.room.copy()
    room.scratch_bytes = _spare_bytes(node, requirements)
    return copies_in(room, requirements.need)


def _spare_bytes(node: LiveNode, requirements: JobRequirements) -> int:
    summaries = (allocation.job.spec.input_summary for allocation in node.slots.values())
    shared = {*requirements.shared_inputs, *(each for s in summaries if s for each in s.shared)}
    return node.room.scratch_bytes - sum(size for _, size in shared)
