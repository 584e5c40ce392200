"""GPUs that other people on a host are using. Its agent is asked just before each job is given one.

A host that has been quiet is asked before any job, since one that is sent to a dead host must wait for it.
"""

from __future__ import annotations

from collections.abc import Iterable

from tidemill.core.effects import CheckGpus
from tidemill.core.events import GpusReported
from tidemill.core.nodes import fleet
from tidemill.core.scheduling import reservations
from tidemill.core.state import Pool, State
from tidemill.model.jobs import Slot
from tidemill.model.reasons import Reason, Why
from tidemill.model.resources import Resources

QUIET_AFTER_S = 1.0
_MAX_GPUS_SHOWN = 4


def are_checked(state: State, slots: Iterable[Slot]) -> bool:
    """Whether these reserved ranks' hosts answered a moment ago, with their GPUs free. If not, it asks."""
    are_all_checked = True
    for slot in slots:
        node = state.nodes[slot.node_id]
        is_needed = slot.devices or state.now - node.heard_at > QUIET_AFTER_S
        if node.capabilities.has_hosts and is_needed and slot not in node.gpu_checks:
            node.gpu_checks[slot] = node.gpu_checks_asked = node.gpu_checks_asked + 1
            state.effects.append(CheckGpus(node.id, node.gpu_checks_asked, looks=bool(slot.devices)))
        are_all_checked &= not node.gpu_checks.get(slot)
    return are_all_checked


def on_reported(state: State, event: GpusReported) -> None:
    node = state.nodes.get(event.node_id)
    if node is None or not node.is_connected:
        return
    node.heard_at = state.now
    node.gpu_checks = {slot: 0 if n == event.check else n for slot, n in node.gpu_checks.items()}
    busy = {index: reason for index, reason in event.busy.items() if 0 <= index < len(node.room.gpus)}
    fleet.set_busy_gpus(state, node, busy)
    for slot, allocation in list(node.slots.items()):
        if slot.attempt or slot not in node.slots:
            continue
        if busy.keys().isdisjoint(slot.devices):
            state.queue.startable[slot.job_id] = allocation.job
        else:
            reservations.unreserve(state, slot)


def in_the_way(pool: Pool, need: Resources) -> Reason | None:
    """The busy GPUs that this need could have had."""
    nodes = (n for n in pool.nodes.values() if need.milligpus and n.is_connected and n.capacity.holds(need))
    found = [reason for node in nodes for reason in node.busy_gpus.values()]
    more = len(found[_MAX_GPUS_SHOWN:])
    return Why.GPUS_BUSY(gpus=found[:_MAX_GPUS_SHOWN], more=more) if found else None
