"""Ranks that wait for room on a disk: what people are told, and when their machine may stop meanwhile."""

from __future__ import annotations

from tidemill.common.formatting import describe_bytes, some_of
from tidemill.core.events import DiskWaitChanged
from tidemill.core.money.records import FLEET
from tidemill.core.nodes.records import STOPPING_OR_STOPPED, LiveNode
from tidemill.core.state import State
from tidemill.model.disks import DiskWait, DiskWaitKind
from tidemill.model.jobs import AttemptKey, JobRecord, Slot
from tidemill.model.reasons import Reason, Why

# Room often comes within moments, and a stop and a start take minutes.
MIN_WAIT_BEFORE_STOP_S = 30.0


def on_changed(state: State, event: DiskWaitChanged) -> None:
    slot = state.jobs.running_slot(event.key)
    if slot is None or slot.node_id != event.node_id:
        return
    node = state.nodes[slot.node_id]
    if event.what is None:
        node.disk_waits.pop(event.key, None)
    else:
        node.disk_waits[event.key] = DiskWait(event.what, event.size_bytes, state.now)
    state.touched_nodes[node.id] = node
    # Stored only for a node that may be stopped, and then cannot say it again.
    waiting_bytes = (
        event.size_bytes if event.what is DiskWaitKind.RESULTS and node.capabilities.has_lease else 0
    )
    if waiting_bytes != slot.waiting_bytes:
        slot.waiting_bytes = waiting_bytes
        state.save_job(node.slots[slot].job)


def restore(state: State, node: LiveNode, slot: Slot) -> None:
    """At a start, so that a stopped machine is not resumed for results that still do not fit."""
    if slot.waiting_bytes:
        node.disk_waits[slot.key] = DiskWait(DiskWaitKind.RESULTS, slot.waiting_bytes, state.now)


def has_waiting_results(node: LiveNode, slot: Slot) -> bool:
    wait = node.disk_waits.get(slot.key)
    return wait is not None and wait.what is DiskWaitKind.RESULTS


def holds_only_waiting_results(node: LiveNode) -> bool:
    """Then it has nothing to do until the home has room. A rank that is being stopped waits no longer."""
    return bool(node.disk_waits and node.slots) and all(
        has_waiting_results(node, slot) and not slot.stop_asked for slot in node.slots
    )


def stop_due_at(state: State, node: LiveNode) -> float:
    since = max(wait.since for wait in node.disk_waits.values())
    idle_s = 0.0 if FLEET in state.spend.exhausted else state.pool_of(node).policy.idle_timeout_s
    return since + max(idle_s, MIN_WAIT_BEFORE_STOP_S)


def reason(state: State, job: JobRecord) -> Reason | None:
    for slot in job.slots:
        node = state.nodes.get(slot.node_id)
        if node and (wait := node.disk_waits.get(slot.key)):
            if wait.what is DiskWaitKind.START:
                return Why.NO_DISK_TO_START(node=node.id, size_bytes=wait.size_bytes)
            if wait.what is DiskWaitKind.RESULTS:
                return Why.RESULTS_WAIT(node=node.id, size_bytes=wait.size_bytes)
            return Why.FILES_WAIT(node=node.id, size_bytes=wait.size_bytes)
    return None


def every_wait(state: State) -> list[tuple[LiveNode, AttemptKey, DiskWait]]:
    return [(node, key, wait) for node in state.nodes.values() for key, wait in node.disk_waits.items()]


def warnings(state: State) -> list[str]:
    waits, found = every_wait(state), []
    if for_home := [each for each in waits if each[2].what is not DiskWaitKind.START]:
        (jobs, nodes), size = _names(for_home), describe_bytes(sum(wait.size_bytes for *_, wait in for_home))
        is_paid = any(n.capabilities.costs_money and n.state not in STOPPING_OR_STOPPED for n, *_ in for_home)
        found.append(
            f"The home's disk has no room for {size} from job {jobs}, so the files wait on "
            f"{nodes}{', at the usual hourly cost' if is_paid else ''}. "
            "Free some space on that disk, or cancel a job to give its files up."
        )
    if starts := [each for each in waits if each[2].what is DiskWaitKind.START]:
        jobs, nodes = _names(starts)
        found.append(
            f"There is no room on the disk of {nodes} to start job {jobs}. "
            "That ends when other jobs have ended, or when you free some space there."
        )
    return found


def _names(waits: list[tuple[LiveNode, AttemptKey, DiskWait]]) -> tuple[str, str]:
    """Of the jobs, and of the nodes."""
    jobs, nodes = dict.fromkeys(key.job_id for _, key, _ in waits), dict.fromkeys(n.id for n, *_ in waits)
    return some_of(list(jobs), 1), some_of(list(nodes), 1)
