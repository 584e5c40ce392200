"""Going on in a pool's other regions while one of them does not answer.

Nothing there is taken to be gone. Work that has not started is taken back, and a machine stops counting
against max_nodes only once it is stopped, or its lease has run out.
"""

from __future__ import annotations

from tidemill.core.cloud.records import PendingLaunch, SiteState
from tidemill.core.events import OffersFetched
from tidemill.core.nodes import fleet, node_lifecycle, pool_health
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling import reservations
from tidemill.core.state import Pool, State
from tidemill.model.machines import Fault
from tidemill.model.nodes import NodeState, ObservedPower, Retirement
from tidemill.model.reasons import Reason, Why


def on_offers_fetched(state: State, event: OffersFetched) -> None:
    pool = state.pools.get(event.pool)
    if pool is None or event.failure:
        return
    for region, failure in event.failed_regions.items():
        if failure != pool.regions_unpriced.get(region):
            state.note("refusal", pool.name, Why.REGION_LEFT_OUT(region=region, cause=failure.reason))
        # A mistake in the config is looked at again when that changes.
        wait_s = state.timings.long_pause_s if failure.fault is Fault.INVALID else state.timings.sweep_s
        pool.offers_due_at = min(pool.offers_due_at, state.now + wait_s)
    pool.regions_unpriced = dict(event.failed_regions)


def on_calls_failing(state: State, site: SiteState, since: float, problem: Reason) -> None:
    """After each failed listing or launch, with the time of the first in a row."""
    if state.now - since < state.timings.region_patience_s:
        return
    unlisted_since = state.now if site.listings_failing_since is None else site.listings_failing_since
    is_unlisted = state.now - unlisted_since >= state.timings.region_patience_s
    for pool in state.pools.values():
        if site.name in pool.policy.sites:
            # Until after the next listing, which renews this if it fails too.
            for_s = state.timings.sweep_s + state.timings.poll_longest_s
            pool_health.set_site_aside(state, pool, site.name, for_s, problem)
        if pool_health.has_other_site(state, pool, site.name):
            for node in [node for node in pool.nodes.values() if node.site == site.name]:
                _take_work_back(state, node, problem, is_unlisted=is_unlisted)
                if is_unlisted and _is_off(state, pool, node):
                    reason = Why.TERMINATION_UNCONFIRMED(cause=problem)
                    fleet.set_retirement(state, node, Retirement.UNCONFIRMED, reason)
                    state.supply_grew()


def is_held_back(state: State, site: SiteState, launch: PendingLaunch) -> bool:
    """Repeating an unwanted launch could only rent machines that no listing would then show."""
    nodes = [state.nodes[each] for each in launch.record.node_ids if each in state.nodes]
    if not (site.problem and launch.uncertain and nodes and all(node.is_retiring for node in nodes)):
        return False
    return pool_health.has_other_site(state, state.pool_of(nodes[0]), site.name)


def has_lapsed(state: State, site: SiteState, launch: PendingLaunch) -> bool:
    """Any machine that it made has powered itself off, and the sweep will find it."""
    pool = state.pools.get(launch.record.order.pool)
    if pool is None or launch.in_flight or not is_held_back(state, site, launch):
        return False
    return state.now - launch.failed_at > pool.policy.boot_timeout_s + pool.policy.lease_s


def _take_work_back(state: State, node: LiveNode, problem: Reason, *, is_unlisted: bool) -> None:
    """From a node that cannot come up without a call. One that has an address needs none."""
    if node.held_by and node.has_been_ready:
        return  # its disk has the hold's files
    lacks_address = node.state is NodeState.BOOTING and not node.address
    needs_listing = lacks_address or node.state is NodeState.RESUMING
    if node.state is not NodeState.REQUESTED and not (needs_listing and is_unlisted):
        return
    if node.has_attempts:
        reservations.evict(state, node)
    else:
        fleet.set_holder(state, node, "")
        node_lifecycle.retire(state, node, Why.REGION_LEFT_OUT(region=node.offer.region, cause=problem))


def _is_off(state: State, pool: Pool, node: LiveNode) -> bool:
    is_reported = node.retirement in (Retirement.UNCONFIRMED, Retirement.OVERDUE)
    if node.state is not NodeState.TERMINATING or node.slots or is_reported:
        return False
    if node.observed is ObservedPower.STOPPED and not node.resumes:
        return True
    if not (node.has_been_ready or (node.reason and node.reason.has(Why.REGION_LEFT_OUT))):
        return False  # it could be reached and did not come up, so it may have no lease
    lease_s = pool.policy.lease_s if node.lease_s is None else node.lease_s
    held_s = 0.0 if node.released_at is None else node.hold_results_s  # for a result that it thinks is wanted
    return state.now - node.state_since > pool.policy.boot_timeout_s + lease_s + held_s
