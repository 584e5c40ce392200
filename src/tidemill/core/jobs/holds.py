"""Machines held by name. A hold is a job that runs no command, and whose cloud machines wait for it."""

from __future__ import annotations

from tidemill.core.events import HoldReleased, HoldRevived
from tidemill.core.jobs import attempts, job_lifecycle
from tidemill.core.nodes import fleet, node_lifecycle
from tidemill.core.state import State
from tidemill.model.jobs import JobState
from tidemill.model.reasons import Why


def on_released(state: State, event: HoldReleased) -> None:
    machines = list(state.nodes.held.get(event.name, {}).values())
    if job := state.jobs.holds.get(event.name):
        machines += [state.nodes[slot.node_id] for slot in job.slots if not slot.ending]
        job_lifecycle.cancel(state, job, Why.RELEASED())
    for node in [node for node in state.nodes.values() if event.name in node.hold_ranks]:
        fleet.set_hold_ranks(state, node, event.name, ())
    for node in machines:
        if node.capabilities.owns_machines:
            fleet.set_holder(state, node, "")
            node_lifecycle.retire(state, node, Why.HOLD_RELEASED(hold=event.name))


def on_revived(state: State, event: HoldRevived) -> None:
    job = state.jobs.holds.get(event.name)
    if job is None or job.state is not JobState.RUNNING or job.cancelling:
        return
    for rank in [slot.rank for slot in job.slots if slot.ending and slot.rank not in job.wanted_ranks]:
        attempts.add_rank(state, job, rank)
