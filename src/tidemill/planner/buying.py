"""Chooses new nodes for waiting jobs."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence

from tidemill.model.offers import Offer
from tidemill.model.resources import Resources
from tidemill.planner.forecast import Forecast, Jobs, size_of
from tidemill.planner.headroom import affordable, after, spent
from tidemill.planner.limited_buying import MAX_PREMIUM, LimitedBuyer
from tidemill.planner.offer_index import OfferIndex
from tidemill.planner.oversizing import oversized_offer
from tidemill.planner.packing.problem import PackingProblem, Plan, TailFactor, packing_order
from tidemill.planner.packing.solve import solve
from tidemill.planner.types import Demand, Headroom, Purchase

# When the cheapest plan has too many nodes, each is made dearer by these parts of an allowed one's price.
NODE_SURCHARGES = (0.01, 0.1, 1.0)


def buy(
    offer_index: OfferIndex, demands: Sequence[Demand], headroom: Headroom, forecast: Forecast | None = None
) -> list[Purchase]:
    """With no forecast, or before any job has ended, it seeks the fewest dollars an hour."""
    if headroom.nodes <= 0:
        return []
    frontier = offer_index.frontier((demand.need for demand in demands), by_quota=bool(headroom.millicpus))
    offers = [offer for offer in frontier if affordable(headroom, offer)]
    indexes = [
        index
        for index, (need, jobs) in enumerate(demands)
        if jobs > 0 and any(offer.capacity.holds(need) for offer in offers)
    ]
    if not indexes:
        return []
    served = [demands[index] for index in indexes]
    purchases = _serve_all(offers, served, headroom, forecast)
    if purchases is None:
        purchases = LimitedBuyer(offer_index, served, headroom).buy()
    elif forecast:
        _buy_ahead(offer_index, served, headroom, forecast, purchases)
    if len(served) == len(demands):
        return purchases
    return [
        Purchase(offer, tuple((indexes[at], jobs) for at, jobs in contents)) for offer, contents in purchases
    ]


def _serve_all(
    offers: Sequence[Offer], demands: Sequence[Demand], headroom: Headroom, forecast: Forecast | None
) -> list[Purchase] | None:
    """The cheapest nodes for every job; None if the headroom is too small for them."""
    totals: Counter[Resources] = Counter()
    for need, jobs in demands:
        totals[need] += jobs
    if totals.total() > 1 and _is_beyond_headroom(offers, totals, headroom):
        return None
    needs = sorted(totals, key=packing_order)
    counts = [totals[need] for need in needs]
    problem = PackingProblem(offers, needs, _tail_factor(forecast, totals))
    plan = solve(problem, counts)
    least_usd = _hourly_usd(problem, plan)
    for part in NODE_SURCHARGES:
        if sum(nodes for _, nodes in plan) <= headroom.nodes:
            break
        problem = PackingProblem(offers, needs, problem.tail_factor, part * least_usd / headroom.nodes)
        plan = solve(problem, counts)
    bought = [(offers[pattern.offer_index], nodes) for pattern, nodes in plan]
    if after(headroom, bought) is None or _hourly_usd(problem, plan) > MAX_PREMIUM * least_usd:
        return None
    return _to_purchases(problem, plan, demands)


def _is_beyond_headroom(offers: Sequence[Offer], totals: Counter[Resources], headroom: Headroom) -> bool:
    """Spares a long search when one resource alone is already beyond the headroom."""
    for resource in range(3):
        if wanted := sum(int(need[resource]) * jobs for need, jobs in totals.items()):
            having = [(int(o.capacity[resource]), o.total_hourly_usd) for o in offers if o.capacity[resource]]
            if wanted > headroom.nodes * max(amount for amount, _ in having):
                return True
            if wanted * min(price / amount for amount, price in having) > headroom.hourly_usd * (1 + 1e-9):
                return True
    groups = {offer.quota_key for offer in offers}
    millicpus = sum(need.millicpus * jobs for need, jobs in totals.items())
    return millicpus > sum(headroom.millicpus.get(group, math.inf) for group in groups)


def _tail_factor(forecast: Forecast | None, totals: Counter[Resources]) -> TailFactor | None:
    if forecast is None or not forecast.durations.has_seen_endings:
        return None
    durations, total_size = forecast.durations, sum(size_of(need) * jobs for need, jobs in totals.items())

    def tail_factor(jobs: Jobs) -> float:
        others_size = max(0.0, total_size - sum(size_of(need) * count for need, count in jobs))
        life_s, together_s = durations.node_life_s(jobs, others_size)
        return life_s / together_s

    return tail_factor


def _hourly_usd(problem: PackingProblem, plan: Plan) -> float:
    return sum(problem.offers[pattern.offer_index].total_hourly_usd * nodes for pattern, nodes in plan)


def _to_purchases(problem: PackingProblem, plan: Plan, demands: Sequence[Demand]) -> list[Purchase]:
    """Turns shapes back into demands. The nodes of earlier demands come first."""
    queues: dict[Resources, deque[list[int]]] = {}
    for index, (need, jobs) in enumerate(demands):
        queues.setdefault(need, deque()).append([index, jobs])
    purchases = []
    for pattern, nodes in plan:
        for _ in range(nodes):
            contents = []
            for shape, jobs in pattern.contents:
                queue = queues[problem.needs[shape]]
                while jobs:
                    taken = min(jobs, queue[0][1])
                    contents.append((queue[0][0], taken))
                    jobs -= taken
                    queue[0][1] -= taken
                    if not queue[0][1]:
                        queue.popleft()
            purchases.append(Purchase(problem.offers[pattern.offer_index], tuple(contents)))
    return sorted(purchases, key=lambda purchase: min(purchase.contents)[0])


def _buy_ahead(
    offer_index: OfferIndex,
    demands: Sequence[Demand],
    headroom: Headroom,
    forecast: Forecast,
    purchases: list[Purchase],
) -> None:
    """Makes the smallest node larger, if that should pay and the headroom allows it."""
    position = min(range(len(purchases)), key=lambda at: purchases[at].offer.total_hourly_usd)
    offer, contents = purchases[position]
    load = [(demands[index].need, jobs) for index, jobs in contents]
    larger = oversized_offer(offer_index, forecast, load, offer)
    if larger is not offer:
        left = after(spent(headroom, offer, -1), Counter(purchase.offer for purchase in purchases).items())
        if left and affordable(left, larger):
            purchases[position] = Purchase(larger, contents)
