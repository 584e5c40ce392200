"""A pool's offers under a recorded spot market."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tidemill.common.formatting import some_of
from tidemill.config.settings import PoolConfig
from tidemill.model.errors import InputError
from tidemill.model.offers import ON_DEMAND, SPOT, Offer
from tidemill.sim.spot_market import SpotMarket


def in_zones(pool: PoolConfig, offers: Sequence[Offer], market: SpotMarket) -> list[Offer]:
    """In each of the pool's zones that the market has. Only what it has rows for is sold as spot."""
    zones = sorted({zone for zone, _ in market.prices if pool.region_of_zone(zone)})
    on_demand = [offer for offer in offers if offer.market == ON_DEMAND]
    placed = [replace(x, zone=zone, region=pool.region_of_zone(zone)) for x in on_demand for zone in zones]
    # Until a zone's first price, the price list's is quoted.
    listed = {x.instance_type: x for x in (*on_demand, *(x for x in offers if x.market == SPOT))}
    return (placed or on_demand) + [
        replace(offer, market=SPOT, zone=zone, region=pool.region_of_zone(zone))
        for name, offer in listed.items()
        for zone in zones
        if (zone, name) in market.prices
    ]


def quoted(
    offers: Sequence[Offer], market: SpotMarket, now: float, max_price: float | None
) -> Iterator[Offer]:
    """What EC2 would answer just now. That says nothing of whether there is a machine."""
    for offer in offers:
        usd = market.prices_of(offer).quoted(now) if offer.market == SPOT else None
        if usd is None:
            yield offer
        elif usd <= (max_price or math.inf):
            yield replace(offer, hourly_usd=usd)


def check_use(label: str, offers: Sequence[Offer], market: SpotMarket, note: Callable[[str], None]) -> None:
    used = {(offer.zone, offer.instance_type) for offer in offers if offer.market == SPOT}
    unused = [f"{name} in {zone}" for zone, name in sorted(market.prices.keys() - used)]
    if not used:
        raise InputError(
            f"No pool of {label} can rent anything in {market.source}, which has {some_of(unused, 3)}. "
            "Check the pool's regions, zones and instance_types, and its price list."
        )
    if unused:
        note(f"No pool of {label} can rent {some_of(unused, 3)}, so those rows of the market are not used.")
