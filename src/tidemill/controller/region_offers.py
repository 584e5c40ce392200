"""Asks all of a pool's regions for their offers at once. One that fails or is slow holds up no other."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence

from tidemill.config.settings import Config, PoolConfig
from tidemill.core.events import OffersFetched
from tidemill.model.machines import Failure, Fault
from tidemill.model.offers import Offer

# Once one region has offers. Long enough for a first reading of the price lists, as a slow region may be
# the cheapest.
SLOW_REGION_WAIT_S = 15.0

_Fetch = asyncio.Task[list[Offer] | Failure]


class RegionOffers:
    def __init__(self, start: Callable[[Config, PoolConfig], _Fetch]) -> None:
        self._start = start
        self._late: dict[tuple[str, str], tuple[Config, _Fetch]] = {}  # by pool and region

    async def fetch(self, config: Config, pool: PoolConfig, former: Sequence[Offer]) -> OffersFetched:
        """A region that fails keeps its `former` offers, as a whole pool does."""
        fetches = {region: self._join(config, region, part) for region, part in pool.by_region.items()}
        pending, has_offers = set(fetches.values()), False
        while pending and not has_offers:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            has_offers = any(not isinstance(each.result(), Failure) for each in done)
        if pending:
            await asyncio.wait(pending, timeout=SLOW_REGION_WAIT_S)
        offers: list[Offer] = []
        failed: dict[str, Failure] = {}
        for region, fetch in fetches.items():
            if not fetch.done():
                self._late[pool.name, region] = (config, fetch)
            answer = fetch.result() if fetch.done() else Failure(Fault.UNKNOWN, "it is slow to answer.")
            if isinstance(answer, Failure):
                failed[region], answer = answer, [offer for offer in former if offer.region == region]
            offers += answer
        if has_offers:
            return OffersFetched(pool.name, offers, failed_regions=failed)
        return OffersFetched(pool.name, failure=_as_one(failed))

    def _join(self, config: Config, region: str, part: PoolConfig) -> _Fetch:
        """The fetch that was not waited for last time, so that a region that hangs takes one thread."""
        late = self._late.pop((part.name, region), None)
        if late and late[0] is config and not late[1].cancelled():  # as when the core is read back
            return late[1]
        return self._start(config, part)


def _as_one(failed: Mapping[str, Failure]) -> Failure:
    """The config is to blame only if it is in every region."""
    failures = sorted(failed.values(), key=lambda each: each.fault is Fault.INVALID)
    if len({each.message for each in failures}) == 1:
        return failures[0]
    return Failure(failures[0].fault, " ".join(f"In {name}: {each.message}" for name, each in failed.items()))
