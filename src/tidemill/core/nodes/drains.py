"""Taking a node out of service at a user's word, and back.

A host is drained by its name, so that the drain outlives its nodes. Any other node leaves once it is empty.
"""

from __future__ import annotations

from tidemill.core.events import DrainAsked, ResumeAsked
from tidemill.core.nodes import fleet
from tidemill.core.scheduling import reservations
from tidemill.core.state import State
from tidemill.model.reasons import Why


def on_drain_asked(state: State, event: DrainAsked) -> None:
    if event.name not in state.nodes.drains:
        state.note("node", event.name, Why.DRAINED(user=event.user))
        fleet.set_drain(state, event.name, event.user)
        for node in [each for each in state.nodes.values() if each.is_drained and not each.held_by]:
            reservations.evict(state, node)


def on_resume_asked(state: State, event: ResumeAsked) -> None:
    if event.name in state.nodes.drains:
        state.note("node", event.name, f"{event.user} resumed it")
        fleet.set_drain(state, event.name, None)
