"""Retiring a node whose disk has filled up. Its jobs run again elsewhere, and use no retry for that."""

from __future__ import annotations

from tidemill.core.events import AttemptEnded
from tidemill.core.nodes import node_lifecycle
from tidemill.core.state import Node, State
from tidemill.model.jobs import JobRecord, Outcome
from tidemill.model.reasons import Why

# A job that meets a full node again books this many times its share of the disk, so that fewer run together.
SCRATCH_GROWTH = 4


def on_attempt_ended(state: State, event: AttemptEnded) -> None:
    """Comes before the ending is taken in, so that the job is not placed on the same node again."""
    node = state.nodes.get(event.node_id)
    if node is None or event.ending.outcome is not Outcome.NODE_FULL:
        return
    job = next((allocation.job for slot, allocation in node.slots.items() if slot.key == event.key), None)
    if job is None:
        return
    if job.interruptions and job.spec.nodes == 1 and not job.spec.engine:
        _book_more_scratch(job, node)
    is_busy = any(slot.key != event.key and slot.key not in node.disk_waits for slot in node.slots)
    # On a shared machine the next node has the same disk, so draining a busy one only holds up the queue.
    if not (node.doomed or node.held_by or (is_busy and not node.capabilities.owns_machines)):
        state.note("node", node.id, "its disk is full, so it is retired")
        node_lifecycle.doom(state, node, Why.DISK_FULL())


def _book_more_scratch(job: JobRecord, node: Node) -> None:
    whole_bytes = node.capacity.scratch_bytes
    share_bytes = max(job.least_scratch_bytes, int(job.spec.need.share_of(node.capacity) * whole_bytes))
    job.least_scratch_bytes = min(SCRATCH_GROWTH * share_bytes, whole_bytes)
