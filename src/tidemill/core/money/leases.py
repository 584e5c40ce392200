"""Billing a node while its agent is out of touch.

It counts as running only for as long as its lease or a listing shows that it was, and that cost is idle. When
the agent answers again, it says when its jobs ended and when the machine powered off, and both are put right.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tidemill.core.events import AgentReady, AttemptEnded, Woke
from tidemill.core.money import billing, estimates
from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import State
from tidemill.core.timers import Timer
from tidemill.model.jobs import AttemptKey
from tidemill.model.machines import ENDING, UP, Machine, MachineState
from tidemill.model.nodes import NodeState
from tidemill.model.offers import SPOT

# A machine that is listed as running counts as such for this long, which reaches the next listing.
_LISTING_HOLDS_S = 60.0
_LEAST_HEARTBEAT_S = 1.0
# By then a dead link has been noticed, so a message that is older has arrived.
_DELIVERED_S = 60.0


def on_woke(state: State, _: Woke) -> None:
    for node in state.nodes.values():
        _allow_for_last_connect(state, node)


def on_attempt_ended(state: State, event: AttemptEnded) -> None:
    """A spot machine stays up for a result until it hears that the controller has it."""
    if (node := state.nodes.get(event.node_id)) and node.offer.market == SPOT:
        node.released_at = state.now
        state.save_node(node)


def on_added(state: State, node: LiveNode) -> None:
    """For a new node, and for one that is read from the store."""
    node.usage_since = node.billed_to if node.powered_since is None else node.powered_since
    if node.lease_s is None:
        policy = state.pool_of(node).policy
        node.lease_s, node.hold_results_s = policy.lease_s, policy.hold_results_s
        node.jobs_changed_at = node.listed_at = node.billed_to
        if node.powered_since is None:
            node.powered_off_at = node.attempts_died_at = node.billed_to
    _allow_for_last_connect(state, node)
    lose_touch(state, node)


def _allow_for_last_connect(state: State, node: LiveNode) -> None:
    """The controller left while connecting to the node, and may have got through at the last moment."""
    if node.shared_to is None or not node.is_up:
        return
    # No connection restarts a machine whose lease had ended.
    if node.billed_to <= max(node.lease_renewed_at, node.renewed_by) + (node.lease_s or 0.0) + _DELIVERED_S:
        node.renewed_by = min(state.now, node.billed_to + state.timings.ledger_s)
        state.save_node(node)


def lose_touch(state: State, node: LiveNode) -> None:
    """As of `billed_to`, which is the last moment at which the link is known to have worked."""
    if node.shared_to is None and node.offer.total_hourly_usd:
        node.shared_to = node.lease_renewed_at = min(node.billed_to, state.now)
        if node.released_at is not None and node.lease_renewed_at - node.released_at > _DELIVERED_S:
            node.released_at = None
        if not node.slots and state.now - node.lease_renewed_at > (period_s := _heartbeat_s(state, node)):
            node.lease_renewed_at += period_s / 2
        node.running_until = billing.lease_end(node)
        billing.save(state, node)


def bill_until_silent(state: State, node: LiveNode) -> None:
    """The link worked until now."""
    if node.shared_to is None:
        billing.advance(state, node, state.now)
        lose_touch(state, node)


def power_off(state: State, node: LiveNode, machine: Machine | None = None) -> None:
    """The machine is not running. `machine` is how it is listed, if that is how we know."""
    bill_until_silent(state, node)
    estimates.power_off(state, node, machine)


def on_listed(state: State, node: LiveNode, machine: Machine, asked_at: float) -> None:
    """Bills what the listing shows even if it is stale: a run that the ledger lacks, or that goes on."""
    bill_unseen_start(state, node, machine)
    _bill_refused_end(state, node, machine, asked_at)
    if machine.state in UP:
        _on_listed_up(state, node, machine, asked_at)
    if node.powered_since is None and machine.state not in ENDING:
        billing.disk_seen(state, node, asked_at)


def _on_listed_up(state: State, node: LiveNode, machine: Machine, at: float) -> None:
    if node.powered_since is None:
        return
    if machine.state is MachineState.RUNNING:
        node.listed_at = at
    if node.shared_to is not None:
        if node.state is NodeState.PREPARING:
            node.lease_renewed_at = at  # its link is up, though its agent has not reported yet
        until = at + min(_LISTING_HOLDS_S, node.lease_s or 0.0)
        billing.bill_as_running_until(state, node, max(node.running_until, billing.lease_end(node), until))


def _bill_refused_end(state: State, node: LiveNode, machine: Machine, asked_at: float) -> None:
    """It was taken for off, and has run on for longer than any listing is stale."""
    is_leaving = node.state in (NodeState.STOPPING, NodeState.TERMINATING) and node.powered_since is None
    is_stale = asked_at - node.usage_since < state.timings.visibility_s
    if is_leaving and machine.state is MachineState.RUNNING and not is_stale:
        # Its estimated power-off never was, and correcting it later would bill this time twice.
        node.estimates = [each for each in node.estimates if each.off_at != node.usage_since]
        billing.power_on(state, node, node.usage_since)


def bill_unseen_start(state: State, node: LiveNode, machine: Machine) -> None:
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
        billing.power_on(state, node, min(started_at, state.now))
        state.spend.needs_closing = True


def on_agent_ready(state: State, event: AgentReady) -> None:
    node = state.nodes.get(event.node_id)
    # News that arrives with a Woke may be from before the sleep, and the agent is asked again.
    if node is None or not node.is_up or state.now == state.spend.woke_at:
        return
    bill_until_silent(state, node)
    if node.shared_to is None:
        return
    estimates.correct(state, node, event.power_offs, max(event.ended_at.values(), default=None))
    billing.bill_as_running_until(state, node, state.now)
    billing.advance(state, node, state.now)
    _share_by_report(state, node, dict.fromkeys(event.known, math.inf) | dict(event.ended_at))
    node.finished = [
        billing.label(slot) for slot in node.slots if slot.attempt and slot.key in event.ended_at
    ]
    billing.resume_sharing(state, node)
    node.released_at = state.now if event.ended_at and node.offer.market == SPOT else None
    watch(state, node)


def _share_by_report(state: State, node: LiveNode, ends: Mapping[AttemptKey, float]) -> None:
    """An attempt that the agent does not know never reached it."""
    since = node.shared_to or 0.0
    ended_at = {slot: ends.get(slot.key, since) for slot in billing.paying_slots(node)}
    for at in sorted({*ended_at.values()}):
        billing.share_until(state, node, at)
        node.finished = node.finished + [billing.label(slot) for slot, end in ended_at.items() if end == at]
        node.jobs_changed_at = node.shared_to or 0.0


def watch(state: State, node: LiveNode) -> None:
    """An idle node's lease runs from when the controller left, so the store must know that time."""
    if node.shared_to is None and node.offer.total_hourly_usd and not node.has_attempts:
        period_s = _heartbeat_s(state, node)
        if period_s < state.timings.ledger_s:
            # On a common grid, so that nodes share a commit.
            state.timers.set_no_later(Timer.HEARTBEAT, node.id, (state.now // period_s + 1) * period_s)


def on_heartbeat(state: State, node_id: str) -> None:
    if (node := state.nodes.get(node_id)) and node.shared_to is None:
        billing.advance(state, node, state.now)
        watch(state, node)


def _heartbeat_s(state: State, node: LiveNode) -> float:
    run_s = node.billed_to - (node.powered_since or node.billed_to) + (node.lease_s or 0.0)
    wanted_s = max(state.timings.heartbeat_share * run_s, _LEAST_HEARTBEAT_S)
    return state.timings.ledger_s if wanted_s >= state.timings.ledger_s else 2.0 ** int(math.log2(wanted_s))
