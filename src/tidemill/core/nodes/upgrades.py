"""A local node whose agent is of another protocol makes way for a new one, and the two share the machine."""

from __future__ import annotations

from collections.abc import Sequence

from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import State
from tidemill.model.jobs import JobRecord, Slot


def node_in_the_way(state: State, job: JobRecord, slots: Sequence[Slot]) -> LiveNode | None:
    """The outdated node whose jobs still use what is reserved for this one."""
    if not slots or not (home := state.nodes[slots[0].node_id]).capabilities.is_controller_host:
        return None
    neighbours = list(state.site(home.site).nodes.values())
    outdated = [node for node in neighbours if node.is_being_replaced and node.has_attempts]
    for node in outdated:
        if job.spec.need.milligpus and any(slot.devices for slot in node.slots):
            return node
    old = next((node for node in outdated if node.cap_pool == home.cap_pool), None)
    if old is None:
        return None
    used = [
        allocation.granted
        for node in neighbours
        for slot, allocation in node.slots.items()
        if node.cap_pool == home.cap_pool and (slot.attempt or slot in slots)
    ]
    most = state.policy.pools.get(home.cap_pool, state.pool_of(home).policy).max_nodes
    fits = (
        sum(each.millicpus for each in used) <= most * home.capacity.millicpus
        and sum(each.memory_bytes for each in used) <= most * home.capacity.memory_bytes
    )
    return None if fits else old
