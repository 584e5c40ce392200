"""Buys a somewhat larger node where recent arrivals say that it will fill, and so cost less for each job."""

from __future__ import annotations

from collections import Counter

from tidemill.model.offers import Offer
from tidemill.model.resources import FreeResources, Resources
from tidemill.planner.fitting import footprint, take_many
from tidemill.planner.forecast import NODE_OVERHEAD_S, Forecast, Jobs
from tidemill.planner.offer_index import OfferIndex

MAX_PRICE_RATIO = 2.2  # to the node that the waiting jobs need
LEAST_SAVING = 0.05
LEAST_ARRIVALS = 4  # fewer are no trend


def oversized_offer(offer_index: OfferIndex, forecast: Forecast, jobs: Jobs, offer: Offer) -> Offer:
    """The offer to buy for these jobs, which `offer` holds: it, or a larger one."""
    total = footprint(jobs)
    if total is None or len(forecast.arrivals) < LEAST_ARRIVALS:
        return offer
    best, best_cost = offer, _cost_with_arrivals(offer_index, forecast, jobs, offer)
    for other in offer_index.frontier(need for need, _ in jobs):
        if other.total_hourly_usd > MAX_PRICE_RATIO * offer.total_hourly_usd:
            break
        if other.total_hourly_usd > offer.total_hourly_usd and other.capacity.holds(total):
            cost = _cost_with_arrivals(offer_index, forecast, jobs, other)
            if cost < best_cost * (1 - LEAST_SAVING):
                best, best_cost = other, cost
    return best


def _cost_with_arrivals(offer_index: OfferIndex, forecast: Forecast, jobs: Jobs, offer: Offer) -> float:
    """The jobs' part of the node's cost, if the next arrivals mirror the last ones."""
    durations, room = forecast.durations, FreeResources(offer.capacity)

    def alone_cost(need: Resources) -> float:
        cheapest = offer_index.cheapest(need) or offer
        return cheapest.total_hourly_usd * (durations.mean_s(need) + NODE_OVERHEAD_S)

    all_jobs: Counter[Resources] = Counter()
    for need, count in jobs:
        take_many(room, need, count)
        all_jobs[need] += count
    life_s, together_s = durations.node_life_s(jobs)
    arrivals_worth = 0.0
    for need, delay_s in forecast.arrivals:
        if room.fits(need):
            room.take(need)
            all_jobs[need] += 1
            arrivals_worth += alone_cost(need) / (1 + delay_s / min(together_s, durations.mean_s(need)))
    if arrivals_worth:
        own_worth = sum(alone_cost(need) * count for need, count in jobs)
        shared_s = durations.node_life_s(list(all_jobs.items()))[0]
        life_s = min(life_s, shared_s * own_worth / (own_worth + arrivals_worth))
    return offer.total_hourly_usd * life_s
