"""Serving jobs for which machines could be bought: thrifty use of present nodes first, then the planner."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from tidemill import planner
from tidemill.core.cloud import launches, limits, market
from tidemill.core.effects import PlanPurchases
from tidemill.core.events import Planned
from tidemill.core.nodes import fleet, node_lifecycle, pool_health
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling import batching, cached_inputs, gangs, reservations
from tidemill.core.scheduling.backfill import BackfillLimit
from tidemill.core.scheduling.records import JobClass, PendingPlan
from tidemill.core.scheduling.requirements import TypeFilter
from tidemill.core.state import Pool, State
from tidemill.model.nodes import NodeState, WantedPower
from tidemill.model.offers import Offer
from tidemill.model.reasons import Why
from tidemill.model.resources import Resources
from tidemill.planner.fitting import all_fit
from tidemill.planner.headroom import after
from tidemill.planner.offer_index import OfferIndex
from tidemill.planner.types import Demand, Purchase

# A stopped node is resumed in place of a launch unless it costs this many times as much.
RESUME_PRICE_RATIO = 4.0
# Jobs with no use for GPUs get a GPU machine only within this many times the price of their usual ones.
_IDLE_GPU_PRICE_RATIO = 2.0

Contents = list[tuple[JobClass, int]]


def market_to_try(state: State, pool: Pool, job_class: JobClass) -> str | None:
    terms = job_class.terms.get(pool.name)
    for name in terms.regions if terms else market.markets_for(state, pool, job_class.requirements):
        if job_class.refused_at_supply.get((pool.name, name)) != state.supply:
            return name
    return None


def place_or_buy(
    state: State, pool: Pool, buyers: dict[JobClass, str], backfill_limit: BackfillLimit
) -> None:
    """`buyers` are in their order, each with its market. Those found to be hopeless are marked so."""
    # The classes that one plan can serve, by market and then by all else that they must share.
    groups: dict[tuple[str, str, TypeFilter, str], list[JobClass]] = {}
    by_user = state.policy.budget.per_user.hourly_usd is not None
    for job_class, name in buyers.items():
        if (wants := job_class.requirements).is_packable and job_class.entries:
            key = (name, wants.market, job_class.types_in(pool.name, name), wants.user if by_user else "")
            groups.setdefault(key, []).append(job_class)
    for key, group in groups.items():
        _use_present_nodes(state, pool, key[0], group, backfill_limit)
    waiting = _waiting(buyers)
    if not waiting or pool.schedule.plan or batching.should_wait(state, pool, waiting[0]):
        return
    # Sets go first, being harder to place, unless a packable job is more urgent.
    urgent = max((x.requirements.priority for x in waiting if x.requirements.is_packable), default=-math.inf)
    sets = [x for x in waiting if not x.requirements.is_packable and x.requirements.priority >= urgent]
    for job_class in sets:
        _buy_sets(state, pool, job_class, buyers[job_class], backfill_limit)
    if not sets:
        first = next(filter(None, map(_waiting, groups.values())))
        _buy(state, pool, buyers[first[0]], first)
    state.reschedule = True


def on_planned(state: State, event: Planned) -> None:
    for pool in state.pools.values():
        if pool.schedule.plan and pool.schedule.plan.request_id == event.request_id:
            plan, pool.schedule.plan = pool.schedule.plan, None
            _order(state, pool, plan, event.purchases)
            state.reschedule = True


def add_fixed_size_node(state: State, pool: Pool, job_classes: Sequence[JobClass]) -> bool:
    """If a waiting job could use one. Returns whether it did."""
    for job_class in job_classes if limits.may_rent(state, pool) else ():
        if job_class.entries and (offer := market.cheapest(state, pool, job_class.requirements)):
            launches.order(state, pool, offer, 1, job_class.requirements.user)
            return True
    return False


def keep_warm(state: State, pool: Pool) -> None:
    """Tops the pool up to min_nodes."""
    missing = pool.policy.min_nodes - len(node_lifecycle.warm_nodes(pool))
    if missing <= 0 or state.is_going_down or limits.out_of_money(state, pool, ""):
        return
    # Room that was made for a job must not be filled again at once, only to be made again.
    if state.now < (calm_at := state.queue.last_drain_at + state.timings.sold_out_s):
        state.reschedule_at(calm_at)
        return
    market.want_offers(state, pool)
    offer = market.warm_offer(state, pool)
    if offer and len(pool.policy.sites) > 1:  # its region's quota may be used up
        alike = market.offer_index(state, pool, offer.market).holding(offer.capacity)
        same_type = (each for each in alike if each.instance_type == offer.instance_type)
        offer = next((each for each in same_type if limits.affords(state, pool, "", [each])), offer)
    if offer is None or pool_health.is_paused(state, pool) or state.site_of(pool, offer).awaits_listing:
        return
    for node in [n for n in pool.open.values() if n.state is NodeState.STOPPED and not n.slots][:missing]:
        if node.offer.hourly_usd > offer.hourly_usd:
            if not limits.may_rent(state, pool):
                node_lifecycle.retire(state, node, Why.MAKES_ROOM_FOR_WARM_NODE())
        elif limits.affords(state, pool, "", (), [node]):
            fleet.want(state, node, WantedPower.RUNNING, None)
            missing -= 1
    missing = min(missing, 1) if pool_health.is_probing(pool) else missing
    while missing > 0 and not limits.affords(state, pool, "", [offer] * missing):
        missing -= 1
    if missing > 0 and limits.may_rent(state, pool):
        launches.order(state, pool, offer, missing, "")


def _waiting(job_classes: Iterable[JobClass]) -> list[JobClass]:
    return [job_class for job_class in job_classes if job_class.entries]


def _demands(job_classes: Sequence[JobClass]) -> list[Demand]:
    return [Demand(job_class.need, len(job_class.entries)) for job_class in job_classes]


def _use_present_nodes(
    state: State, pool: Pool, market_name: str, job_classes: Sequence[JobClass], backfill_limit: BackfillLimit
) -> None:
    requirements, last = job_classes[0].requirements, job_classes[-1].head
    least = Resources(
        min(each.need.millicpus for each in job_classes),
        min(each.need.memory_bytes for each in job_classes),
        min(each.need.milligpus for each in job_classes),
    )
    fit = (node for node in pool.open.values() if node.room.fits(least))
    hosts = [n for n in fit if requirements.accepts(n.offer, pool.policy) and backfill_limit.allows(n, last)]
    running = [node for node in hosts if node.state is not NodeState.STOPPED]
    stopped = [node for node in hosts if node.state is NodeState.STOPPED]
    offer_index = market.offer_index(
        state, pool, market_name, job_classes[0].types_in(pool.name, market_name)
    )
    for nodes in (running, stopped):  # a stopped node must not be resumed while another stands idle
        _use_nodes_with_inputs(state, pool, offer_index, job_classes, nodes)
        if nodes and (waiting := _waiting(job_classes)):
            forecast = pool.schedule.history.forecast(state.now)
            can_move = all(each.entries[at].job.spec.resumable for each in waiting for at in (0, -1))
            for fill in planner.fill(
                offer_index, _demands(waiting), nodes, state.now, forecast, can_move=can_move
            ):
                _reserve(state, pool, nodes[fill.host_index], [(waiting[fill.demand_index], fill.jobs)])


def _use_nodes_with_inputs(
    state: State, pool: Pool, offer_index: OfferIndex, job_classes: Sequence[JobClass], nodes: list[LiveNode]
) -> None:
    """The planner still decides whether such a node is worth its price. No job passes a more urgent one."""
    waiting = _waiting(job_classes) if nodes else []
    for job_class in (x for x in waiting if x.requirements.priority == waiting[0].requirements.priority):
        while job_class.entries and (inputs := cached_inputs.inputs_of(job_class.head.job)):
            present = {
                node: cached_inputs.present_bytes(node, inputs)
                for node in nodes
                if node.room.fits(job_class.need)
            }
            if not (most_bytes := max(present.values(), default=0)):
                break
            best = [node for node, size_bytes in present.items() if size_bytes == most_bytes]
            before = len(job_class.entries)
            are_alike = cached_inputs.inputs_of(job_class.entries[-1].job) == inputs
            demand = Demand(job_class.need, before if are_alike else 1)
            forecast = pool.schedule.history.forecast(state.now)
            for fill in planner.fill(offer_index, [demand], best, state.now, forecast):
                _reserve(state, pool, best[fill.host_index], [(job_class, fill.jobs)])
            if len(job_class.entries) == before:
                break


def _reserve(state: State, pool: Pool, node: LiveNode, contents: Contents) -> None:
    for job_class, count in contents:
        requirements = job_class.requirements
        for _ in range(min(count, len(job_class.entries))):
            if not (node.room.fits(requirements.need) and limits.may_use(state, pool, node, requirements)):
                break
            reservations.reserve(state, job_class, [node])


def _buy_sets(
    state: State, pool: Pool, job_class: JobClass, market_name: str, backfill_limit: BackfillLimit
) -> None:
    while job_class.entries and limits.may_rent(state, pool):
        if not gangs.SetPlacer(state, pool, job_class, backfill_limit).use_or_buy(market_name):
            job_class.refused_at_supply[pool.name, market_name] = state.supply
            return


def _buy(state: State, pool: Pool, market_name: str, job_classes: list[JobClass]) -> None:
    requirements, timings, demands = job_classes[0].requirements, state.timings, _demands(job_classes)
    offer_index = market.offer_index(
        state, pool, market_name, job_classes[0].types_in(pool.name, market_name)
    )
    headroom = limits.headroom(state, pool, requirements.user)
    forecast = pool.schedule.history.forecast(state.now)
    state.queue.plans_asked += 1
    plan = PendingPlan(state.queue.plans_asked, market_name, job_classes, state.supply)
    jobs = sum(demand.jobs for demand in demands)
    if len(demands) <= timings.inline_plan_shapes and jobs <= timings.inline_plan_jobs:
        _order(state, pool, plan, planner.buy(offer_index, demands, headroom, forecast))
    else:
        pool.schedule.plan = plan
        state.effects.append(PlanPurchases(plan.request_id, offer_index, demands, headroom, forecast))


def _order(state: State, pool: Pool, plan: PendingPlan, purchases: Sequence[Purchase]) -> None:
    """Checks each purchase again, since jobs, limits and offers may have changed while it was planned."""
    user = plan.job_classes[0].requirements.user
    if not limits.may_rent(state, pool) or limits.out_of_money(state, pool, user):
        return
    orders: dict[Offer, list[Contents]] = {}
    promised: Counter[JobClass] = Counter()
    left = limits.headroom(state, pool, user)
    stale = resumed = False
    for offer, counts in purchases[:1] if pool_health.is_probing(pool) else purchases:
        contents = [(plan.job_classes[index], count) for index, count in counts]
        jobs_have_left = any(promised[each] + count > len(each.entries) for each, count in contents)
        if not pool.offers or market.refusal(state.site_of(pool, offer), offer) or jobs_have_left:
            stale = True
        elif not orders and _resume_instead(state, pool, offer, contents):
            resumed, left = True, limits.headroom(state, pool, user)
        elif not _wastes_gpus(state, pool, offer, contents) and (rest := after(left, [(offer, 1)])):
            left = rest
            orders.setdefault(offer, []).append(contents)
            for job_class, count in contents:
                promised[job_class] += count
    for offer, loads in orders.items():
        for node, contents in zip(launches.order(state, pool, offer, len(loads), user), loads, strict=True):
            _reserve(state, pool, node, contents)
    if not (orders or stale or resumed):
        for job_class in plan.job_classes:
            job_class.refused_at_supply[pool.name, plan.market] = plan.supply


def _resume_instead(state: State, pool: Pool, offer: Offer, contents: Contents) -> bool:
    requirements = contents[0][0].requirements
    stopped = [
        node
        for node in pool.open.values()
        if node.state is NodeState.STOPPED
        and node.offer.hourly_usd <= RESUME_PRICE_RATIO * offer.hourly_usd
        and requirements.accepts(node.offer, pool.policy)
        and all_fit(node.room, [(job_class.need, count) for job_class, count in contents])
        and all(limits.may_use(state, pool, node, each.requirements) for each, _ in contents)
    ]
    if stopped:
        _reserve(state, pool, min(stopped, key=lambda n: (not n.slots, n.offer.hourly_usd)), contents)
    return bool(stopped)


def _wastes_gpus(state: State, pool: Pool, offer: Offer, contents: Contents) -> bool:
    """When their usual types are over quota or sold out, cpu jobs wait rather than rent GPUs at any price."""
    if not offer.capacity.milligpus or any(job_class.need.milligpus for job_class, _ in contents):
        return False
    usual = market.offer_index(state, pool, offer.market, contents[0][0].requirements.types, nominal=True)
    usual_usd = sum((usual.cheapest(each.need) or offer).hourly_usd * count for each, count in contents)
    return offer.hourly_usd > _IDLE_GPU_PRICE_RATIO * usual_usd
