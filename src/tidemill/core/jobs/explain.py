"""Why a job waits, in plain words. Worked out when someone asks, so that waiting costs nothing."""

from __future__ import annotations

from tidemill.core import after_down, reconciliation
from tidemill.core.cloud import limits, listing, market
from tidemill.core.jobs import admission, disk_waits
from tidemill.core.nodes import pool_health, upgrades
from tidemill.core.scheduling.waiting_jobs import JobRequirements
from tidemill.core.state import Node, Pool, State
from tidemill.model.jobs import JobRecord, JobState
from tidemill.model.nodes import NodeState
from tidemill.model.offers import Offer

_MAX_IDS_SHOWN = 5
_COMING = {
    NodeState.REQUESTED: "to be launched",
    NodeState.BOOTING: "to boot",
    NodeState.PREPARING: "to finish the pool's setup",
    NodeState.RESUMING: "to be started again",
    NodeState.STOPPING: "to finish stopping, and start again",
}


class Explainer:
    """For one moment: jobs that are alike share their answer."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._by_requirements: dict[JobRequirements, str] = {}

    def reason(self, job: JobRecord) -> str:
        if job.state is JobState.RUNNING:
            return self._while_running(job)
        return "; ".join(filter(None, [job.reason, self._while_queued(job)]))

    def _while_running(self, job: JobRecord) -> str:
        parts = [f"it is being stopped: {job.reason}"] if job.cancelling else []
        parts += list(disk_waits.reasons(self._state, job))[:1]
        nodes = (self._state.nodes[slot.node_id] for slot in job.slots if slot.attempt and not slot.ending)
        if away := next(
            (node for node in nodes if not node.linked and (node.link_problem or node.reason)), None
        ):
            parts.append(f"{away.id} is {node_condition(away)}")
        return "; ".join(parts)

    def _while_queued(self, job: JobRecord) -> str:
        state = self._state
        group = state.groups[job.submission.id]
        if job.id in state.held_back and job.submission.id not in state.admitting:
            if not group.awaited:
                return f"waiting for its turn: at most {job.spec.max_parallel} members run at once"
            ids = sorted(group.awaited)
            more = f" and {len(ids) - _MAX_IDS_SHOWN} more" if len(ids) > _MAX_IDS_SHOWN else ""
            return f"waiting for job {', '.join(ids[:_MAX_IDS_SHOWN])}{more} to end"
        if state.reconciliation.sites and (site := _unreconciled_site(state, group.requirements)):
            return reconciliation.describe_wait(state, site)
        if late := next((n for slot in job.slots if not (n := state.nodes[slot.node_id]).is_serving), None):
            return _waiting_for_node(state, late)
        if old := upgrades.node_in_the_way(state, job, job.slots):
            return f"waiting for the jobs on {old.id}, which an earlier version of Tidemill started"
        if group.requirements not in self._by_requirements:
            self._by_requirements[group.requirements] = _waiting_in_line(
                state, group.requirements.fitted_to(state.policy)
            )
        return self._by_requirements[group.requirements]


def node_condition(node: Node) -> str:
    if node.state in (NodeState.READY, NodeState.DRAINING) and not node.linked:
        return "not answering" + (f" ({node.link_problem})" if node.link_problem else "")
    return node.state.value + (f" ({node.reason})" if node.reason else "")


def pool_problem(state: State, pool: Pool) -> str:
    if pool_health.is_paused(state, pool):
        return f"paused: {pool.problem}"
    site = state.sites.get(pool.policy.site)
    return pool.offers_problem or pool.problem or (site.problem if site else "")


def warnings(state: State) -> list[str]:
    found = list(state.spend.exhausted.values())
    found += [*disk_waits.warnings(state), *after_down.warnings(state)]
    if sites := sorted(state.reconciliation.sites):
        found.append(f"Jobs wait, since {reconciliation.describe_wait(state, sites[0])}")
    found += [
        f"{node.id} has not ended: {node.reason}. Look at {node.instance_id} in the provider's console."
        for node in state.nodes.values()
        if node.overdue_as
    ]
    for site in state.sites.values():
        if site.problem:
            found.append(
                f"Cannot list the machines in {site.name}: {site.problem} "
                "Running jobs go on, and idle nodes power themselves off."
            )
        elif site.power_problem and any(line.waiting or line.in_flight for line in site.power.values()):
            found.append(f"In {site.name}, {site.power_problem}")
        elif listing.doubts_itself(site) and any(node.written_off for node in site.nodes.values()):
            found.append(
                f"Most nodes in {site.name} are silent at once: check this machine's network and ssh_cidrs."
            )
    return found


def _unreconciled_site(state: State, requirements: JobRequirements) -> str:
    pools = requirements.pools(state.policy)
    sites = (reconciliation.blocking_site(state, state.pools[name].policy.site, pools) for name in pools)
    return next(filter(None, sites), "")


def _draining(pool: Pool) -> str:
    """A node that takes no new job still counts against max_nodes, however much room it has."""
    node = next((each for each in pool.nodes.values() if each.state is NodeState.DRAINING), None)
    return f"; {node.id} takes no new job, since {node.reason}" if node and node.reason else ""


def _waiting_for_node(state: State, node: Node) -> str:
    offer, site = node.offer, state.site(node.site)
    if node.capabilities.is_controller_host:
        return "waiting for a local node to start" + (f" ({node.link_problem})" if node.link_problem else "")
    text = f"waiting for {node.id} ({offer.instance_type}, {offer.market}, ${offer.hourly_usd:g}/h) "
    text += _COMING.get(node.state, "to answer")
    launch = site.launches.get(node.launch_id)
    problem = (launch.problem if launch else node.reason) or site.problem
    earlier = state.pool_of(node).problem
    return text + (f": {problem}" if problem else f"; the one before it failed: {earlier}" if earlier else "")


def _waiting_in_line(state: State, requirements: JobRequirements) -> str:
    if problem := admission.routing_problem(state.policy, requirements):
        return problem
    pools = [state.pools[settings.name] for settings in requirements.named_pools(state.policy)]
    usable = [pool for pool in pools if not requirements.objection(pool.policy)] or pools
    return "; ".join(f"pool {pool.name}: {_obstacle(state, pool, requirements)}" for pool in usable)


def _obstacle(state: State, pool: Pool, requirements: JobRequirements) -> str:
    if reason := requirements.objection(pool.policy) or limits.out_of_money(state, pool, requirements.user):
        return reason
    if pool_health.is_paused(state, pool):
        return f"it is paused: {pool.problem}"
    if pool.offers is None:
        return pool.offers_problem or "looking up its machines and prices"
    if reason := admission.objection(state, pool, requirements, pool.offers):
        return f"it cannot hold {admission.describe_need(requirements)}: {reason}"
    site = state.site(pool.policy.site)
    if pool.capabilities.has_fixed_size:
        refused = market.refusal(site, pool.offers[0])
        return f"waiting for {admission.describe_need(requirements)} to come free" + (
            f": {refused.message}" if refused else _draining(pool)
        )
    if offer := market.cheapest(state, pool, requirements):
        return _limit_in_the_way(state, pool, requirements, offer)
    for offer in sorted(pool.offers, key=lambda each: each.hourly_usd):
        suits = offer.capacity.holds(requirements.need) and requirements.accepts(offer, pool.policy)
        if suits and (refused := market.refusal(site, offer)):
            return (
                f"every machine that fits is sold out or refused, and will be tried again: {refused.message}"
            )
    return pool.problem or "its machines come up with less memory than the job needs"


def _limit_in_the_way(state: State, pool: Pool, requirements: JobRequirements, offer: Offer) -> str:
    budget, left = state.policy.budget, limits.headroom(state, pool, requirements.user)
    hourly_usd, key = requirements.nodes * offer.total_hourly_usd, (offer.market, offer.quota_group)
    costs = f"{offer.instance_type} would add ${hourly_usd:.3f}/h with its disk and address"
    if requirements.nodes * offer.capacity.millicpus > left.millicpus.get(key, float("inf")):
        return f"it is held back by a vCPU quota: {state.site(pool.policy.site).quotas[key].message}"
    if hourly_usd > limits.fleet_hourly_left_usd(state):
        return f"it is held back by the budget of ${budget.fleet.hourly_usd:g} an hour: {costs}"
    if hourly_usd > limits.user_hourly_left_usd(state, requirements.user):
        cap_usd = budget.per_user.hourly_usd
        return f"it is held back by {requirements.user}'s budget of ${cap_usd:g} an hour: {costs}"
    if left.nodes < requirements.nodes:
        held = sorted({node.held_by for node in pool.nodes.values()} - {"", requirements.hold})[
            :_MAX_IDS_SHOWN
        ]
        holders = f"; machines held as {', '.join(held)} count until they are terminated" if held else ""
        most = limits.max_nodes(state, pool)
        return f"waiting for room, as the pool may have {most} nodes (max_nodes){holders}{_draining(pool)}"
    if pool_health.is_probing(pool):
        return f"trying one machine first, since the last failed: {pool.problem}"
    if any(pool.name in other.claim.pools for other in state.pools.values() if other.claim):
        return "room is being kept for an earlier job"
    return state.site(pool.policy.site).problem or "choosing a machine"
