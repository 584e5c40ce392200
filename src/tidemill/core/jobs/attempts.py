"""Starting a job's ranks, and judging how they ended."""

from __future__ import annotations

from dataclasses import replace

from tidemill.core import after_restore
from tidemill.core.effects import ReleaseAttempt, SetTimeout, StartAttempt, StopAttempt
from tidemill.core.events import AgentReady, AttemptEnded, ScaleAsked
from tidemill.core.jobs import job_lifecycle, keeps, progress
from tidemill.core.jobs.kinds import Response, kind_of
from tidemill.core.money import billing, funding, transfers
from tidemill.core.moves import moves
from tidemill.core.nodes import fleet, shared_gpus, upgrades
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling import reservations
from tidemill.core.state import State
from tidemill.model.jobs import (
    EXIT_TIDEMILL_FAILED,
    EXIT_TIMED_OUT,
    Ending,
    JobRecord,
    JobState,
    Outcome,
    Slot,
)
from tidemill.model.reasons import Reason, Why

MAX_INTERRUPTIONS = 10
MAX_WORKERS_LOST = 100  # an engine job's, in one attempt; no more are replaced
MAX_RANKS_EVER = 10_000
SCRATCH_GROWTH = 4
# Below the ephemeral ports, and above those of Ray's workers.
_MASTER_PORTS = range(20_000, 30_000)
_PORT_TRIES = 16
_EXIT_NOT_FOUND = 127
_NOT_ITS_FAULT = (Outcome.LOST, Outcome.INTERRUPTED, Outcome.NODE_FULL, Outcome.TAKEN)


def start_ready(state: State) -> None:
    """Starts each job whose reserved nodes all serve: a gang starts together or not at all."""
    queue = state.queue
    startable, queue.startable, queue.deferred = queue.deferred | queue.startable, {}, {}
    for job in startable.values():
        reserved = [slot for slot in job.slots if not slot.attempt]
        ready = [slot for slot in reserved if state.nodes[slot.node_id].is_serving]
        if ready and after_restore.blocks_start(state, job, state.nodes[ready[0].node_id].site):
            continue
        # After an absence, the budgets are not judged until the fleet has been listed.
        awaits_budget = state.awaits_listings and any(
            state.nodes[slot.node_id].capabilities.costs_money for slot in ready
        )
        if awaits_budget or upgrades.node_in_the_way(state, job, ready):
            queue.deferred[job.id] = job
            continue
        is_complete = job.state is JobState.RUNNING or len(ready) == len(reserved)
        if not (ready and is_complete and shared_gpus.are_checked(state, ready)):
            continue
        if job.state is JobState.QUEUED:
            _begin(state, job)
        elif kind_of(job.spec).restarts_ranks:
            job.attempts += 1  # a rank that comes back must not share its key with its former self
        for slot in ready:
            _start_rank(state, job, slot)


def on_attempt_ended(state: State, event: AttemptEnded) -> None:
    if (slot := state.jobs.running_slot(event.key)) and slot.node_id == event.node_id:
        state.nodes[slot.node_id].heard_at = state.now
        job = state.jobs[slot.job_id]
        end_rank(state, slot, event.ending)
        if event.kept_s:
            keeps.add(state, job, event)
    node = state.nodes.get(event.node_id) if event.kept_s else None
    is_kept = node is not None and any(keep.key == event.key for keep in node.kept)
    state.effects.append(ReleaseAttempt(event.node_id, event.key, is_kept))


def on_scale_asked(state: State, event: ScaleAsked) -> None:
    slot = state.jobs.running_slot(event.key)
    if slot and not slot.stop_asked and kind_of((job := state.jobs[slot.job_id]).spec).is_resizable:
        job.target_ranks = max(job.spec.nodes, min(event.ranks, job.spec.max_nodes))
        _resize(state, job)


def resynchronize(state: State, node: LiveNode, event: AgentReady) -> None:
    """Repeats what a broken link or a crash may have swallowed. Every message is safe to repeat."""
    node.heard_at = state.now
    known, ours = set(event.known), {slot.key for slot in node.slots}
    is_given_up = node.capabilities.has_hosts
    # These go first, since the starts below may be their reruns.
    state.effects += [StopAttempt(node.id, k, is_given_up=is_given_up) for k in event.known if k not in ours]
    for slot, allocation in list(node.slots.items()):
        if slot.attempt and allocation.job.revision:
            state.effects.append(SetTimeout(node.id, slot.key, allocation.job.spec.timeout_s))
        if not slot.attempt:
            state.queue.startable[slot.job_id] = allocation.job
        elif slot.key not in known and event.outdated:
            end_rank(state, slot, Ending(Outcome.LOST, None, state.now, cause=Why.AGENT_REPLACED()))
        elif slot.key not in known and after_restore.predates_restore(state, slot):
            end_rank(state, slot, Ending(Outcome.LOST, None, state.now, cause=Why.RESULT_NOT_IN_BACKUP()))
        elif slot.stop_asked:
            state.effects.append(StopAttempt(node.id, slot.key))
        elif (move := allocation.job.move) and move.is_stopping:
            state.effects.append(StopAttempt(node.id, slot.key, to_resume=True))
        elif slot.key not in known:
            state.effects.append(StartAttempt(allocation.job, slot, allocation.granted))


def add_rank(state: State, job: JobRecord, rank: int) -> None:
    job.wanted_ranks += (rank,)
    state.save_job(job)
    reservations.enqueue(state, job, rank)


def end_rank(state: State, slot: Slot, ending: Ending) -> None:
    """Only for a rank whose processes are known to be dead."""
    job, node = state.jobs[slot.job_id], state.nodes[slot.node_id]
    ended_at = max(min(ending.ended_at, state.now), slot.started_at or 0.0)
    slot.ending = replace(ending, ended_at=ended_at)
    if ending.outcome is Outcome.NODE_FULL:
        _reserve_more_scratch(job, node)
    billing.attempt_ended(state, node, slot, ended_at)
    node.busy_until = max(node.busy_until, ended_at)
    reservations.vacate(state, slot)
    state.pool_of(node).schedule.last_ending_at = state.now
    state.changes.attempts.append(slot)
    state.save_job(job)
    response = kind_of(job.spec).response_to(slot.rank, ending)
    if not any(other.is_running for other in job.slots):
        job_lifecycle.stop_ranks(state, job)
        progress.keep_saved(state, job)
        _conclude(state, job)
    elif job.move and job.move.is_stopping:
        pass  # the others are saving
    elif response is Response.STOP_OTHERS:
        job_lifecycle.stop_ranks(state, job)
    elif response is Response.RESIZE:
        _on_worker_ended(state, job, ending)


def _begin(state: State, job: JobRecord) -> None:
    job_lifecycle.move(state, job, JobState.RUNNING)
    if job.attempts:
        keeps.end_of_job(state, job.id)
    job.attempts += 1
    job.started_at = state.now if job.started_at is None else job.started_at
    job.target_ranks, job.workers_lost, job.boot_failures = job.spec.nodes, 0, 0
    nodes = [state.nodes[slot.node_id] for slot in job.slots]
    transfers.on_attempt_started(state, job, nodes[0])
    job.hosts = tuple(node.private_address or node.address for node in nodes)
    taken = {allocation.job.master_port for allocation in nodes[0].slots.values()}
    ports = (state.random.choice(_MASTER_PORTS) for _ in range(_PORT_TRIES))
    job.master_port = next((port for port in ports if port not in taken), _MASTER_PORTS[0])


def _start_rank(state: State, job: JobRecord, slot: Slot) -> None:
    node, kind = state.nodes[slot.node_id], kind_of(job.spec)
    if node.kept:
        keeps.before_start(state, node, job)
    slot.attempt, slot.started_at = job.attempts, state.now
    job.wanted_ranks = tuple(rank for rank in job.wanted_ranks if rank != slot.rank)
    if kind.restarts_ranks:
        job.slots = [other for other in job.slots if other is slot or other.rank != slot.rank]
    if kind.keeps_machines and node.capabilities.owns_machines:
        fleet.set_holder(state, node, job.spec.hold, slot.rank)
    elif kind.keeps_machines and node.capabilities.has_hosts:
        fleet.set_hold_ranks(state, node, job.spec.hold, {slot.rank, *node.hold_ranks.get(job.spec.hold, ())})
    billing.attempt_started(state, node, slot)
    state.save_job(job)
    state.changes.attempts.append(slot)
    state.effects.append(StartAttempt(job, slot, node.slots[slot].granted))


def _reserve_more_scratch(job: JobRecord, node: LiveNode) -> None:
    """For a job of one rank that meets a full disk again, so that fewer like it run together."""
    if job.interruptions and job.spec.nodes == 1 and not kind_of(job.spec).is_resizable:
        whole_bytes = node.capacity.scratch_bytes
        share_bytes = max(job.least_scratch_bytes, int(job.spec.need.share_of(node.capacity) * whole_bytes))
        job.least_scratch_bytes = min(SCRATCH_GROWTH * share_bytes, whole_bytes)


def _on_worker_ended(state: State, job: JobRecord, ending: Ending) -> None:
    """One that was drained stays away, and one that was lost is replaced."""
    if job.slots[0].ending or job.slots[0].stop_asked:
        return
    if ending.succeeded:
        job.target_ranks = max(job.spec.nodes, min(job.target_ranks, _rank_count(job)))
    if _rank_count(job) < job.target_ranks:
        job.workers_lost += 1
    _resize(state, job)


def _rank_count(job: JobRecord) -> int:
    """Those that run, and those that are still to come."""
    return sum(slot.is_running for slot in job.slots) + len(job.wanted_ranks)


def _resize(state: State, job: JobRecord) -> None:
    while job.wanted_ranks and _rank_count(job) > job.target_ranks:
        reservations.withdraw(state, job, job.wanted_ranks[-1])
        job.wanted_ranks = job.wanted_ranks[:-1]
    first = max([slot.rank for slot in job.slots] + list(job.wanted_ranks)) + 1
    if job.workers_lost <= MAX_WORKERS_LOST:
        for rank in range(first, min(first + job.target_ranks - _rank_count(job), MAX_RANKS_EVER)):
            add_rank(state, job, rank)
    state.save_job(job)


def _conclude(state: State, job: JobRecord) -> None:
    """Judges an attempt whose ranks have all ended."""
    kind, at = kind_of(job.spec), max(slot.ending.ended_at for slot in job.slots if slot.ending)
    bad = [(x.ending, x.rank) for x in kind.deciding_slots(job.slots) if x.ending and not x.ending.succeeded]
    if not bad:
        job_lifecycle.finish(state, job, JobState.SUCCEEDED, None, 0, at)
        return
    # A lost rank is the cause even if its peers noticed first; one that we stopped never is.
    ending, rank = min(
        bad,
        key=lambda p: (p[0].outcome not in _NOT_ITS_FAULT, p[0].outcome is Outcome.STOPPED, p[0].ended_at),
    )
    cause = reason_for(ending) if len(job.slots) == 1 else Why.IN_RANK(rank=rank, cause=reason_for(ending))
    if job.cancelling:
        job_lifecycle.finish(state, job, JobState.CANCELLED, job.reason, ending.exit_code, at)
    elif problem := _why_it_cannot_go_on(job):
        exit_code = EXIT_TIDEMILL_FAILED if ending.outcome is Outcome.STOPPED else _exit_code(ending)
        reason = Why.CANNOT_RESUME(detail=problem)
        job_lifecycle.finish(state, job, JobState.FAILED, reason, exit_code, at)
    elif moves.has_stopped(job):
        moves.conclude(state, job)
    elif ending.outcome is Outcome.UNFUNDED and funding.ended_too_soon(state, job, at):
        _rerun(state, job, Why.UNFUNDED_BY_MISTAKE(), at)
    elif ending.outcome in (Outcome.UNFUNDED, Outcome.EXPIRED):
        job_lifecycle.finish(state, job, JobState.CANCELLED, cause, ending.exit_code, at)
    elif ending.outcome is Outcome.TAKEN:  # it did not get to run, so this is no interruption
        job_lifecycle.requeue(state, job, Why.RERUN(cause=cause))
    elif ending.outcome is Outcome.INTERRUPTED and kind.reruns and any(x.checkpoint for x in job.slots):
        job_lifecycle.requeue(state, job, Why.RERUN(cause=cause), at_destination=True)  # it makes progress
    elif ending.outcome in _NOT_ITS_FAULT and kind.reruns:
        _rerun(state, job, cause, at)
    elif after_restore.was_stopped_by_lost_home(state, job):
        _undo_stop(state, job, ending, at)
    elif job.failures < job.spec.retries:
        job.failures, job.timeout_used_s = job.failures + 1, 0.0
        job_lifecycle.requeue(
            state, job, Why.RETRY(retry=job.failures, retries=job.spec.retries, cause=cause)
        )
    else:
        job_lifecycle.finish(state, job, JobState.FAILED, cause, _exit_code(ending), at)


def _why_it_cannot_go_on(job: JobRecord) -> str:
    """From this attempt's checkpoint it would skip the work whose files are missing, and then succeed."""
    if not (job.spec.resumable and any(slot.checkpoint for slot in job.slots)):
        return ""
    return next(filter(None, (slot.ending.result_problem for slot in job.slots if slot.ending)), "")


def _rerun(state: State, job: JobRecord, cause: Reason, at: float) -> None:
    job.interruptions += 1
    if job.interruptions <= MAX_INTERRUPTIONS:
        job_lifecycle.requeue(state, job, Why.RERUN(cause=cause))
    else:
        reason = Why.TOO_MANY_INTERRUPTIONS(count=job.interruptions, cause=cause)
        job_lifecycle.finish(state, job, JobState.FAILED, reason, EXIT_TIDEMILL_FAILED, at)


def _undo_stop(state: State, job: JobRecord, ending: Ending, at: float) -> None:
    """A cancel cannot be told from a pre-emption, except in a job that never runs again."""
    cause = Why.STOPPED_AFTER_BACKUP()
    if kind_of(job.spec).reruns:
        job_lifecycle.requeue(state, job, Why.RERUN(cause=cause))
    else:
        job_lifecycle.finish(state, job, JobState.CANCELLED, cause, ending.exit_code, at)


def _exit_code(ending: Ending) -> int:
    if ending.outcome in (Outcome.TIMED_OUT, Outcome.GPU_IDLE):
        return EXIT_TIMED_OUT
    if ending.outcome in (Outcome.ERROR, *_NOT_ITS_FAULT):
        return EXIT_TIDEMILL_FAILED
    return ending.exit_code or EXIT_TIDEMILL_FAILED


def reason_for(ending: Ending) -> Reason:
    if ending.outcome is Outcome.EXITED and ending.exit_code == _EXIT_NOT_FOUND and not ending.detail:
        return Why.COMMAND_NOT_FOUND(exit_code=ending.exit_code)
    return Why[ending.outcome.name](exit_code=ending.exit_code, detail=ending.detail, cause=ending.cause)
