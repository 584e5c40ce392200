"""Serving jobs for which machines could be bought: thrifty use of present nodes first, then the planner."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tidemill import planner
from tidemill.core.cloud import launches, limits, market
from tidemill.core.effects import PlanPurchases
from tidemill.core.events import Planned
from tidemill.core.nodes import node_lifecycle, pool_health
from tidemill.core.scheduling import batching, gangs, reservations
from tidemill.core.scheduling.backfill import Fence
from tidemill.core.scheduling.waiting_jobs import Lane, TypeFilter
from tidemill.core.state import ASLEEP, Node, PendingPlan, Pool, State
from tidemill.model.offers import Offer
from tidemill.model.resources import Resources, Room
from tidemill.planner.types import Demand, Purchase

# A stopped node is resumed in place of a launch unless it costs this many times as much.
RESUME_PRICE_RATIO = 4.0
# Jobs with no use for GPUs get a GPU machine only within this many times the price of their usual ones.
_IDLE_GPU_PRICE_RATIO = 2.0

Contents = list[tuple[Lane, int]]


def market_to_try(state: State, pool: Pool, lane: Lane) -> str | None:
    for name in market.markets_for(state, pool, lane.wish):
        if lane.refused_at_supply.get((pool.name, name)) != state.supply:
            return name
    return None


def shop(state: State, pool: Pool, shoppers: dict[Lane, str], fence: Fence) -> None:
    """`shoppers` are in their order, each with its market. Those found to be hopeless are marked so."""
    counters: dict[tuple[str, str, TypeFilter, str], list[Lane]] = {}
    by_user = state.policy.budget.per_user.hourly_usd is not None
    for lane, name in shoppers.items():
        if lane.wish.is_plain and lane.tickets:
            key = (name, lane.wish.market, lane.wish.types, lane.wish.user if by_user else "")
            counters.setdefault(key, []).append(lane)
    for key, lanes in counters.items():
        _fill(state, pool, key[0], lanes, fence)
    waiting = [lane for lane in shoppers if lane.tickets]
    if not waiting or pool.plan or (not waiting[0].wish.hold and batching.should_wait(state, pool, waiting)):
        return
    # Sets go first, being harder to place, unless a plain job is more urgent.
    urgent = max((lane.wish.priority for lane in waiting if lane.wish.is_plain), default=float("-inf"))
    sets = [lane for lane in waiting if not lane.wish.is_plain and lane.wish.priority >= urgent]
    for lane in sets:
        _buy_sets(state, pool, lane, shoppers[lane], fence)
    if not sets:
        key, lanes = next((key, lanes) for key, lanes in counters.items() if any(x.tickets for x in lanes))
        _buy(state, pool, key[0], [lane for lane in lanes if lane.tickets])
    state.reschedule = True


def on_planned(state: State, event: Planned) -> None:
    for pool in state.pools.values():
        if pool.plan and pool.plan.request_id == event.request_id:
            plan, pool.plan = pool.plan, None
            _carry_out(state, pool, plan, event.purchases)
            state.reschedule = True


def grow_local(state: State, pool: Pool, lanes: Sequence[Lane]) -> bool:
    """Adds one local node, if a waiting job could use it."""
    for lane in lanes if limits.may_rent(state, pool) else ():
        if lane.tickets and (offer := market.local_offer(state, pool, lane.wish)):
            launches.order(state, pool, offer, 1, lane.wish.user)
            return True
    return False


def keep_warm(state: State, pool: Pool) -> None:
    """Tops the pool up to min_nodes."""
    missing = pool.policy.min_nodes - len(node_lifecycle.warm_nodes(pool))
    if missing <= 0 or state.closing or limits.out_of_money(state, pool, ""):
        return
    # Room that was made for a job must not be filled again at once, only to be made again.
    if state.now < (calm_at := state.claimed_at + state.timings.sold_out_s):
        state.reschedule_at(calm_at)
        return
    market.want_offers(state, pool)
    offer = market.warm_offer(state, pool)
    if offer is None or pool_health.is_paused(state, pool) or state.site(pool.policy.site).blind:
        return
    for node in [node for node in pool.open.values() if node.state in ASLEEP and not node.slots][:missing]:
        if node.offer.hourly_usd > offer.hourly_usd:
            if not limits.may_rent(state, pool):
                node_lifecycle.doom(state, node, "it makes room for a cheaper warm node")
        elif node_lifecycle.resume_if_affordable(state, pool, node):
            missing -= 1
    missing = min(missing, 1) if pool_health.is_probing(pool) else missing
    while missing > 0 and not limits.affords(state, pool, "", [offer] * missing):
        missing -= 1
    if missing > 0 and limits.may_rent(state, pool):
        launches.order(state, pool, offer, missing, "")


def _demands(lanes: Sequence[Lane]) -> list[Demand]:
    return [Demand(lane.wish.need, len(lane.tickets)) for lane in lanes]


def _fill(state: State, pool: Pool, market_name: str, lanes: Sequence[Lane], fence: Fence) -> None:
    wish, last = lanes[0].wish, lanes[-1].head
    needs = [lane.wish.need for lane in lanes]
    least = Resources(
        min(need.millicpus for need in needs),
        min(need.memory_bytes for need in needs),
        min(need.milligpus for need in needs),
    )
    hosts = [
        node
        for node in pool.open.values()
        if node.room.fits(least) and wish.accepts(node.offer, pool.policy) and fence.allows(node, last)
    ]
    book = market.book(state, pool, market_name, wish.types)
    # Nodes that are up go first: a stopped one must not be resumed while one stands idle.
    for batch in ([n for n in hosts if n.state not in ASLEEP], [n for n in hosts if n.state in ASLEEP]):
        waiting = [lane for lane in lanes if lane.tickets]
        if not (batch and waiting):
            continue
        for fill in planner.fill(book, _demands(waiting), batch, state.now, pool.history.forecast(state.now)):
            _load(state, pool, batch[fill.host_index], [(waiting[fill.demand_index], fill.jobs)])


def _load(state: State, pool: Pool, node: Node, contents: Contents) -> None:
    for lane, count in contents:
        for _ in range(min(count, len(lane.tickets))):
            if not (node.room.fits(lane.wish.need) and limits.may_use(state, pool, node, lane.wish)):
                break
            reservations.reserve(state, lane, [node])


def _buy_sets(state: State, pool: Pool, lane: Lane, market_name: str, fence: Fence) -> None:
    while lane.tickets and limits.may_rent(state, pool):
        if not gangs.place_or_buy(state, pool, lane, fence, market_name):
            lane.refused_at_supply[pool.name, market_name] = state.supply
            return


def _buy(state: State, pool: Pool, market_name: str, lanes: list[Lane]) -> None:
    wish, timings, demands = lanes[0].wish, state.timings, _demands(lanes)
    book = market.book(state, pool, market_name, wish.types)
    headroom, forecast = limits.headroom(state, pool, wish.user), pool.history.forecast(state.now)
    state.plans_asked += 1
    plan = PendingPlan(state.plans_asked, market_name, lanes, state.supply)
    if (
        len(demands) <= timings.inline_plan_shapes
        and sum(d.jobs for d in demands) <= timings.inline_plan_jobs
    ):
        _carry_out(state, pool, plan, planner.buy(book, demands, headroom, forecast))
    else:
        pool.plan = plan
        state.effects.append(PlanPurchases(plan.request_id, book, demands, headroom, forecast))


def _carry_out(state: State, pool: Pool, plan: PendingPlan, purchases: Sequence[Purchase]) -> None:
    """Checks each purchase again, since jobs, limits and offers may have changed while it was planned."""
    user = plan.lanes[0].wish.user
    if not limits.may_rent(state, pool) or limits.out_of_money(state, pool, user):
        return
    site, on_sale = state.site(pool.policy.site), pool.offers or ()
    cart: dict[Offer, list[Contents]] = {}
    promised: Counter[Lane] = Counter()
    left = limits.headroom(state, pool, user)
    stale = resumed = False
    for purchase in purchases[:1] if pool_health.is_probing(pool) else purchases:
        offer, contents = purchase.offer, [(plan.lanes[index], count) for index, count in purchase.contents]
        if (
            not on_sale
            or market.refusal(site, offer)
            or any(promised[x] + n > len(x.tickets) for x, n in contents)
        ):
            stale = True
        elif not cart and _resume_instead(state, pool, offer, contents):
            resumed, left = True, limits.headroom(state, pool, user)
        elif not _wastes_gpus(state, pool, offer, contents) and (after := limits.spend(left, offer)):
            left = after
            cart.setdefault(offer, []).append(contents)
            for lane, count in contents:
                promised[lane] += count
    for offer, loads in cart.items():
        for node, contents in zip(launches.order(state, pool, offer, len(loads), user), loads, strict=True):
            _load(state, pool, node, contents)
    if not (cart or stale or resumed):
        for lane in plan.lanes:
            lane.refused_at_supply[pool.name, plan.market] = plan.supply


def _resume_instead(state: State, pool: Pool, offer: Offer, contents: Contents) -> bool:
    wish = contents[0][0].wish
    stopped = [
        node
        for node in pool.open.values()
        if node.state in ASLEEP
        and node.offer.hourly_usd <= RESUME_PRICE_RATIO * offer.hourly_usd
        and wish.accepts(node.offer, pool.policy)
        and _has_room(node.room.copy(), contents)
        and limits.may_use(state, pool, node, wish)
    ]
    if stopped:
        _load(state, pool, min(stopped, key=lambda node: (not node.slots, node.offer.hourly_usd)), contents)
    return bool(stopped)


def _has_room(room: Room, contents: Contents) -> bool:
    for lane, count in contents:
        for _ in range(count):
            if not room.fits(lane.wish.need):
                return False
            room.take(lane.wish.need)
    return True


def _wastes_gpus(state: State, pool: Pool, offer: Offer, contents: Contents) -> bool:
    """When their usual types are over quota or sold out, cpu jobs wait rather than rent GPUs at any price."""
    if not offer.capacity.milligpus or any(lane.wish.need.milligpus for lane, _ in contents):
        return False
    usual = market.book(state, pool, offer.market, contents[0][0].wish.types, nominal=True)
    usual_usd = sum((usual.cheapest(lane.wish.need) or offer).hourly_usd * count for lane, count in contents)
    return offer.hourly_usd > _IDLE_GPU_PRICE_RATIO * usual_usd
