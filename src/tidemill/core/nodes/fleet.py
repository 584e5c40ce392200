"""The one place where a node changes state, and the totals and indexes that follow from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tidemill.core.effects import START, STOP, TERMINATE, Connect, Disconnect
from tidemill.core.money import billing, estimates, leases
from tidemill.core.nodes import upgrades
from tidemill.core.state import COMING_UP, LINKED, Node, State
from tidemill.core.timers import Alarm
from tidemill.model.machines import Machine, MachineState
from tidemill.model.nodes import NODE_CHANGES, NodeState
from tidemill.model.reasons import Reason

POWER_ACTIONS = {NodeState.STOPPING: STOP, NodeState.RESUMING: START, NodeState.TERMINATING: TERMINATE}
_ROUNDING_USD = 1e-9


def add(state: State, node: Node) -> None:
    node.capabilities = state.capabilities_of(node.site)
    state.nodes[node.id] = state.pool_of(node).nodes[node.id] = node
    if node.instance_id:
        state.site(node.site).nodes[node.instance_id] = node
    if node.held_by:
        state.held.setdefault(node.held_by, {})[node.held_rank] = node
    leases.take_up(state, node)
    _tally(state, node, +1)
    index(state, node, gained_room=True)


@contextmanager
def retallied(state: State, node: Node) -> Iterator[None]:
    """Goes around any change to what a node costs or counts against."""
    _tally(state, node, -1)
    yield
    _tally(state, node, +1)
    state.save_node(node)


def move(state: State, node: Node, to: NodeState, reason: Reason | None = None) -> None:
    if to not in NODE_CHANGES[node.state]:
        raise AssertionError(f"{node.id} cannot go from {node.state.value} to {to.value}")
    site = state.site(node.site)
    if node.state in POWER_ACTIONS:
        site.power[POWER_ACTIONS[node.state]].waiting.pop(node.instance_id, None)
    if node.state in LINKED and to not in LINKED:
        node.linked, node.silent_since, node.written_off = False, None, False
        state.effects.append(Disconnect(node.id))
    billing.advance(state, node, state.now)
    if to not in LINKED:
        leases.lose_touch(state, node)
    with retallied(state, node):
        node.state, node.state_since, node.reason = to, state.now, reason
    node.stopped_itself = False
    node.waiting_mark_s = site.clock_s(state.now)
    if to in POWER_ACTIONS:
        ask_for_power(state, node)
    if to is NodeState.GONE:
        _forget(state, node)
    if to in (NodeState.GONE, NodeState.STOPPED, NodeState.READY):
        state.supply_grew()
    index(state, node, gained_room=True)


def ask_for_power(state: State, node: Node) -> None:
    """Puts the node in line for the call that its state needs."""
    node.answered_at = None
    site = state.touched_sites[node.site] = state.site(node.site)
    site.power[POWER_ACTIONS[node.state]].waiting[node.instance_id] = None


def power_answered(state: State, node: Node, machine: Machine | None = None) -> None:
    """The provider has the node on its way down, whoever asked."""
    state.site(node.site).power[POWER_ACTIONS[node.state]].waiting.pop(node.instance_id, None)
    node.answered_at = node.answered_at or state.now
    power_off(state, node, machine)


def power_off(state: State, node: Node, machine: Machine | None = None) -> None:
    """`machine` is how it is listed, if that is how we know."""
    leases.on_link_lost(state, node.id)
    with retallied(state, node):
        estimates.power_off(state, node, machine)


def connect(state: State, node: Node) -> None:
    node.linked = False
    leases.lose_touch(state, node)
    if node.address:
        state.effects.append(Connect(node))


def index(state: State, node: Node, *, gained_room: bool = False) -> None:
    """Files the node where the scheduler looks, and has it reviewed at the end of the step."""
    pool = state.pool_of(node)
    if is_open(node):
        pool.open[node.id] = node
        if gained_room:
            pool.freed[node.id] = node
    else:
        pool.open.pop(node.id, None)
        pool.freed.pop(node.id, None)
    if node.state in COMING_UP:
        pool.coming[node.id] = node
    else:
        pool.coming.pop(node.id, None)
    leases.watch(state, node)
    state.reschedule = state.reschedule or gained_room
    state.touched_nodes[node.id] = node


def set_holder(state: State, node: Node, name: str, rank: int = 0) -> None:
    held = state.held.get(node.held_by, {})
    if held.get(node.held_rank) is node:
        del held[node.held_rank]
        if not held:
            del state.held[node.held_by]
    node.held_by, node.held_rank = name, rank
    if name:
        state.held.setdefault(name, {})[rank] = node
    state.save_node(node)
    index(state, node)


def is_open(node: Node) -> bool:
    # A stop can take minutes, in which a job could have had any other node.
    return node.takes_jobs and node.room.millicpus > 0 and node.state is not NodeState.STOPPING


def quota_millicpus(node: Node) -> int:
    return node.offer.capacity.millicpus if node.state is not NodeState.STOPPED and is_counted(node) else 0


def is_counted(node: Node) -> bool:
    """Against the limits. A machine that is stuck shutting down must not hold its place for ever."""
    return node.overdue_as != MachineState.SHUTTING_DOWN.value and not upgrades.has_made_way(node)


def committed_hourly_usd(node: Node) -> float:
    """What it counts for against the hourly budget."""
    is_off = node.state is NodeState.STOPPED or not is_counted(node)
    return node.offer.disk_hourly_usd if is_off else node.offer.total_hourly_usd


def _forget(state: State, node: Node) -> None:
    node.ended_at = state.now
    node.estimates = [each for each in node.estimates if each.less_usd or each.more_usd]
    set_holder(state, node, "")
    del state.nodes[node.id], state.pool_of(node).nodes[node.id]
    state.site(node.site).nodes.pop(node.instance_id, None)
    state.timers.clear(Alarm.NODE, node.id)


def _tally(state: State, node: Node, sign: int) -> None:
    if node.state is NodeState.GONE:
        return
    offer, spend = node.offer, state.spend
    state.node_counts[node.cap_pool] += sign * is_counted(node)
    state.site(node.site).used_millicpus[offer.market, offer.quota_group] += sign * quota_millicpus(node)
    if offer.total_hourly_usd:
        committed = committed_hourly_usd(node)
        spend.committed_hourly_usd = _plus(spend.committed_hourly_usd, sign * committed)
        billed = billing.billed_hourly_usd(node)
        spend.rates[billing.FLEET] = _plus(spend.rates.get(billing.FLEET, 0.0), sign * billed)
        spend.needs_review = True


def _plus(total_usd: float, change_usd: float) -> float:
    total_usd += change_usd
    return total_usd if total_usd > _ROUNDING_USD else 0.0
