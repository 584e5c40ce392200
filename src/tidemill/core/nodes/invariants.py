"""What must be true of the nodes and their indexes after every step."""

from __future__ import annotations

from collections import Counter

from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import State
from tidemill.core.timers import Timer
from tidemill.model.nodes import LinkState, NodeState, ObservedPower, WantedPower
from tidemill.model.resources import Room


def check(state: State) -> None:
    nodes = state.nodes.values()
    for pool in state.pools.values():
        members = {node for node in nodes if node.pool == pool.name}
        assert {*pool.nodes.values()} == members, f"the nodes of {pool.name}"
        assert {*pool.open.values()} == {n for n in members if n.is_open}, f"the open nodes of {pool.name}"
        assert {*pool.starting.values()} == {n for n in members if n.is_booting}, f"the boots of {pool.name}"
        assert pool.freed.keys() <= pool.nodes.keys(), f"the freed nodes of {pool.name}"
    held = {(name, rank): node for name, ranks in state.nodes.held.items() for rank, node in ranks.items()}
    assert held == {(n.held_by, n.held_rank): n for n in nodes if n.held_by}, "the held nodes"
    assert state.nodes.counts == Counter(n.cap_pool for n in nodes if n.is_counted), "the node counts"
    placed = {(x, x.node_id) for job in state.jobs.values() for x in job.slots if not x.ending}
    assert placed == {(slot, node.id) for node in nodes for slot in node.slots}, "the slots on nodes"
    for node in nodes:
        _check_node(state, node)


def _check_node(state: State, node: LiveNode) -> None:
    assert node.state is not NodeState.GONE and node.pool in state.pools, f"{node.id} is not live"
    assert node.state is node.derive_state(), f"the state of {node.id}"
    should_be_up = node.wanted is WantedPower.RUNNING and node.observed is ObservedPower.RUNNING
    assert node.is_up == should_be_up, f"the link of {node.id}"
    assert node.usage == node.derive_usage(), f"the usage of {node.id}"
    assert node.needed_call == node.derive_call(), f"the call for {node.id}"
    room = Room(node.capacity)
    for slot, allocation in node.slots.items():
        room.take(allocation.granted, slot.devices)
    free = [(x.millicpus, x.memory_bytes, x.scratch_bytes, *x.gpus) for x in (room, node.room)]
    assert free[0] == free[1] and min(free[0]) >= 0, f"the free room of {node.id}"
    assert node.disk_waits.keys() <= {slot.key for slot in node.slots}, f"the disk waits of {node.id}"
    if node.is_retiring or node.state is NodeState.TERMINATING:
        assert all(slot.attempt for slot in node.slots), f"{node.id} is leaving, and has a reservation"
    is_idle = node.state in (NodeState.READY, NodeState.STOPPED) and not (node.slots or node.held_by)
    if is_idle or node.link is LinkState.SILENT:
        is_watched = node.id in state.touched_nodes or state.timers.is_set(Timer.NODE, node.id)
        assert is_watched, f"{node.id} waits with no timer"
