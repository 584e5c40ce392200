"""Pausing a pool whose machines cannot be launched, or do not come up."""

from __future__ import annotations

from collections.abc import Sequence

from tidemill.core.cloud import market
from tidemill.core.effects import Notify
from tidemill.core.jobs import job_lifecycle
from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import Pool, State
from tidemill.core.timers import Timer
from tidemill.model.jobs import JobRecord
from tidemill.model.reasons import Reason, Why

ROUNDS_BEFORE_PAUSE = 3
_MAX_PAUSE_DOUBLINGS = 4


def is_paused(state: State, pool: Pool) -> bool:
    return state.now < pool.paused_until


def is_probing(pool: Pool) -> bool:
    """After a failure, one machine must come up before many are rented."""
    return pool.failed_rounds > 0


def pause(state: State, pool: Pool, for_s: float, problem: Reason) -> None:
    if problem != pool.problem or pool.paused_until == 0:
        state.note("pool", pool.name, Why.PAUSED(cause=problem))
        state.effects.append(Notify("pool_paused", pool.name, f"pool {pool.name} is paused: {problem}"))
    pool.problem, pool.paused_at, pool.paused_until = problem, state.now, state.now + for_s
    state.timers.set_no_later(Timer.SUPPLY, "", pool.paused_until)
    state.reschedule = True


def on_new_work(state: State, _: object) -> None:
    """New work often follows a repair, so it earns each paused pool one more try."""
    for pool in state.pools.values():
        if is_paused(state, pool):
            pool.paused_until = min(pool.paused_until, pool.paused_at + state.timings.least_pause_s)
            state.timers.set_no_later(Timer.SUPPLY, "", max(state.now, pool.paused_until))


def recovered(pool: Pool) -> None:
    pool.problem, pool.failed_rounds, pool.paused_until = None, 0, 0.0


def boot_failed(state: State, node: LiveNode, problem: Reason, evicted: Sequence[JobRecord]) -> None:
    pool = state.pool_of(node)
    others = (other for other in pool.nodes.values() if other is not node)
    if node.capabilities.has_hosts and any(other.takes_jobs for other in others):
        market.set_aside(state, state.site(node.site), node.offer, state.timings.long_pause_s, problem)
        return
    # Nodes that were launched together fail together: that is one round.
    if node.created_at >= pool.failed_at:
        pool.failed_rounds += 1
        pool.failed_at = state.now
    if pool.failed_rounds >= ROUNDS_BEFORE_PAUSE:
        doublings = min(pool.failed_rounds - ROUNDS_BEFORE_PAUSE, _MAX_PAUSE_DOUBLINGS)
        pause(state, pool, state.timings.long_pause_s * 2**doublings, problem)
    pool.problem = problem
    for job in evicted:
        job_lifecycle.count_boot_failure(state, job, problem, ROUNDS_BEFORE_PAUSE)
