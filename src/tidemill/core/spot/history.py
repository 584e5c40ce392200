"""How long machines take to boot, and how long spot machines last. Only a pool's own machines tell."""

from __future__ import annotations

from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import Pool, State
from tidemill.model.changes import DAY_S, HOUR_S
from tidemill.model.offers import ON_DEMAND, SPOT, Offer
from tidemill.model.reasons import Why
from tidemill.model.spot_history import TypeHistory, ZoneHistory
from tidemill.planner.placing import BOOT_S

# What is assumed of a zone, and how many reclaims that weighs as much as. Chosen on generated markets.
ASSUMED_LIFE_S, ASSUMED_RECLAIMS = 6 * HOUR_S, 0.3
HALF_LIFE_S = 7 * DAY_S  # of what is learnt, since demand for machines goes by the week
_SLOW_BOOT_FACTOR = 1.5  # a boot may take this many times as long as the slowest of late
_BOOT_FADING = 0.9  # of the slowest, with each quicker one


def on_booted(state: State, node: LiveNode) -> None:
    """A boot that the controller slept through would seem longer than it was."""
    if node.created_at >= state.spend.woke_at and (record := _record_to_change(state, node)):
        record.boot_s = max(state.now - node.created_at, _BOOT_FADING * (record.boot_s or 0.0))


def on_gone(state: State, node: LiveNode, *, reclaimed: bool) -> None:
    if node.offer.market == SPOT and node.instance_id and (record := _record_to_change(state, node)):
        former = record.zones.get(node.offer.zone, ZoneHistory())
        weight = _weight(state, former)
        run_s = max(0.0, (node.powered_off_at or state.now) - node.powered_on_at)
        reclaimed = reclaimed or bool(node.reason and node.reason.has(Why.SPOT_NOTICE))
        record.zones[node.offer.zone] = ZoneHistory(
            state.now, weight * former.run_s + run_s, weight * former.reclaims + reclaimed
        )


def boot_s(state: State, pool: Pool, offer: Offer) -> float:
    """As is to be expected."""
    return _seen_boot_s(state, pool, offer) or BOOT_S


def longest_boot_s(state: State, pool: Pool, offer: Offer) -> float:
    """As a deadline must allow for."""
    seen_s = _seen_boot_s(state, pool, offer)
    return _SLOW_BOOT_FACTOR * seen_s if seen_s else pool.policy.boot_timeout_s


def life_s(state: State, pool: Pool, offer: Offer) -> float:
    """How long a spot machine is expected to last."""
    record = state.spot_history.get((pool.name, offer.instance_type))
    if record is None or (zone := record.zones.get(offer.zone)) is None:
        return ASSUMED_LIFE_S
    weight = _weight(state, zone)
    return (ASSUMED_RECLAIMS * ASSUMED_LIFE_S + weight * zone.run_s) / (
        ASSUMED_RECLAIMS + weight * zone.reclaims
    )


def hourly_work_usd(state: State, pool: Pool, offer: Offer) -> float:
    """The price of an hour of work, with the boots and restarts that reclaims add to it."""
    if offer.market != SPOT:
        return offer.total_hourly_usd
    lost_s = boot_s(state, pool, offer) + state.timings.restart_s
    return offer.total_hourly_usd * (1 + lost_s / life_s(state, pool, offer))


def _seen_boot_s(state: State, pool: Pool, offer: Offer) -> float | None:
    record = state.spot_history.get((pool.name, offer.instance_type))
    return record.boot_s if record else None


def _weight(state: State, zone: ZoneHistory) -> float:
    return float(0.5 ** (max(0.0, state.now - zone.at) / HALF_LIFE_S))


def _record_to_change(state: State, node: LiveNode) -> TypeHistory | None:
    if not node.capabilities.costs_money or state.pool_of(node).policy.market == ON_DEMAND:
        return None
    key = node.pool, node.offer.instance_type
    record = state.changes.spot_history[key] = state.spot_history.setdefault(key, TypeHistory(*key))
    return record
