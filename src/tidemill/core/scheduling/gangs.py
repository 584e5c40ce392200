"""Whole sets of nodes, of one type and zone: for gangs, exclusive jobs and holds. All of a set, or none."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tidemill.core.cloud import launches, limits, market
from tidemill.core.nodes.records import STOPPING_OR_STOPPED, LiveNode
from tidemill.core.scheduling import reservations
from tidemill.core.scheduling.backfill import BackfillLimit
from tidemill.core.scheduling.records import JobClass
from tidemill.core.state import Pool, State
from tidemill.model.offers import Offer
from tidemill.planner.fitting import copies_in

# A whole set that is already there is used, unless it costs this many times as much as a new one.
_REUSE_PRICE_RATIO = 1.25
# Past the cheapest type that is on sale, a limit is not dodged by paying more than this many times as much.
_FALLBACK_PRICE_RATIO = 2.0


def place_on_present_nodes(
    state: State, pool: Pool, job_class: JobClass, backfill_limit: BackfillLimit, max_hourly_usd: float
) -> bool:
    """Reserves nodes for the job class's first entry, if there are enough."""
    requirements = job_class.requirements
    if pool.capabilities.ranks_share_nodes:
        return _place_locally(state, pool, job_class, backfill_limit)
    held = _held_nodes(state, job_class)
    sets = sorted(
        _free_sets(state, pool, job_class, backfill_limit).values(),
        key=lambda found: found[0].offer.hourly_usd,
    )
    for found in [[], *sets]:
        affordable = not found or found[0].offer.hourly_usd <= max_hourly_usd
        chosen = found[: requirements.nodes - len(held)]
        # A hold's own machines are taken as they are: one may have been replaced by another kind.
        alike = _alike([*list(held.values())[:1], *chosen])
        if affordable and len(held) + len(chosen) == requirements.nodes and alike:
            if not limits.affords(state, pool, requirements.user, (), [*held.values(), *chosen]):
                continue
            _reserve(state, job_class, held, chosen)
            return True
    return False


def place_or_buy(
    state: State, pool: Pool, job_class: JobClass, backfill_limit: BackfillLimit, market_name: str
) -> bool:
    requirements = job_class.requirements
    offers = market.offer_index(state, pool, market_name, requirements.types).holding(requirements.need)
    if offers and place_on_present_nodes(
        state, pool, job_class, backfill_limit, offers[0].hourly_usd * _REUSE_PRICE_RATIO
    ):
        return True
    held = _held_nodes(state, job_class)
    sets = _free_sets(state, pool, job_class, backfill_limit)
    for offer in offers:
        if not held and offer.hourly_usd > _FALLBACK_PRICE_RATIO * offers[0].hourly_usd:
            break
        for top_up, reused in _ways_to_complete(state, pool, offer, list(held.values()), sets.values()):
            reused = reused[: max(0, requirements.nodes - len(held) - 1)]
            count = requirements.nodes - len(held) - len(reused)
            if count and limits.affords(
                state, pool, requirements.user, [top_up] * count, [*held.values(), *reused]
            ):
                bought = launches.order(state, pool, top_up, count, requirements.user, all_or_none=True)
                _reserve(state, job_class, held, [*reused, *bought])
                return True
    return False


def _ways_to_complete(
    state: State, pool: Pool, offer: Offer, held: Sequence[LiveNode], sets: Iterable[list[LiveNode]]
) -> list[tuple[Offer, list[LiveNode]]]:
    """What to buy of this type, and the present nodes to go with it; the most reuse first."""
    if held:
        same_type = held[0].offer.instance_type == offer.instance_type
        top_up = market.offer_in_zone(state, pool, offer, held[0].offer.zone) if same_type else None
        return [(top_up, [])] if top_up else []
    partial = [found for found in sets if found[0].offer.instance_type == offer.instance_type]
    ways = [(market.offer_in_zone(state, pool, offer, found[0].offer.zone), found) for found in partial]
    return [*sorted(((o, found) for o, found in ways if o), key=lambda way: -len(way[1])), (offer, [])]


def _held_nodes(state: State, job_class: JobClass) -> dict[int, LiveNode]:
    held = state.nodes.held.get(job_class.requirements.hold, {})
    return {rank: held[rank] for rank in job_class.head.ranks if rank in held and not held[rank].slots}


def _free_sets(
    state: State, pool: Pool, job_class: JobClass, backfill_limit: BackfillLimit
) -> dict[tuple[str, str], list[LiveNode]]:
    requirements = job_class.requirements
    sets: dict[tuple[str, str], list[LiveNode]] = {}
    for node in pool.open.values():
        if (
            node.room.fits(requirements.need)
            and not (requirements.exclusive and node.slots)
            and requirements.accepts(node.offer, pool.policy)
            and limits.may_use(state, pool, node, requirements)
            and backfill_limit.allows(node, job_class.head)
        ):
            sets.setdefault((node.offer.instance_type, node.offer.zone), []).append(node)
    for found in sets.values():
        found.sort(
            key=lambda node: (node.state in STOPPING_OR_STOPPED, not node.is_serving, -len(node.slots))
        )
    return sets


def _alike(chosen: Sequence[LiveNode]) -> bool:
    return len({(node.offer.instance_type, node.offer.zone) for node in chosen}) == 1


def _reserve(
    state: State, job_class: JobClass, held: dict[int, LiveNode], others: Sequence[LiveNode]
) -> None:
    rest = iter(others)
    reservations.reserve(state, job_class, [held.get(rank) or next(rest) for rank in job_class.head.ranks])


def _place_locally(state: State, pool: Pool, job_class: JobClass, backfill_limit: BackfillLimit) -> bool:
    """Ranks may share a local node."""
    chosen: list[LiveNode] = []
    for node in pool.open.values():
        if node.room.fits(job_class.requirements.need) and backfill_limit.allows(node, job_class.head):
            chosen += [node] * min(
                copies_in(node.room, job_class.requirements.need), job_class.requirements.nodes - len(chosen)
            )
    if len(chosen) < job_class.requirements.nodes:
        return False
    reservations.reserve(state, job_class, chosen)
    return True
