"""Arithmetic on what may still be bought."""

from __future__ import annotations

from collections.abc import Iterable

from tidemill.model.offers import Offer
from tidemill.planner.types import Headroom

_ROUNDING_USD = 1e-10


def affordable(headroom: Headroom, offer: Offer) -> int:
    """How many nodes of this offer the headroom allows."""
    nodes: float = headroom.nodes
    if offer.total_hourly_usd > 0:
        nodes = min(nodes, (headroom.hourly_usd + _ROUNDING_USD) / offer.total_hourly_usd)
    if (millicpus := headroom.millicpus.get(offer.quota_key)) is not None:
        nodes = min(nodes, millicpus // max(1, offer.capacity.millicpus))
    return max(0, int(nodes))


def spent(headroom: Headroom, offer: Offer, nodes: int = 1) -> Headroom:
    """What is left after these nodes, which may be less than nothing."""
    key, quotas = offer.quota_key, headroom.millicpus
    if key in quotas:
        quotas = {**quotas, key: quotas[key] - nodes * offer.capacity.millicpus}
    return Headroom(headroom.nodes - nodes, headroom.hourly_usd - nodes * offer.total_hourly_usd, quotas)


def after(headroom: Headroom, bought: Iterable[tuple[Offer, int]]) -> Headroom | None:
    """What is left after so many nodes of each offer; None if they are too much."""
    for offer, nodes in bought:
        if affordable(headroom, offer) < nodes:
            return None
        headroom = spent(headroom, offer, nodes)
    return headroom
