"""A pool's offers under a recorded spot market."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tidemill.common.formatting import some_of
from tidemill.config.settings import PoolConfig
from tidemill.model.errors import InputError
from tidemill.model.offers import ON_DEMAND, SPOT, Offer
from tidemill.providers.ec2.settings import Ec2Pool, region_of
from tidemill.sim.spot_market import SpotMarket


def in_zones(pool: PoolConfig, offers: Sequence[Offer], market: SpotMarket) -> list[Offer]:
    """In each of the pool's zones that the market has. Only what it has rows for is sold as spot."""
    if not isinstance(pool, Ec2Pool):
        return list(offers)
    zones = sorted({zone for zone, _ in market.prices if _allows(pool, zone)})
    on_demand = [offer for offer in offers if offer.market == ON_DEMAND]
    placed = [replace(x, zone=zone, region=region_of(zone)) for x in on_demand for zone in zones]
    # Until a zone's first price, the price list's is quoted.
    listed = {x.instance_type: x for x in (*on_demand, *(x for x in offers if x.market == SPOT))}
    return (placed or on_demand) + [
        replace(offer, market=SPOT, zone=zone, region=region_of(zone))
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


def _allows(pool: Ec2Pool, zone: str) -> bool:
    part = pool.by_region.get(region_of(zone))
    return part is not None and zone in (part.zones or [zone])
