"""Pausing a pool, or one of its regions, where machines cannot be launched or do not come up."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tidemill.core.cloud import market
from tidemill.core.cloud.records import Refusal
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


def pause_at(state: State, pool: Pool, site: str, for_s: float, problem: Reason) -> None:
    """Only that region, for longer each time, unless it is the last that works."""
    if site not in pool.policy.sites and pool.policy.max_nodes:
        return  # the pool has left it
    if not _set_aside_for_longer(state, pool, site, max(for_s, state.timings.sold_out_s), problem):
        others_s = [entry.until - state.now for entry in pool.sites_set_aside.values()]
        reopen_sites(state, pool)
        pause(state, pool, min([for_s, *others_s]), problem)


def has_other_site(state: State, pool: Pool, site: str) -> bool:
    """One that could be rented from, as far as is known."""
    priced = {pool.policy.site_of(offer) for offer in pool.offers or ()} or pool.policy.sites
    return any(
        name != site and name not in pool.sites_set_aside and not state.site(name).problem for name in priced
    )


def set_site_aside(state: State, pool: Pool, site: str, for_s: float, problem: Reason) -> bool:
    """Returns whether it did. The last region that works stays."""
    if len(pool.policy.sites) < 2 or site not in pool.policy.sites or not has_other_site(state, pool, site):
        return False
    region = next(region for region, name in pool.policy.region_sites.items() if name == site)
    reason, former = Why.REGION_LEFT_OUT(region=region, cause=problem), pool.sites_set_aside.get(site)
    until = max(state.now + for_s, former.until if former else 0.0)
    pool.sites_set_aside[site] = Refusal(until, reason)
    state.timers.set_no_later(Timer.REGION, pool.name, until)
    if former is None:
        state.note("pool", pool.name, reason)
        pool.offer_indexes.clear()
        state.supply_grew()
    return True


def on_region_due(state: State, name: str) -> None:
    if pool := state.pools.get(name):
        reopen_sites(state, pool, state.now)


def reopen_sites(state: State, pool: Pool, due_by: float = math.inf) -> None:
    kept = {site: entry for site, entry in pool.sites_set_aside.items() if entry.until > due_by}
    if len(kept) < len(pool.sites_set_aside):
        pool.sites_set_aside = kept
        pool.offer_indexes.clear()
        state.supply_grew()
    for entry in kept.values():
        state.timers.set_no_later(Timer.REGION, pool.name, entry.until)


def _set_aside_for_longer(state: State, pool: Pool, site: str, first_s: float, problem: Reason) -> bool:
    if site in pool.sites_set_aside:  # by another of the same round
        return True
    for_s = first_s * 2 ** min(pool.site_failures[site], _MAX_PAUSE_DOUBLINGS)
    is_set_aside = set_site_aside(state, pool, site, for_s, problem)
    pool.site_failures[site] += is_set_aside
    return is_set_aside


def on_new_work(state: State, _: object) -> None:
    """New work often follows a repair, so it earns each paused pool one more try."""
    for pool in state.pools.values():
        if is_paused(state, pool):
            pool.paused_until = min(pool.paused_until, pool.paused_at + state.timings.least_pause_s)
            state.timers.set_no_later(Timer.SUPPLY, "", max(state.now, pool.paused_until))


def came_up(pool: Pool, site: str) -> None:
    recovered(pool)
    del pool.site_failures[site]


def recovered(pool: Pool) -> None:
    pool.problem, pool.failed_rounds, pool.paused_until = None, 0, 0.0


def boot_failed(state: State, node: LiveNode, problem: Reason, evicted: Sequence[JobRecord]) -> None:
    pool = state.pool_of(node)
    others = (other for other in pool.nodes.values() if other is not node)
    if node.capabilities.has_hosts and any(other.takes_jobs for other in others):
        market.set_aside(state, state.site(node.site), node.offer, state.timings.long_pause_s, problem)
        return
    if not _set_aside_for_longer(state, pool, node.site, state.timings.long_pause_s, problem):
        reopen_sites(state, pool)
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
