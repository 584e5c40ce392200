"""Every change to a node goes through here. Each one saves it, and mends the indexes and totals."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from enum import Enum
from typing import TypeVar

from tidemill.core.effects import Connect, Disconnect
from tidemill.core.money import billing, leases
from tidemill.core.nodes import node_notes
from tidemill.core.nodes.records import Allocation, LiveNode
from tidemill.core.state import State
from tidemill.core.timers import Timer
from tidemill.model.jobs import Slot
from tidemill.model.machines import Machine
from tidemill.model.nodes import (
    LINK_CHANGES,
    NODE_CHANGES,
    OBSERVED_CHANGES,
    RETIREMENT_CHANGES,
    WANTED_CHANGES,
    Keep,
    LinkState,
    NodeState,
    ObservedPower,
    Retirement,
    WantedPower,
)
from tidemill.model.reasons import Reason
from tidemill.model.resources import FreeResources

MAX_HOLDS_PER_HOST = 200  # that are remembered, since scripts may never release theirs
_Value = TypeVar("_Value", bound=Enum)


def add(state: State, node: LiveNode) -> None:
    """A new node, or one that is read from the store."""
    node.capabilities = state.capabilities_of(node.site)
    node.is_drained = node.name in state.nodes.drains
    state.nodes[node.id] = state.pool_of(node).nodes[node.id] = node
    if node.instance_id:
        state.site(node.site).nodes[node.instance_id] = node
    if node.held_by:
        state.nodes.held.setdefault(node.held_by, {})[node.held_rank] = node
    leases.on_added(state, node)
    _refresh(state, node, gained_room=True)


def want(state: State, node: LiveNode, to: WantedPower, reason: Reason | None) -> None:
    node.wanted = _checked(node, WANTED_CHANGES, node.wanted, to)
    if to is WantedPower.STOPPED:
        node.stop_wanted_at = state.now
    set_reason(state, node, reason)


def observe(state: State, node: LiveNode, to: ObservedPower) -> None:
    if to is not node.observed:
        node.observed = _checked(node, OBSERVED_CHANGES, node.observed, to)
        set_reason(state, node, node.reason)


def set_retirement(state: State, node: LiveNode, to: Retirement, reason: Reason) -> None:
    node.retirement = _checked(node, RETIREMENT_CHANGES, node.retirement, to)
    set_reason(state, node, reason)


def set_reason(state: State, node: LiveNode, reason: Reason | None) -> None:
    node.reason = reason
    state.save_node(node)
    _refresh(state, node)


def set_link(state: State, node: LiveNode, to: LinkState) -> None:
    node.link = _checked(node, LINK_CHANGES, node.link, to)
    if to is LinkState.CONNECTED:
        node.has_been_ready, node.link_problem, node.resumes = True, "", 0
        node.disk_waits.clear()  # each connection reports its own
        node.gpu_checks.clear()
    elif to is LinkState.SILENT:
        node.silent_since, node.waiting_since_s = state.now, state.site(node.site).clock_s(state.now)
    _refresh(state, node, gained_room=to is LinkState.CONNECTED)


def set_machine(state: State, node: LiveNode, machine: Machine) -> None:
    """Connects to a machine that was launched or started, or that is listed at another address."""
    node.instance_id = machine.instance_id
    node.address, node.private_address = machine.address, machine.private_address
    state.site(node.site).nodes[machine.instance_id] = node
    state.save_node(node)
    if node.link is LinkState.CLOSED:
        node.power_confirmed_at = state.now
        set_link(state, node, LinkState.BOOTING)
        observe(state, node, ObservedPower.RUNNING)
    elif node.is_connected:
        set_link(state, node, LinkState.SILENT)
    _connect(state, node)


def set_holder(state: State, node: LiveNode, name: str, rank: int = 0) -> None:
    held = state.nodes.held.get(node.held_by, {})
    if held.get(node.held_rank) is node:
        del held[node.held_rank]
        if not held:
            del state.nodes.held[node.held_by]
    node.held_by, node.held_rank = name, rank
    if name:
        state.nodes.held.setdefault(name, {})[rank] = node
    state.save_node(node)
    _index(state, node)


def set_hold_ranks(state: State, node: LiveNode, name: str, ranks: Collection[int]) -> None:
    others = [each for each in node.hold_ranks.items() if each[0] != name][-MAX_HOLDS_PER_HOST:]
    node.hold_ranks = dict([*others, (name, sorted(ranks))] if ranks else others)
    state.save_node(node)


def set_kept(state: State, node: LiveNode, kept: list[Keep]) -> None:
    node.kept = kept
    state.save_node(node)
    billing.split_rate(state, node)
    state.spend.needs_review = True
    state.touched_nodes[node.id] = node


def set_unreleased(state: State, node: LiveNode, unreleased: list[Keep]) -> None:
    node.unreleased = unreleased
    state.save_node(node)
    state.touched_nodes[node.id] = node


def set_drain(state: State, name: str, user: str | None) -> None:
    """`user` is None to end it."""
    state.changes.drains[name] = user
    if user is None:
        del state.nodes.drains[name]
    else:
        state.nodes.drains[name] = user
    for node in [each for each in state.nodes.values() if each.name == name]:
        node.is_drained = user is not None
        _index(state, node, gained_room=True)
    state.supply_grew()


def set_memory(state: State, node: LiveNode, memory_bytes: int) -> None:
    """For an empty node."""
    node.memory_bytes = memory_bytes
    node.room = FreeResources(node.capacity)
    state.save_node(node)


def set_runs_containers(state: State, node: LiveNode, runs_containers: bool) -> None:
    node.offer = replace(node.offer, runs_containers=runs_containers)
    state.save_node(node)


def set_lost_after(state: State, node: LiveNode, wanted_s: float | None, agent_s: float | None) -> None:
    node.lost_after_s, node.agent_lost_after_s = wanted_s, agent_s
    state.save_node(node)


def set_busy_gpus(state: State, node: LiveNode, busy: dict[int, Reason]) -> None:
    former, node.busy_gpus = node.busy_gpus, busy
    if former.keys() != busy.keys():
        node.room.withhold(former, -1)
        node.room.withhold(busy)
        _index(state, node, gained_room=True)  # either way: room may have been kept for a job that needs them


def reconnect(state: State, node: LiveNode) -> None:
    """So that its agent hears of a new setting."""
    if node.is_connected:
        set_link(state, node, LinkState.SILENT)
    if node.is_up:
        _connect(state, node)


def queue_call(state: State, node: LiveNode, action: str) -> None:
    node.power_confirmed_at = None
    state.touch_site(node.site).calls[action].waiting[node.instance_id] = None


def occupy(state: State, node: LiveNode, slot: Slot, allocation: Allocation) -> None:
    """A slot that is read back from the store keeps its GPUs."""
    slot.devices = node.room.take(allocation.granted, slot.devices or None)
    node.slots[slot] = allocation
    set_idle_since(state, node, None)
    billing.split_rate(state, node)
    _index(state, node)


def vacate(state: State, node: LiveNode, slot: Slot) -> Allocation:
    allocation = node.slots.pop(slot)
    node.departing.discard(slot)
    node.disk_waits.pop(slot.key, None)
    node.gpu_checks.pop(slot, None)
    node.room.give_back(allocation.granted, slot.devices)
    billing.split_rate(state, node)
    _index(state, node, gained_room=True)
    return allocation


def set_departing(state: State, node: LiveNode, slot: Slot, is_departing: bool) -> None:
    (node.departing.add if is_departing else node.departing.discard)(slot)
    _index(state, node, gained_room=not is_departing)


def set_idle_since(state: State, node: LiveNode, at: float | None) -> None:
    if at != node.idle_since:
        node.idle_since = at
        state.save_node(node)


def wake(state: State, node: LiveNode) -> None:
    """After a start or a sleep, its deadlines begin anew, and none of its times may lie ahead."""
    if node.state_since > state.now:
        node.state_since = state.now
        state.save_node(node)
    set_idle_since(state, node, node.idle_since and min(node.idle_since, state.now))
    node.power_confirmed_at = node.power_confirmed_at and min(node.power_confirmed_at, state.now)
    node.waiting_since_s, node.unlisted_since_s = state.site(node.site).watched_s, None
    node.silent_since = state.now
    if node.is_up:
        if not node.is_booting:
            set_link(state, node, LinkState.SILENT)
        _connect(state, node)
    _index(state, node, gained_room=True)


def _index(state: State, node: LiveNode, *, gained_room: bool = False) -> None:
    """Files the node where the scheduler looks, and has it reviewed at the end of the step."""
    pool = state.pool_of(node)
    if node.is_open:
        pool.open[node.id] = node
        if gained_room:
            pool.freed[node.id] = node
    else:
        pool.open.pop(node.id, None)
        pool.freed.pop(node.id, None)
    if node.is_booting:
        pool.starting[node.id] = node
    else:
        pool.starting.pop(node.id, None)
    leases.watch(state, node)
    state.reschedule = state.reschedule or gained_room
    state.touched_nodes[node.id] = node


def _connect(state: State, node: LiveNode) -> None:
    leases.lose_touch(state, node)
    if node.address:
        state.effects.append(Connect(node))


def _checked(node: LiveNode, changes: Mapping[_Value, set[_Value]], former: _Value, to: _Value) -> _Value:
    if to is not former and to not in changes[former]:
        raise AssertionError(f"{node.id} cannot go from {former} to {to}")
    return to


def _refresh(state: State, node: LiveNode, *, gained_room: bool = False) -> None:
    """Derives everything that follows from the node's power, link and retirement."""
    is_leaving = node.wanted is not WantedPower.RUNNING or node.observed is ObservedPower.TERMINATED
    if is_leaving and node.link is not LinkState.CLOSED:
        node.link, node.silent_since = LinkState.CLOSED, state.now
        state.effects.append(Disconnect(node.id))
    if has_moved := (to := node.derive_state()) is not node.state:
        _move(state, node, to)
    _recount(state, node)
    _index(state, node, gained_room=gained_room or has_moved)


def _move(state: State, node: LiveNode, to: NodeState) -> None:
    billing.advance(state, node, state.now)
    if node.link is LinkState.CLOSED:
        leases.lose_touch(state, node)
    former = node.state
    node.state, node.state_since = _checked(node, NODE_CHANGES, former, to), state.now
    node_notes.on_moved(state, node, former)
    node.waiting_since_s = state.site(node.site).clock_s(state.now)
    state.spend.needs_review |= bool(node.offer.total_hourly_usd)
    state.save_node(node)
    if to is NodeState.GONE:
        _remove(state, node)
    if to in (NodeState.GONE, NodeState.STOPPED, NodeState.READY):
        state.supply_grew()


def _recount(state: State, node: LiveNode) -> None:
    former, usage = node.usage, node.derive_usage()
    site, node.usage = state.site(node.site), usage
    state.nodes.counts[node.cap_pool] += usage.nodes - former.nodes
    site.used_millicpus[node.offer.quota_key] += usage.millicpus - former.millicpus
    state.spend.commit(usage.hourly_usd - former.hourly_usd)
    billing.update_rate(state, node)
    if (call := node.derive_call()) != node.needed_call:
        if node.needed_call:
            site.calls[node.needed_call].waiting.pop(node.instance_id, None)
        node.needed_call = call
        if call:
            queue_call(state, node, call)


def _remove(state: State, node: LiveNode) -> None:
    node.ended_at = state.now
    node.estimates = [each for each in node.estimates if each.less_usd or each.more_usd]
    set_holder(state, node, "")
    del state.nodes[node.id], state.pool_of(node).nodes[node.id]
    state.site(node.site).nodes.pop(node.instance_id, None)
    state.timers.clear(Timer.NODE, node.id)
    if node.id in state.nodes.drains:
        set_drain(state, node.id, None)
