"""Buying when not every job can be served: earlier demands go first, on nodes that use the headroom well."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from tidemill.model.offers import Offer
from tidemill.model.resources import FreeResources
from tidemill.planner.fitting import copies_in, take_many
from tidemill.planner.headroom import affordable, after, spent
from tidemill.planner.offer_index import OfferIndex
from tidemill.planner.packing.problem import MIN_HOURLY_USD
from tidemill.planner.types import Demand, Headroom, Purchase

MAX_CHOICES = 500  # of a node, in one call; what is left is planned in the next
MAX_DEMANDS_CONSIDERED = 48
MAX_PREMIUM = 1.5  # on the best unit price, for a node that serves more jobs

Contents = list[tuple[int, int]]


class LimitedBuyer:
    """Some offer must hold each demand's need."""

    def __init__(self, offer_index: OfferIndex, demands: Sequence[Demand], headroom: Headroom) -> None:
        self._offer_index, self._headroom = offer_index, headroom
        self._needs = [demand.need for demand in demands]
        self._left = {index: demand.jobs for index, demand in enumerate(demands)}
        self._offers = offer_index.frontier(self._needs, by_quota=bool(headroom.millicpus))

    def buy(self) -> list[Purchase]:
        purchases: list[Purchase] = []
        for _ in range(MAX_CHOICES):
            self._offers = [offer for offer in self._offers if affordable(self._headroom, offer)]
            offers = self._offers_for_first()
            if not offers:
                break
            offer = self._choose(offers)
            contents = self._load(offer, spare_others=False)
            nodes = 1
            if len(contents) == 1:  # a long run of one shape takes few choices, and its end is chosen anew
                index, jobs = contents[0]
                nodes = max(1, min(self._left[index] // jobs, affordable(self._headroom, offer)) // 2)
            purchases += [Purchase(offer, tuple(contents))] * nodes
            self._headroom = spent(self._headroom, offer, nodes)
            for index, jobs in contents:
                self._left[index] -= jobs * nodes
                if not self._left[index]:
                    del self._left[index]
        return purchases

    def _offers_for_first(self) -> list[Offer]:
        """Drops the first demands for which nothing can be bought, as they must block nobody."""
        for index in list(self._left) if self._offers else ():
            if offers := [offer for offer in self._offers if offer.capacity.holds(self._needs[index])]:
                return offers
            del self._left[index]
        return []

    def _choose(self, offers: list[Offer]) -> Offer:
        considered = list(islice(self._left.items(), MAX_DEMANDS_CONSIDERED))
        all_worth = self._worth(considered) * len(self._left) / len(considered)
        wanted = min(all_worth, max(self._headroom.hourly_usd, MIN_HOURLY_USD)) / self._headroom.nodes
        worths = [self._worth(self._load(offer, spare_others=True)) for offer in offers]
        efficiencies = [
            worth / max(o.total_hourly_usd, MIN_HOURLY_USD) for worth, o in zip(worths, offers, strict=True)
        ]
        least_efficiency = max(efficiencies) / MAX_PREMIUM
        # Up to the size that would serve everybody, twice the jobs are worth 1.4 times the unit price.
        scores = [
            round(min(1.0, worth / wanted) * efficiency**2, 9) if efficiency >= least_efficiency else -1.0
            for worth, efficiency in zip(worths, efficiencies, strict=True)
        ]
        return offers[scores.index(max(scores))]

    def _worth(self, contents: Contents) -> float:
        price_of = self._offer_index.unit_hourly_usd
        return sum(max(price_of(self._needs[index]), MIN_HOURLY_USD) * jobs for index, jobs in contents)

    def _load(self, offer: Offer, *, spare_others: bool) -> Contents:
        """First fit. Sparing others, it stops at jobs that this node would leave without headroom."""
        room, contents = FreeResources(offer.capacity), []
        headroom: Headroom | None = spent(self._headroom, offer)
        for index, left in islice(self._left.items(), MAX_DEMANDS_CONSIDERED):
            if headroom is None:
                break
            if jobs := min(left, copies_in(room, self._needs[index])):
                take_many(room, self._needs[index], jobs)
                contents.append((index, jobs))
            if spare_others and jobs < left:
                headroom = self._reserve_for(headroom, index, left - jobs)
        return contents

    def _reserve_for(self, headroom: Headroom, index: int, jobs: int) -> Headroom | None:
        """What is left once these jobs have nodes of their own; None if they could not."""
        sizes = self._offer_index.sizes_for(self._needs[index])
        if not affordable(self._headroom, sizes[0].offer):
            return headroom
        size, offer = next((each for each in sizes if each.jobs >= jobs), sizes[-1])
        return after(headroom, [(offer, -(-jobs // size))])
