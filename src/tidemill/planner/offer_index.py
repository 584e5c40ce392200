"""The offers of one pool, with the answers that planning asks for again and again."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from tidemill.model.offers import Offer
from tidemill.model.resources import Resources
from tidemill.planner.fitting import copies_on

MAX_CACHED_NEEDS = 8192


class OfferSize(NamedTuple):
    """The cheapest offer that holds this many jobs of a shape."""

    jobs: int
    offer: Offer


class _Dimensions(NamedTuple):
    """What sets offers apart for some needs, besides cpus, memory and price."""

    gpus: bool
    gpu_kind: bool
    scratch: bool
    quota: bool


class OfferIndex:
    """Safe to share between threads. Of offers that are equally good, the earlier wins."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        self.offers = tuple(offers)
        self._by_price = sorted(self.offers, key=lambda offer: offer.total_hourly_usd)
        cached = lru_cache(MAX_CACHED_NEEDS)
        self.cheapest = cached(self._find_cheapest)
        self.holding = cached(self._find_holding)
        self.sizes_for = cached(self._find_sizes)
        self.unit_hourly_usd = cached(self._find_unit_price)
        self._frontier = cached(self._find_frontier)

    def frontier(self, needs: Iterable[Resources], *, by_quota: bool = False) -> Sequence[Offer]:
        """Cheapest first, the offers than which no cheaper one is as large in all that these needs use."""
        gpus = gpu_kind = scratch = False
        for need in needs:
            gpus |= need.milligpus > 0
            gpu_kind |= bool(need.gpu_model or need.gpu_memory_bytes)
            scratch |= need.scratch_bytes > 0
        return self._frontier(_Dimensions(gpus, gpu_kind, scratch, by_quota))

    def _find_frontier(self, dimensions: _Dimensions) -> tuple[Offer, ...]:
        kept = []
        kept_by_group: dict[Hashable, list[tuple[int, int, int, int]]] = {}
        for offer in self._by_price:
            cpus, memory, gpus, scratch = offer.capacity[:4]
            kind = offer.capacity.gpu_model, offer.capacity.gpu_memory_bytes
            gpus, scratch = gpus * dimensions.gpus, scratch * dimensions.scratch
            group = (dimensions.gpu_kind and kind, dimensions.quota and offer.quota_key)
            cheaper = kept_by_group.setdefault(group, [])
            if not any(c >= cpus and m >= memory and g >= gpus and s >= scratch for c, m, g, s in cheaper):
                cheaper.insert(0, (cpus, memory, gpus, scratch))  # the dearest is likeliest to beat the next
                kept.append(offer)
        return tuple(kept)

    def _find_holding(self, need: Resources) -> tuple[Offer, ...]:
        """The offers that can hold the need, cheapest first."""
        return tuple(offer for offer in self._by_price if offer.capacity.holds(need))

    def _find_cheapest(self, need: Resources) -> Offer | None:
        return next((offer for offer in self.frontier([need]) if offer.capacity.holds(need)), None)

    def _find_sizes(self, need: Resources) -> tuple[OfferSize, ...]:
        """Offers by rising price, each of which holds more jobs of this shape than the one before."""
        sizes: list[OfferSize] = []
        for offer in self.frontier([need]):
            jobs = copies_on(offer.capacity, need)
            if jobs > (sizes[-1].jobs if sizes else 0):
                sizes.append(OfferSize(jobs, offer))
        return tuple(sizes)

    def _find_unit_price(self, need: Resources) -> float:
        """What one job costs on the best machine that is full of its like; infinite if none holds it."""
        return min((offer.total_hourly_usd / jobs for jobs, offer in self.sizes_for(need)), default=math.inf)
