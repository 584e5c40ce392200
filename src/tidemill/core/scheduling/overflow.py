"""When a job that finds no room in one pool may try the next.

The jobs of a class have waited for different times. So each job whose wait is over moves to a class of its
own kind with a larger `waited_s`, and a pass still looks only at classes. Nothing of this is stored: after a
start, each job's `queued_at` brings it to the same class again.
"""

from __future__ import annotations

from tidemill.core.cloud import limits
from tidemill.core.jobs import feasibility
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling import reservations
from tidemill.core.scheduling.records import JobClass, OverflowWait
from tidemill.core.scheduling.requirements import JobRequirements
from tidemill.core.state import Pool, State
from tidemill.core.timers import Timer
from tidemill.model.reasons import Why

MAX_MOVED_PER_STEP = 2500  # so that a large array makes no step long
_NEXT_STEP_S = 0.05


def must_wait(state: State, job_class: JobClass, pool: Pool) -> bool:
    """For a class that found no room in this pool, which is not its last. Notes the wait, and times it."""
    if not pool.policy.overflow_after_s:
        return False
    tried = job_class.pools[: job_class.pools.index(pool.name) + 1]
    awaited = [name for name in tried if _is_worth_waiting_for(state, state.pools[name], job_class)]
    wait_s = sum(state.pools[name].policy.overflow_after_s for name in awaited)
    if wait_s <= job_class.requirements.waited_s:
        return False
    job_class.overflow_wait = OverflowWait(wait_s, awaited, job_class.pools[len(tried) :])
    due_at = job_class.oldest.job.queued_at + wait_s
    state.timers.set_no_later(Timer.OVERFLOW, "", due_at if due_at > state.now else state.now + _NEXT_STEP_S)
    return True


def on_due(state: State, _: str) -> None:
    moves_left = MAX_MOVED_PER_STEP
    for job_class in list(state.queue.classes.values()):
        while moves_left and job_class.entries and (wait := job_class.overflow_wait):
            entry = job_class.oldest
            if entry.job.queued_at + wait.wait_s > state.now:
                break
            state.queue.pop(job_class, job_class.entries.index(entry))
            state.queue.add(
                job_class.requirements._replace(waited_s=wait.wait_s), entry, state.policy, state.now
            )
            moves_left -= 1
    state.reschedule = True


def unreported(state: State, pool: Pool, requirements: JobRequirements) -> str:
    """The name of a free machine that may soon turn out to have room. Renting can wait for its news."""
    node = _unreported_node(state, pool, requirements)
    return node.name if node else _awaited_host(pool)


def _unreported_node(state: State, pool: Pool, requirements: JobRequirements) -> LiveNode | None:
    for node in () if pool.capabilities.costs_money else pool.nodes.values():
        if state.now >= _report_due_at(state, node) or node.is_drained or node.is_retiring:
            continue
        running = (slot.key for slot in node.slots if slot.attempt)
        may_have_ended = any(not node.is_connected or key in node.ended_while_away for key in running)
        if (may_have_ended or node.is_out_of_reach) and node.capacity.holds(requirements.need):
            return node
    return None


def _awaited_host(pool: Pool) -> str:
    """One whose first login is under way. That ends by itself, and brings new offers."""
    offers = pool.offers if pool.capabilities.has_hosts and not pool.offers_problem else None
    return next((offer.host for offer in offers or () if offer.is_awaited), "")


def awaits_report(state: State, job_class: JobClass, pool: Pool) -> bool:
    if _awaited_host(pool):
        if not pool.fetching:
            state.reschedule_at(pool.offers_due_at)
        return True
    if node := _unreported_node(state, pool, job_class.requirements):
        state.reschedule_at(_report_due_at(state, node))
    return node is not None


def move_to_free_nodes(state: State) -> None:
    """Room on a free node that no waiting job can use goes to jobs whose rented machine is still booting."""
    renting = [pool for pool in state.pools.values() if pool.starting and pool.capabilities.costs_money]
    for node in list(state.touched_nodes.values()) if renting else ():
        if node.capabilities.costs_money or not (node.is_serving and node.is_open):
            continue
        waiting = state.queue.classes.values()
        if not any(node.pool in each.pools and node.capacity.holds(each.need) for each in waiting):
            for pool in renting:
                _take_reserved_jobs(state, node, pool)


def _take_reserved_jobs(state: State, node: LiveNode, pool: Pool) -> None:
    free = state.pool_of(node)
    for late in list(pool.starting.values()):
        for slot, (job, *_) in list(late.slots.items()):
            requirements = reservations.requirements_of(state, job)
            is_alone = requirements.is_packable and len(job.slots) == 1 and not slot.attempt
            fits = is_alone and requirements.fits_on(node, free.policy)
            if fits and limits.may_use(state, free, node, requirements):
                pools = requirements.pools(state.policy)
                if pool.name in pools and node.pool in pools[: pools.index(pool.name)]:
                    reservations.unreserve(state, slot)
                    reservations.reserve(state, state.queue.classes[requirements], [node])


def _report_due_at(state: State, node: LiveNode) -> float:
    """Counted from a start or a sleep, or from the first try to reach a new node."""
    since = node.state_since if node.is_booting else state.spend.woke_at
    return since + state.timings.reconnect_grace_s


def _is_worth_waiting_for(state: State, pool: Pool, job_class: JobClass) -> bool:
    if not pool.policy.overflow_after_s or limits.out_of_money(state, pool, job_class.requirements.user):
        return False
    if pool.offers is None:
        return True
    supply, could_hold = job_class.could_hold.get(pool.name, (None, False))
    if supply != state.supply:
        requirements = job_class.requirements.relaxed_for(state.policy)
        if mismatch := feasibility.mismatch(state, pool, requirements, pool.offers):
            is_sized = any(offer.capacity.millicpus for offer in pool.offers)
            could_hold = mismatch.has(Why.HOST_UNUSABLE) and not is_sized  # no host has answered yet
        else:
            could_hold = not feasibility.needed_drained_host(state, pool, requirements)
        job_class.could_hold[pool.name] = state.supply, could_hold
    return could_hold
