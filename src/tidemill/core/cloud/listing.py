"""Holding our records against the provider's list: states, deadlines, and the sweep for orphans.

For each node, a listing that is not stale is recorded as its observed power. That is then reconciled with the
wanted power.

Deadlines are checked only here, after a listing that worked, and on the site's watched time. So a closed
laptop or a cut network never makes a node look late.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tidemill.core import after_restore
from tidemill.core.cloud import launches, market, power, regions
from tidemill.core.cloud.records import SiteState
from tidemill.core.effects import TERMINATE, ListMachines
from tidemill.core.events import Listed
from tidemill.core.money import billing, estimates, leases
from tidemill.core.nodes import fleet, node_lifecycle, pool_health
from tidemill.core.nodes.records import CHANGING_POWER, LiveNode
from tidemill.core.scheduling import reservations
from tidemill.core.state import State
from tidemill.model.machines import ENDING, UP, Machine, MachineState
from tidemill.model.nodes import NodeState, ObservedPower, Retirement, WantedPower
from tidemill.model.reasons import Why

# When most nodes go silent at once the fault is probably ours, and they get this many times as long.
_MOSTLY_SILENT_FACTOR = 8
_MOSTLY_SILENT_NODES = 2
_LISTINGS_PER_DEADLINE = 4
_EAGER_POLL_GROWTH, _LAZY_POLL_GROWTH = 2, 4


def send_due(state: State, site: SiteState) -> float:
    """Returns when to come back."""
    due_at = math.inf if site.listing_in_flight else max(site.list_at, site.list_backoff.until)
    if due_at > state.now:
        return due_at
    site.listing_in_flight, site.list_at = True, math.inf
    state.effects.append(ListMachines(site.name, state.now, list(site.nodes)))
    return math.inf


def on_listed(state: State, event: Listed) -> None:
    site = state.touch_site(event.site)
    site.listing_in_flight = False
    if site.listing_predates_sleep:
        site.listing_predates_sleep = False
        return  # another listing is already due
    if site.awaits_listing:
        site.awaits_listing = False
        state.spend.needs_closing = state.reschedule = True
    if event.failure:
        site.problem, site.listed_at = event.failure.reason, None
        state.back_off(site.list_backoff)
        site.list_at = state.now if site.nodes or site.launches else state.now + state.timings.sweep_s
        if site.listings_failing_since is None:
            site.listings_failing_since = state.now
        regions.on_calls_failing(state, site, site.listings_failing_since, site.problem)
        launches.give_up_lapsed(state, site)
        return
    site.listings_failing_since = None
    former_watched_s = site.watched_s
    site.watched_s, site.listed_at, site.problem = site.clock_s(state.now), state.now, None
    site.list_backoff.reset()
    _adopt_or_sweep(state, site, event.machines)
    listed = {machine.instance_id: machine for machine in event.machines}
    silence_factor = _MOSTLY_SILENT_FACTOR if is_mostly_silent(site) else 1
    for node in list(site.nodes.values()):
        if machine := listed.get(node.instance_id):
            _on_machine_listed(state, site, node, machine, event.asked_at)
        else:
            _on_machine_unlisted(state, site, node)
        _enforce_deadline(state, site, node, silence_factor)
    launches.give_up_overdue(state, site)
    site.list_at = min(site.list_at, state.now + _next_listing_s(state, site))
    after_restore.on_listed(state, site, event.machines, former_watched_s)


def is_mostly_silent(site: SiteState) -> bool:
    up = [node for node in site.nodes.values() if node.state in (NodeState.READY, NodeState.DRAINING)]
    silent = sum(node.is_silent for node in up)
    return silent >= _MOSTLY_SILENT_NODES and 2 * silent > len(up)


def _adopt_or_sweep(state: State, site: SiteState, machines: Sequence[Machine]) -> None:
    unknown = [m for m in machines if m.instance_id not in site.nodes and m.state not in ENDING]
    for launch in list(site.launches.values()):
        if found := [machine for machine in unknown if machine.launch_id == launch.record.order.launch_id]:
            launch.uncertain = True
            launches.adopt(state, site, launch, found)
    sweep_orphans(state, site, unknown)


def sweep_orphans(state: State, site: SiteState, unknown: Sequence[Machine]) -> None:
    # A listing is older than our records, and may show a machine that has since ended: hence the grace.
    site.orphans = {
        machine.instance_id: site.orphans.get(machine.instance_id, site.watched_s)
        for machine in unknown
        if not _is_accounted_for(state, machine)
    }
    for instance_id, seen_s in site.orphans.items():
        if site.watched_s - seen_s >= state.timings.orphan_grace_s:
            state.note("orphan", instance_id, "it has this home's tag but no record, and is terminated")
            site.calls[TERMINATE].waiting[instance_id] = None
            site.orphans[instance_id] = site.watched_s


def _is_accounted_for(state: State, machine: Machine) -> bool:
    """At any site: two profiles, or two sets of keys, may lead to the same account."""
    return any(
        machine.instance_id in site.nodes or machine.launch_id in site.launches
        for site in state.sites.values()
    )


def _on_machine_listed(
    state: State, site: SiteState, node: LiveNode, machine: Machine, asked_at: float
) -> None:
    node.unlisted_since_s = None
    leases.on_listed(state, node, machine, asked_at)
    if _is_stale(state, node, machine, asked_at):
        return
    was_stopped, former_observed = node.state is NodeState.STOPPED, node.observed
    _record(state, node, machine)
    _reconcile(state, node, machine, was_stopped)
    if node.state is NodeState.TERMINATING:
        _await_termination(state, site, node, machine, has_changed=node.observed is not former_observed)
    elif node.state is NodeState.STOPPED and not was_stopped:
        node.power_confirmed_at = state.now
        node_lifecycle.review(state, node)  # if it must come back, nothing may take its share of a limit


def _is_stale(state: State, node: LiveNode, machine: Machine, asked_at: float) -> bool:
    """The one rule: a listing that goes against our latest news of the machine is stale while that holds."""
    if machine.state in ENDING:
        return False  # nothing undoes a termination
    if (machine.state in UP) == node.is_up and node.wanted is not WantedPower.TERMINATED:
        return False
    return asked_at <= _news_holds_until(state, node, machine)


def _news_holds_until(state: State, node: LiveNode, machine: Machine) -> float:
    if node.is_connected:
        return math.inf  # if it really is off, the link breaks next
    timings, since = state.timings, node.powered_since or node.state_since
    until = -math.inf if node.power_confirmed_at is None else node.power_confirmed_at + timings.stale_state_s
    # A listing with the start time of its former run is older than the resume, however late it comes.
    if node.is_booting and machine.started_at is not None:
        is_former_run = machine.started_at < min(node.powered_off_at, since - timings.stale_state_s)
        return max(until, since + timings.visibility_s) if is_former_run else until
    return until


def _record(state: State, node: LiveNode, machine: Machine) -> None:
    if machine.state not in UP:
        leases.power_off(state, node, machine)
    if machine.state in ENDING:
        fleet.observe(state, node, ObservedPower.SHUTTING_DOWN)  # until its attempts have been ended
    elif machine.state in UP and node.wanted is WantedPower.UNDECIDED:
        # One of two listings was wrong. A start settles it: on a running machine it only reconnects.
        fleet.observe(state, node, ObservedPower.STOPPED)
    elif machine.state in UP:
        fleet.observe(state, node, ObservedPower.RUNNING)
    elif node.observed is not ObservedPower.STOPPED:  # which it stays until it is seen to run
        fleet.observe(state, node, ObservedPower(machine.state.value))


def _reconcile(state: State, node: LiveNode, machine: Machine, was_stopped: bool) -> None:
    """Gives in to what cannot be helped, and then asks again for whatever is still wanted."""
    if node.observed is ObservedPower.RUNNING:
        _reconcile_running(state, node, machine, was_stopped)
    elif node.observed is not ObservedPower.SHUTTING_DOWN:
        _reconcile_stopped(state, node)
    elif node.wanted is not WantedPower.TERMINATED:
        _accept_termination(state, node, machine)
    if node.needed_call and node.power_confirmed_at is not None:
        fleet.queue_call(state, node, node.needed_call)
    elif not (node.needed_call or node.is_up):
        node.power_confirmed_at = node.power_confirmed_at or state.now


def _reconcile_running(state: State, node: LiveNode, machine: Machine, was_stopped: bool) -> None:
    if was_stopped:
        fleet.set_reason(state, node, Why.STARTED_OUTSIDE())
    elif node.state is NodeState.RESUMING:
        power.started(state, node)  # our call went through unanswered, or someone else made it
    has_moved = (machine.address, machine.private_address) != (node.address, node.private_address)
    if node.is_up and machine.address and has_moved:
        fleet.set_machine(state, node, machine)


def _reconcile_stopped(state: State, node: LiveNode) -> None:
    if node.is_up and not node.has_been_ready:
        node_lifecycle.fail(state, node, Why.OFF_DURING_BOOT())
    elif node.is_up:
        state.note("node", node.id, "it stopped by itself, or was stopped from outside Tidemill")
        fleet.want(state, node, WantedPower.UNDECIDED, Why.STOPPED_OUTSIDE())
        if not node.held_by:
            reservations.evict(state, node)
    if node.wanted is WantedPower.UNDECIDED and node.observed is ObservedPower.STOPPED:
        fleet.want(state, node, WantedPower.STOPPED, node.reason)


def _accept_termination(state: State, node: LiveNode, machine: Machine) -> None:
    reason = Why.MACHINE_TERMINATED(message=machine.reason)
    state.note("reclaim" if machine.reclaimed else "node", node.id, reason)
    if machine.reclaimed:
        market.set_aside_reclaimed(state, node)
    evicted = node_lifecycle.terminate(state, node, reason)
    if not (node.has_been_ready or machine.reclaimed):
        pool_health.boot_failed(state, node, reason, evicted)


def _await_termination(
    state: State, site: SiteState, node: LiveNode, machine: Machine, *, has_changed: bool
) -> None:
    """A machine that is shutting down costs nothing and cannot come back, but its processes may still run."""
    if machine.state is MachineState.TERMINATED:
        estimates.disk_ended(state, node, machine)
        node_lifecycle.gone(state, node, node.reason, reclaimed=machine.reclaimed)
        return
    timings, waited_s = state.timings, site.watched_s - node.waiting_since_s
    is_reported = node.retirement is Retirement.OVERDUE and not has_changed
    if machine.state is MachineState.SHUTTING_DOWN:
        billing.disk_seen(state, node, state.now)
    if machine.state is MachineState.SHUTTING_DOWN and waited_s >= timings.resume_deadline_s:
        state.note("node", node.id, Why.LEFT_TO_PROVIDER())
        node_lifecycle.gone(state, node, Why.LEFT_TO_PROVIDER())
    elif waited_s >= timings.terminating_deadline_s and not is_reported:
        reason = Why.TERMINATION_OVERDUE(state=machine.state.value, minutes=round(waited_s / 60))
        fleet.set_retirement(state, node, Retirement.OVERDUE, reason)
        state.note("node", node.id, reason)
        state.supply_grew()
        fleet.queue_call(state, node, TERMINATE)


def _on_machine_unlisted(state: State, site: SiteState, node: LiveNode) -> None:
    if node.is_connected or (node.capabilities.has_hosts and node.has_attempts):
        node.unlisted_since_s = None  # it talks, or else no listing could show that its jobs are dead
    elif node.unlisted_since_s is None:
        node.unlisted_since_s = site.watched_s
    elif site.watched_s - node.unlisted_since_s > state.timings.visibility_s:
        state.note("node", node.id, Why.NOT_LISTED())
        leases.power_off(state, node)
        estimates.disk_ended(state, node, None)
        node_lifecycle.gone(state, node, Why.NOT_LISTED())


def _deadline_s(state: State, node: LiveNode) -> float | None:
    policy = state.pool_of(node).policy
    if node.state is NodeState.BOOTING:
        return None if node.capabilities.has_hosts else policy.boot_timeout_s  # no other can take its place
    if node.state is NodeState.PREPARING:
        return policy.setup_timeout_s
    if node.state is NodeState.STOPPING:
        return state.timings.resume_deadline_s if node.has_attempts else state.timings.stopping_deadline_s
    return policy.lost_after_s if node.is_silent and not node.capabilities.has_hosts else None


def _enforce_deadline(state: State, site: SiteState, node: LiveNode, silence_factor: int) -> None:
    deadline_s = _deadline_s(state, node)
    if deadline_s is None:
        return
    deadline_s *= silence_factor if node.is_silent else 1
    if site.watched_s - node.waiting_since_s < deadline_s:
        return
    silent = Why.SILENT(silent_s=deadline_s, detail=node.link_problem)
    if node.state is NodeState.BOOTING:
        node_lifecycle.fail(state, node, Why.BOOT_TIMEOUT(timeout_s=deadline_s, detail=node.link_problem))
    elif node.state is NodeState.PREPARING:
        node_lifecycle.fail(state, node, Why.SETUP_TIMEOUT(timeout_s=deadline_s))
    elif node.state is NodeState.STOPPING:
        if node.has_attempts or not node.held_by:
            node_lifecycle.terminate(state, node, Why.STOP_OVERDUE())
    elif node.held_by:
        node_lifecycle.fail(state, node, silent)
    else:
        state.note("node", node.id, f"{silent}, and is terminated")
        node_lifecycle.terminate(state, node, Why.SILENT_TOO_LONG(detail=node.link_problem))


def _next_listing_s(state: State, site: SiteState) -> float:
    timings = state.timings
    is_awaited = any(node.slots and not node.is_connected for node in site.nodes.values())
    growth = _EAGER_POLL_GROWTH if state.queue.classes or is_awaited else _LAZY_POLL_GROWTH
    site.poll_s = min(max(growth * site.poll_s, timings.poll_first_s), timings.poll_longest_s)
    if not (site.nodes or site.launches or site.orphans):
        return timings.empty_sweep_s if site.capabilities.costs_money else math.inf
    wait_s = timings.poll_longest_s if site.launches or site.orphans else timings.sweep_s
    for node in site.nodes.values():
        changing = node.state in CHANGING_POWER or node.is_silent
        if changing or (node.state is NodeState.BOOTING and not node.address):
            wait_s = min(wait_s, site.poll_s)
        if (deadline_s := _deadline_s(state, node)) is not None:
            wait_s = min(wait_s, timings.poll_longest_s, deadline_s / _LISTINGS_PER_DEADLINE)
    return max(wait_s, timings.poll_first_s)
