"""Moving a job between its lane and its places on nodes."""

from __future__ import annotations

from collections.abc import Sequence

from tidemill.core.money import billing
from tidemill.core.nodes import fleet
from tidemill.core.scheduling.waiting_jobs import WHOLE_JOB, Lane, Ticket, Wish
from tidemill.core.state import Node, State, Tenancy
from tidemill.model.jobs import Job, JobState, Outcome, Slot
from tidemill.model.nodes import NodeState
from tidemill.model.resources import Resources


def wish_of(state: State, job: Job, rank: int = WHOLE_JOB) -> Wish:
    wish = state.groups[job.submission.id].wish
    if job.least_scratch_bytes > wish.need.scratch_bytes:
        wish = wish._replace(need=wish.need._replace(scratch_bytes=job.least_scratch_bytes))
    if rank == WHOLE_JOB:
        return wish
    # An added rank must be able to reach the others.
    pools = (state.nodes[slot.node_id].pool for slot in job.slots if slot.attempt and not slot.ending)
    return wish._replace(nodes=1, pool=next(pools, wish.pool))


def enqueue(state: State, job: Job, rank: int = WHOLE_JOB) -> None:
    wish = wish_of(state, job, rank)
    lane = state.lanes.get(wish)
    if lane is None:
        lane = state.lanes[wish] = Lane(wish, wish.pools(state.policy))
    lane.tickets.add(Ticket.of(job, rank))
    if state.last_arrival_at != state.now:
        state.previous_arrival_at, state.last_arrival_at = state.last_arrival_at, state.now
    state.reschedule = True


def dequeue(state: State, job: Job, rank: int = WHOLE_JOB) -> None:
    ticket = Ticket.of(job, rank)
    wishes = [wish_of(state, job)] if rank == WHOLE_JOB else list(state.lanes)
    for wish in wishes:
        if (lane := state.lanes.get(wish)) and ticket in lane.tickets:
            lane.tickets.remove(ticket)
            _drop_if_empty(state, lane)
            state.reschedule = True


def granted_on(node: Node, wish: Wish) -> Resources:
    return node.capacity if wish.exclusive and not node.is_local else wish.need


def reserve(state: State, lane: Lane, nodes: Sequence[Node]) -> None:
    """Gives the lane's first ticket one node for each of its ranks. It starts when they all serve."""
    ticket = lane.tickets.pop(0)
    _drop_if_empty(state, lane)
    job = ticket.job
    for rank, node in zip(ticket.ranks, nodes, strict=True):
        granted = granted_on(node, lane.wish)
        slot = Slot(job.id, rank, node.id, node.room.take(granted))
        job.slots.append(slot)
        occupy(state, node, slot, Tenancy(job, granted, state.now))
        if node.state is NodeState.STOPPED:
            fleet.move(state, node, NodeState.RESUMING)
    state.save_job(job)
    state.startable[job.id] = job


def occupy(state: State, node: Node, slot: Slot, tenancy: Tenancy) -> None:
    node.slots[slot] = tenancy
    if _is_instructive(node, tenancy):
        state.pool_of(node).history.placed(tenancy.granted, tenancy.since)
    if node.idle_since is not None:
        node.idle_since = None
        state.save_node(node)
    billing.split_rate(state, node)
    fleet.index(state, node)


def vacate(state: State, slot: Slot) -> None:
    node = state.nodes[slot.node_id]
    tenancy = node.slots.pop(slot)
    node.disk_waits.pop(slot.key, None)
    node.room.give_back(tenancy.granted, slot.devices)
    if _is_instructive(node, tenancy):
        ending = slot.ending
        ended = ending is not None and ending.outcome not in (Outcome.LOST, Outcome.INTERRUPTED)
        left_at = ending.ended_at if ending else state.now
        state.pool_of(node).history.left(tenancy.granted, tenancy.since, left_at, ended=ended)
    billing.split_rate(state, node)
    fleet.index(state, node, gained_room=True)
    if state.policy.budget.per_user.hourly_usd is not None:
        state.supply_grew()


def withdraw(state: State, job: Job, rank: int = WHOLE_JOB) -> None:
    """Takes a job, or one added rank, out of its lane and off the nodes that are reserved for it."""
    dequeue(state, job, rank)
    for slot in [slot for slot in job.slots if not slot.attempt and rank in (WHOLE_JOB, slot.rank)]:
        job.slots.remove(slot)
        vacate(state, slot)
    state.save_job(job)


def send_back(state: State, slot: Slot) -> Job:
    """Puts a reserved job back in line, at its old place. A gang gives up all its nodes."""
    job = state.jobs[slot.job_id]
    rank = WHOLE_JOB if job.state is JobState.QUEUED else slot.rank
    withdraw(state, job, rank)
    enqueue(state, job, rank)
    return job


def evict(state: State, node: Node) -> list[Job]:
    """Sends back every job that is only reserved on the node."""
    return [send_back(state, slot) for slot in list(node.slots) if not slot.attempt and slot in node.slots]


def _is_instructive(node: Node, tenancy: Tenancy) -> bool:
    """The planner learns from the jobs that it places: those of one node that may share a rented machine."""
    spec = tenancy.job.spec
    return spec.nodes == 1 and not (node.is_local or spec.exclusive or spec.hold)


def _drop_if_empty(state: State, lane: Lane) -> None:
    if not lane.tickets:
        del state.lanes[lane.wish]
