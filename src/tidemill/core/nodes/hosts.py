"""Pools of named hosts. Each host that can be used has one node, and one that fails holds up no other."""

from __future__ import annotations

from tidemill.core.cloud import launches, market
from tidemill.core.events import OffersFetched
from tidemill.core.nodes import fleet, node_lifecycle, pool_health
from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import Pool, State
from tidemill.model.nodes import NodeState
from tidemill.model.offers import Offer
from tidemill.model.reasons import Why

_AWAITED_POLL_S = 1.0


def keep_nodes(state: State, pool: Pool) -> None:
    """A host's next node comes only when its last is gone, so that the two never share its GPUs."""
    if pool.name not in state.policy.pools:
        return
    market.want_offers(state, pool)
    if pool.offers is None or pool_health.is_paused(state, pool):
        return
    site, taken = state.site(pool.policy.site), {node.offer.host for node in pool.nodes.values()}
    for offer in pool.offers:
        if offer.problem and not pool.fetching:
            state.reschedule_at(pool.offers_due_at)
        elif not (offer.problem or offer.host in taken or market.refusal(site, offer)):
            launches.order(state, pool, offer, 1, "")


def on_offers_fetched(state: State, event: OffersFetched) -> None:
    pool = state.pools.get(event.pool)
    if pool is None or event.failure or not pool.capabilities.has_hosts:
        return
    offers = {offer.host: offer for offer in event.offers}
    for node in [node for node in pool.nodes.values() if node.state is not NodeState.TERMINATING]:
        if (offer := offers.get(node.offer.host)) is None:
            node_lifecycle.retire(state, node, Why.HOST_REMOVED(host=node.offer.host))
        elif offer.host_hash != node.offer.host_hash and not offer.problem:
            node_lifecycle.retire(state, node, Why.HOST_CHANGED(host=offer.host))
        elif offer.runs_containers != node.offer.runs_containers and not offer.problem:
            _follow_containers(state, node, offer)
    problems = {offer.host: offer.problem for offer in event.offers if offer.problem and not offer.is_awaited}
    for host, problem in sorted(problems.items() - pool.host_problems.items()):
        state.note("refusal", pool.name, Why.HOST_UNUSABLE(host=host, cause=problem))
    pool.host_problems = problems
    is_any_awaited = any(offer.is_awaited for offer in event.offers)
    pool.host_retry_s = _next_retry_s(state, pool) if problems and not is_any_awaited else 0.0
    if is_any_awaited:
        pool.offers_due_at = state.now + _AWAITED_POLL_S
    elif problems:
        pool.offers_due_at = state.now + pool.host_retry_s


def _follow_containers(state: State, node: LiveNode, offer: Offer) -> None:
    """Only an agent from a new login has a group that was just granted. That is not worth a drain."""
    fleet.set_runs_containers(state, node, offer.runs_containers)
    state.pool_of(node).freed[node.id] = node
    if offer.runs_containers and not (node.slots or node.hold_ranks):
        node_lifecycle.retire(state, node, Why.HOST_CHANGED(host=offer.host))


def _next_retry_s(state: State, pool: Pool) -> float:
    timings = state.timings
    return min(max(2 * pool.host_retry_s, timings.host_retry_first_s), timings.host_retry_longest_s)


def on_new_work(state: State, _: object) -> None:
    """New work often follows a repair."""
    for pool in state.pools.values():
        if pool.host_problems:
            asked_at = pool.offers_due_at - pool.host_retry_s
            pool.host_retry_s = min(pool.host_retry_s, state.timings.offers_retry_s)
            pool.offers_due_at = asked_at + pool.host_retry_s
