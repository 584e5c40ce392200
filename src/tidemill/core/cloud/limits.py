"""How much more may be rented: max_nodes, the hourly budgets and the vCPU quotas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tidemill.core.money.records import FLEET, ROUNDING_USD
from tidemill.core.nodes import pool_health
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling.cached_inputs import has_disk_for
from tidemill.core.scheduling.requirements import JobRequirements
from tidemill.core.state import Pool, State
from tidemill.model.nodes import NodeState
from tidemill.model.offers import Offer, QuotaKey
from tidemill.model.reasons import Reason
from tidemill.planner.types import Headroom

_UNLIMITED = float("inf")


def max_nodes(state: State, pool: Pool) -> int:
    return state.policy.pools.get(pool.cap_pool, pool.policy).max_nodes


def fleet_hourly_left_usd(state: State) -> float:
    cap = state.policy.budget.fleet.hourly_usd
    return _UNLIMITED if cap is None else cap - state.spend.committed_hourly_usd + ROUNDING_USD


def user_hourly_left_usd(state: State, user: str) -> float:
    cap = state.policy.budget.per_user.hourly_usd
    return _UNLIMITED if cap is None or not user else cap - state.spend.rates.get(user, 0.0) + ROUNDING_USD


def headroom(state: State, pool: Pool, user: str) -> Headroom:
    return Headroom(
        max(0, max_nodes(state, pool) - state.nodes.counts[pool.cap_pool]),
        max(0.0, min(fleet_hourly_left_usd(state), user_hourly_left_usd(state, user))),
        {
            key: max(0, quota.millicpus - site.used_millicpus[key])
            for site in state.sites_of(pool)
            for key, quota in site.quotas.items()
        },
    )


def affords(
    state: State, pool: Pool, user: str, new: Sequence[Offer], reused: Sequence[LiveNode] = ()
) -> bool:
    """Whether these machines may be launched, and those among `reused` that are stopped resumed."""
    resumed = [node.offer for node in reused if node.state is NodeState.STOPPED]
    if not new and not resumed:
        return True
    left = headroom(state, pool, user)
    hourly_usd = sum(offer.total_hourly_usd for offer in new)
    hourly_usd += sum(offer.total_hourly_usd - offer.disk_hourly_usd for offer in resumed)
    millicpus: Counter[QuotaKey] = Counter()
    for offer in (*new, *resumed):
        millicpus[offer.quota_key] += offer.capacity.millicpus
    within_quotas = all(used <= left.millicpus.get(key, used) for key, used in millicpus.items())
    return len(new) <= left.nodes and hourly_usd <= left.hourly_usd and within_quotas


def may_use(state: State, pool: Pool, node: LiveNode, requirements: JobRequirements) -> bool:
    """Whether one more job may go on a node that has room for it."""
    if not (has_disk_for(node, requirements) and _is_within_terms(state, node, requirements)):
        return False
    if node.site in pool.sites_set_aside and not (node.is_connected or node.held_by):
        return False
    if node.state is NodeState.STOPPED:
        return not pool_health.is_paused(state, pool) and affords(state, pool, requirements.user, (), [node])
    left_usd = user_hourly_left_usd(state, requirements.user)
    if left_usd == _UNLIMITED or not node.capabilities.costs_money:
        return True
    # Alone on a node a user pays for all of it, and otherwise for no more than what others now pay.
    return node.offer.total_hourly_usd - node.user_rates.get(requirements.user, 0.0) <= left_usd or (
        bool(node.slots)
        and requirements.need.share_of(node.capacity) * node.offer.total_hourly_usd <= left_usd
    )


def _is_within_terms(state: State, node: LiveNode, requirements: JobRequirements) -> bool:
    job_class = state.queue.classes.get(requirements) if requirements.work else None
    terms = job_class.terms.get(node.pool) if job_class else None
    return terms is None or terms.allows(node.offer)


def may_rent(state: State, pool: Pool) -> bool:
    return not (
        state.is_going_down
        or pool.offers is None
        or state.nodes.counts[pool.cap_pool] >= max_nodes(state, pool)
        or pool_health.is_paused(state, pool)
        or (pool_health.is_probing(pool) and pool.starting)
    )


def out_of_money(state: State, pool: Pool, user: str) -> Reason | None:
    """Why the daily or monthly budget keeps this user off this pool."""
    exhausted = state.spend.exhausted
    return (exhausted.get(FLEET) or exhausted.get(user)) if pool.capabilities.costs_money else None
