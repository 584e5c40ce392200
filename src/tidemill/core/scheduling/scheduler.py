"""One pass over the waiting jobs: each lane tries its pools in order."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from tidemill.core import reconciliation
from tidemill.core.cloud import limits, market
from tidemill.core.nodes import node_lifecycle
from tidemill.core.scheduling import backfill, first_fit, purchasing, upsizing
from tidemill.core.scheduling.waiting_jobs import Lane
from tidemill.core.state import Pool, State


def run_pass(state: State) -> None:
    state.reschedule = False
    if state.closing:
        return
    stuck = _serve_all(state) if state.lanes else []
    for pool in state.pools.values():
        if pool.claim or stuck:
            mine = (
                x for x in stuck if pool.name in x.pools and not limits.out_of_money(state, pool, x.wish.user)
            )
            first = heapq.nsmallest(backfill.MAX_PROTECTED_LANES, mine, key=lambda lane: lane.head)
            backfill.make_room(state, pool, first)
            upsizing.trade_up(state, pool, first)
        if not state.lanes:
            pool.batch_opened_at = None
        first_fit.move_to_idle_nodes(state, pool)
        # A job that is about to buy goes first, or a warm node would be bought only to make room for it.
        if (
            pool.policy.min_nodes
            and not state.is_down
            and not _must_look_first(state, pool)
            and not any(pool.name in lane.pools for lane in {*state.lanes.values()} - {*stuck})
        ):
            purchasing.keep_warm(state, pool)


def _serve_all(state: State) -> list[Lane]:
    """Returns the lanes that no pool could serve."""
    stuck = []
    to_try = {lane: lane.pools for lane in state.lanes.values() if lane.pools}
    while to_try:
        name = _next_pool(list(dict.fromkeys(to_try.values())))
        lanes = [lane for lane, pools in to_try.items() if pools[0] == name]
        pool = state.pools[name]
        lingering = {x for x in lanes if reconciliation.blocking_site(state, pool.policy.site, x.pools)}
        if free := [lane for lane in lanes if lane not in lingering]:
            lingering |= _serve(state, pool, free)
        for lane in lanes:
            rest = to_try.pop(lane)[1:]
            if not lane.tickets or lane in lingering:
                continue
            if rest:
                to_try[lane] = rest
            else:
                lane.stuck = True
                stuck.append(lane)
    return stuck


def _next_pool(routes: Sequence[tuple[str, ...]]) -> str:
    """Where the queues allow it, a pool is served once, with all the lanes that will come to it."""
    later = {name for route in routes for name in route[1:]}
    return next((route[0] for route in routes if route[0] not in later), routes[0][0])


def _must_look_first(state: State, pool: Pool) -> bool:
    if reconciliation.blocking_site(state, pool.policy.site):
        return True
    return state.site(pool.policy.site).blind if pool.policy.is_local else state.is_blind


def _serve(state: State, pool: Pool, lanes: list[Lane]) -> set[Lane]:
    """Returns the lanes that this pool may yet serve shortly, and that must not move on to the next."""
    if _must_look_first(state, pool):
        return set(lanes)
    market.want_offers(state, pool)
    if pool.offers is None and not pool.offers_problem:
        return set(lanes)
    packer = first_fit.Packer(state, pool)
    if pool.policy.is_local:
        packer.pack(lanes)
        while purchasing.grow_local(state, pool, lanes):
            packer.pack(lanes)
        return set()
    if state.purse.exhausted:
        lanes = [lane for lane in lanes if not limits.out_of_money(state, pool, lane.wish.user)]
    shoppers: dict[Lane, str] = {}
    for lane in sorted(lanes, key=lambda lane: lane.head) if limits.may_rent(state, pool) else ():
        if packer.fence.allows_buying(lane) and (name := purchasing.market_to_try(state, pool, lane)):
            shoppers[lane] = name
    packer.pack([lane for lane in lanes if lane not in shoppers])
    if shoppers:
        # Warm nodes are paid for anyway.
        packer.pack_onto(list(shoppers), node_lifecycle.warm_nodes(pool))
        purchasing.shop(state, pool, shoppers, packer.fence)
    if not any(lane.tickets for lane in shoppers):
        pool.batch_opened_at = None
    return set(shoppers)
