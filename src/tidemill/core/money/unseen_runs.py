"""Billing a machine that a listing shows to have run while the ledger had it as off."""

from __future__ import annotations

from tidemill.core.money import billing
from tidemill.core.nodes import fleet
from tidemill.core.state import Node, State
from tidemill.model.machines import Machine, MachineState
from tidemill.model.nodes import NodeState


def bill(state: State, node: Node, machine: Machine, asked_at: float) -> None:
    _bill_unseen_start(state, node, machine)
    _bill_refused_end(state, node, machine, asked_at)


def _bill_refused_end(state: State, node: Node, machine: Machine, asked_at: float) -> None:
    """It was taken for off, and has run on for longer than any listing is stale."""
    is_leaving = node.state in (NodeState.STOPPING, NodeState.TERMINATING) and node.powered_since is None
    is_stale = asked_at - node.usage_since < state.timings.visibility_s
    if is_leaving and machine.state is MachineState.RUNNING and not is_stale:
        # Its estimated power-off never was, and correcting it later would bill this time twice.
        node.estimates = [each for each in node.estimates if each.off_at != node.usage_since]
        with fleet.retallied(state, node):
            billing.power_on(state, node, node.usage_since)


def _bill_unseen_start(state: State, node: Node, machine: Machine) -> None:
    """Our own call whose answer was lost, or someone else's. The machine may have stopped again since."""
    former, started_at = node.started_at, machine.started_at
    if started_at is None or (former is not None and started_at <= former):
        return
    node.started_at = started_at
    state.save_node(node)
    if former is not None and node.powered_since and node.powered_off_at < started_at < node.powered_since:
        billing.move_power_on(state, node, started_at)  # only a repeat of our call was answered
    is_unbilled = node.powered_since is None and started_at > node.powered_on_at + state.timings.stale_state_s
    if former is not None and is_unbilled:
        node.usage_since = min(node.usage_since, started_at)
        with fleet.retallied(state, node):
            billing.power_on(state, node, min(started_at, state.now))
        state.spend.needs_closing = True
