"""Retiring a node whose disk has filled up. Its jobs run again elsewhere, and use no retry for that."""

from __future__ import annotations

from tidemill.core.events import AttemptEnded
from tidemill.core.nodes import node_lifecycle
from tidemill.core.state import State
from tidemill.model.jobs import Outcome
from tidemill.model.reasons import Why


def on_attempt_ended(state: State, event: AttemptEnded) -> None:
    """Comes before the ending is taken in, so that the job is not placed on the same node again."""
    node = state.nodes.get(event.node_id)
    if node is None or event.ending.outcome is not Outcome.NODE_FULL:
        return
    if all(slot.key != event.key for slot in node.slots):
        return
    is_busy = any(slot.key != event.key and slot.key not in node.disk_waits for slot in node.slots)
    # On a shared machine the next node has the same disk, so draining a busy one only holds up the queue.
    if not (node.is_retiring or node.held_by or (is_busy and not node.capabilities.owns_machines)):
        state.note("node", node.id, "its disk is full, so it is retired")
        node_lifecycle.retire(state, node, Why.DISK_FULL())
