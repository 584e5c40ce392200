"""One pass over the waiting jobs: each job class tries its pools in order."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from tidemill.core import after_restore
from tidemill.core.cloud import limits, market
from tidemill.core.moves import preemption
from tidemill.core.nodes import hosts, node_lifecycle
from tidemill.core.scheduling import backfill, first_fit, overflow, purchasing, upsizing
from tidemill.core.scheduling.records import JobClass
from tidemill.core.spot import terms
from tidemill.core.state import Pool, State


def run_pass(state: State) -> None:
    state.reschedule = False
    if state.is_going_down:
        return
    for pool in state.pools.values():
        if pool.capabilities.has_hosts and not (state.is_down or _awaits_listing(state, pool)):
            hosts.keep_nodes(state, pool)
    blocked = _serve_all(state) if state.queue.classes else []
    overflow.move_to_free_nodes(state)
    for pool in state.pools.values():
        if pool.schedule.drain or blocked:
            mine = _funded(state, pool, [job_class for job_class in blocked if job_class.may_try(pool.name)])
            first = heapq.nsmallest(backfill.MAX_PROTECTED_JOB_CLASSES, mine, key=lambda each: each.head)
            backfill.make_room(state, pool, first)
            if first:
                upsizing.upsize(state, pool, first[0])
        if not state.queue.classes:
            pool.schedule.batch_opened_at = None
        first_fit.move_to_idle_nodes(state, pool)
        has_minimum = pool.policy.min_nodes and not pool.capabilities.has_hosts
        if has_minimum and not state.is_down and not _awaits_listing(state, pool):
            # A job that is about to buy goes first, or a warm node would be bought only to make room for it.
            buying = {*state.queue.classes.values()} - {*blocked}
            if not any(pool.name in job_class.pools for job_class in buying):
                purchasing.keep_warm(state, pool)
    preemption.make_way(state, blocked)


def on_configured(state: State) -> None:
    for name in state.policy.pools:
        state.pools[name].schedule.plan = None
    for job_class in state.queue.classes.values():
        job_class.pools, job_class.is_blocked = job_class.requirements.pools(state.policy), False
        job_class.packed_in_round.clear()


def on_woke(state: State) -> None:
    state.queue.last_arrival_at = state.queue.previous_arrival_at = state.queue.last_drain_at = -math.inf
    for pool in state.pools.values():
        pool.schedule.batch_opened_at, pool.schedule.last_ending_at = None, -math.inf


def _serve_all(state: State) -> list[JobClass]:
    """Returns the job classes that no pool could serve."""
    blocked = []
    to_try = {job_class: job_class.pools for job_class in state.queue.classes.values() if job_class.pools}
    while to_try:
        name = _next_pool(list(dict.fromkeys(to_try.values())))
        job_classes = [job_class for job_class, pools in to_try.items() if pools[0] == name]
        pool = state.pools[name]
        staying = {x for x in job_classes if after_restore.blocking_site(state, pool.policy.sites, x.pools)}
        if ready := [job_class for job_class in job_classes if job_class not in staying]:
            staying |= _serve(state, pool, ready)
        for job_class in job_classes:
            rest = to_try.pop(job_class)[1:]
            job_class.overflow_wait = None
            if not job_class.entries or job_class in staying:
                continue
            if rest and overflow.awaits_report(state, job_class, pool):
                continue
            if rest and not overflow.must_wait(state, job_class, pool):
                to_try[job_class] = rest
            else:
                job_class.is_blocked = True
                blocked.append(job_class)
    return blocked


def _next_pool(routes: Sequence[tuple[str, ...]]) -> str:
    """Where the queues allow it, a pool is served once, with all the job classes that will come to it."""
    later = {name for route in routes for name in route[1:]}
    return next((route[0] for route in routes if route[0] not in later), routes[0][0])


def _awaits_listing(state: State, pool: Pool) -> bool:
    if after_restore.blocking_site(state, pool.policy.sites):
        return True
    if pool.capabilities.costs_money:
        return state.awaits_listings
    return any(site.awaits_listing for site in state.sites_of(pool))


def _funded(state: State, pool: Pool, job_classes: list[JobClass]) -> list[JobClass]:
    if not state.spend.exhausted:
        return job_classes
    return [each for each in job_classes if not limits.out_of_money(state, pool, each.requirements.user)]


def _serve(state: State, pool: Pool, job_classes: list[JobClass]) -> set[JobClass]:
    """Returns the job classes that this pool may yet serve shortly, and that must not move on to the next."""
    if _awaits_listing(state, pool):
        return set(job_classes)
    market.want_offers(state, pool)
    if pool.offers is None and not pool.offers_problem:
        return set(job_classes)
    packer = first_fit.FirstFit(state, pool)
    if pool.capabilities.has_fixed_size:
        packer.pack(job_classes)
        while not pool.capabilities.has_hosts and purchasing.add_fixed_size_node(state, pool, job_classes):
            packer.pack(job_classes)
        return set()
    job_classes, buyers = _funded(state, pool, job_classes), {}
    terms.decide(state, pool, job_classes)
    patient = {job_class for job_class in job_classes if job_class.waits_for_spot(pool.name)}
    for job_class in patient:
        job_class.is_blocked = False  # so no room is made or kept for it
    for job_class in sorted(job_classes, key=lambda each: each.head) if limits.may_rent(state, pool) else ():
        may_buy = packer.backfill_limit.allows_buying(job_class)
        if may_buy and (name := purchasing.market_to_try(state, pool, job_class)):
            buyers[job_class] = name
    packer.pack([job_class for job_class in job_classes if job_class not in buyers])
    if buyers:
        # Warm nodes are paid for anyway.
        packer.pack_onto(list(buyers), node_lifecycle.warm_nodes(pool))
        purchasing.place_or_buy(state, pool, buyers, packer.backfill_limit)
    if not any(job_class.entries for job_class in buyers):
        pool.schedule.batch_opened_at = None
    return {*buyers, *patient}
