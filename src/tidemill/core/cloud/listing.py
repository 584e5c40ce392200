"""Holding our records against the provider's list: states, deadlines, and the sweep for orphans.

Deadlines are checked only here, after a listing that worked, and on the site's connected clock. So a closed
laptop or a cut network never makes a node look late.
"""

from __future__ import annotations

from collections.abc import Sequence

from tidemill.core.cloud import launches, market, power
from tidemill.core.effects import TERMINATE, ListMachines
from tidemill.core.events import Listed
from tidemill.core.money import billing, estimates, leases, unseen_runs
from tidemill.core.nodes import fleet, node_lifecycle, pool_health
from tidemill.core.scheduling import reservations
from tidemill.core.state import ASLEEP, LINKED, Node, Site, State
from tidemill.model.machines import ENDING, UP, Machine, MachineState
from tidemill.model.nodes import NodeState
from tidemill.model.reasons import Why

# When most nodes go silent at once the fault is probably ours, and they get this many times as long.
_SELF_DOUBT_FACTOR = 8
_SELF_DOUBT_NODES = 2
_LISTINGS_PER_DEADLINE = 4
_EAGER_POLL_GROWTH, _LAZY_POLL_GROWTH = 2, 4


def send_due(state: State, site: Site) -> float:
    """Returns when to come back."""
    due_at = max(site.list_at, site.list_backoff.until)
    if site.listing:
        return float("inf")
    if due_at > state.now:
        return due_at
    site.listing, site.list_at = True, float("inf")
    state.effects.append(ListMachines(site.name, state.now, list(site.nodes)))
    return float("inf")


def on_listed(state: State, event: Listed) -> None:
    site = state.touched_sites[event.site] = state.site(event.site)
    site.listing = False
    if site.stale_listing:
        site.stale_listing = False
        return  # from before a sleep: another listing is already due
    if site.blind:
        site.blind = False
        state.spend.needs_closing = state.reschedule = True
    if event.failure:
        site.problem, site.listed_at = event.failure.reason, None
        state.back_off(site.list_backoff)
        site.list_at = state.now if site.nodes or site.launches else state.now + state.timings.sweep_s
        return
    site.connected_s, site.listed_at, site.problem = site.clock_s(state.now), state.now, None
    site.list_backoff.reset()
    _explain_strangers(state, site, event.machines)
    listed = {machine.instance_id: machine for machine in event.machines}
    doubting = doubts_itself(site)
    for node in list(site.nodes.values()):
        if machine := listed.get(node.instance_id):
            _observe(state, node, machine, event.asked_at)
            _enforce_termination(state, site, node, machine)
        else:
            _miss(state, site, node)
        _enforce_deadline(state, site, node, doubting)
    launches.give_up_overdue(state, site)
    site.list_at = min(site.list_at, state.now + _next_listing_s(state, site))


def doubts_itself(site: Site) -> bool:
    awake = [node for node in site.nodes.values() if node.state in (NodeState.READY, NodeState.DRAINING)]
    silent = sum(node.silent_since is not None for node in awake)
    return silent >= _SELF_DOUBT_NODES and 2 * silent > len(awake)


def _explain_strangers(state: State, site: Site, machines: Sequence[Machine]) -> None:
    strangers = [m for m in machines if m.instance_id not in site.nodes and m.state not in ENDING]
    for launch in list(site.launches.values()):
        if found := [machine for machine in strangers if machine.launch_id == launch.record.order.launch_id]:
            launch.uncertain = True
            launches.adopt(state, site, launch, found)
    sweep_orphans(state, site, strangers)


def sweep_orphans(state: State, site: Site, strangers: Sequence[Machine]) -> None:
    # A listing is older than our records, and may show a machine that has since ended: hence the grace.
    site.orphans = {
        machine.instance_id: site.orphans.get(machine.instance_id, site.connected_s)
        for machine in strangers
        if not _is_accounted_for(state, machine)
    }
    for instance_id, seen_s in site.orphans.items():
        if site.connected_s - seen_s >= state.timings.orphan_grace_s:
            state.note("orphan", instance_id, "it has this home's tag but no record, and is terminated")
            site.power[TERMINATE].waiting[instance_id] = None
            site.orphans[instance_id] = site.connected_s


def _is_accounted_for(state: State, machine: Machine) -> bool:
    """At any site: two profiles, or two sets of keys, may lead to the same account."""
    return any(
        machine.instance_id in site.nodes or machine.launch_id in site.launches
        for site in state.sites.values()
    )


def _observe(state: State, node: Node, machine: Machine, asked_at: float) -> None:
    node.unlisted_mark_s = None
    unseen_runs.bill(state, node, machine, asked_at)
    if machine.state in UP:
        leases.on_listed_up(state, node, machine, asked_at)
    if machine.state in ENDING:
        _observe_ending(state, node, machine)
        return
    if node.powered_since is None:
        billing.disk_seen(state, node, asked_at)
    # For a while after a call, a listing may still show what was true before it.
    settled = node.answered_at is None or asked_at - node.answered_at > state.timings.stale_state_s
    if machine.state in UP:
        _observe_up(state, node, machine, settled)
    elif _predates_resume(state, node, machine, asked_at):
        return
    elif node.state in ASLEEP or (node.state in LINKED and settled and not node.linked):
        # While its agent answers, such a listing is stale. If it is true, the link breaks next.
        _observe_asleep(state, node, machine)
    elif node.state in (NodeState.TERMINATING, NodeState.RESUMING) and settled:
        fleet.power_off(state, node, machine)
        if node.state is NodeState.TERMINATING and node.answered_at is not None:
            fleet.ask_for_power(state, node)


def _predates_resume(state: State, node: Node, machine: Machine, asked_at: float) -> bool:
    """Whether it is still listed with the start time of its former run."""
    since, timings = node.powered_since, state.timings
    if not node.is_booting or since is None or machine.started_at is None:
        return False
    is_former_run = machine.started_at < min(node.powered_off_at, since - timings.stale_state_s)
    return is_former_run and asked_at - since < timings.visibility_s


def _observe_up(state: State, node: Node, machine: Machine, settled: bool) -> None:
    if node.state is NodeState.RESUMING and settled:
        power.started(state, node)  # our call went through unanswered, or someone else made it
    if node.state in LINKED:
        if machine.address and (machine.address, machine.private_address) != (
            node.address,
            node.private_address,
        ):
            node.address, node.private_address = machine.address, machine.private_address
            state.save_node(node)
            if not node.is_booting and node.silent_since is None:
                node_lifecycle.fall_silent(state, node)
            fleet.connect(state, node)
    elif node.stopped_itself and settled:
        # The listing was wrong, and a stop would end its jobs. Resuming a running machine only reconnects.
        fleet.move(state, node, NodeState.STOPPED, node.reason)
        node_lifecycle.review(state, node)
    elif node.state is NodeState.STOPPED and settled:
        fleet.move(state, node, NodeState.STOPPING, Why.STARTED_OUTSIDE())
    elif (
        node.state in (NodeState.STOPPING, NodeState.TERMINATING) and node.answered_at is not None and settled
    ):
        fleet.ask_for_power(state, node)


def _observe_asleep(state: State, node: Node, machine: Machine) -> None:
    if node.state in LINKED:
        fleet.power_off(state, node, machine)
        if not node.has_been_ready:
            node_lifecycle.fail(state, node, Why.OFF_DURING_BOOT())
            return
        state.note("node", node.id, "it stopped by itself, or was stopped from outside Tidemill")
        fleet.move(state, node, NodeState.STOPPING, Why.STOPPED_OUTSIDE())
        node.stopped_itself = True
        if not node.held_by:
            reservations.evict(state, node)
    if node.state is NodeState.STOPPED:
        fleet.power_off(state, node, machine)
    if node.state is NodeState.STOPPING:
        fleet.power_answered(state, node, machine)
        if machine.state is MachineState.STOPPED:
            node.answered_at = state.now
            fleet.move(state, node, NodeState.STOPPED, node.reason)
            node_lifecycle.review(
                state, node
            )  # if it must come back, nothing else may take its share of a limit


def _observe_ending(state: State, node: Node, machine: Machine) -> None:
    if node.state is not NodeState.TERMINATING:
        fleet.power_off(state, node, machine)
        reason = Why.MACHINE_TERMINATED(message=machine.reason)
        state.note("reclaim" if machine.reclaimed else "node", node.id, reason)
        if machine.reclaimed:
            market.set_aside_reclaimed(state, node)
        never_came_up = not node.has_been_ready and not machine.reclaimed
        evicted = node_lifecycle.terminate(state, node, reason)
        if never_came_up:
            pool_health.boot_failed(state, node, reason, evicted)
    fleet.power_answered(state, node, machine)
    if machine.state is MachineState.TERMINATED:
        estimates.disk_ended(state, node, machine)
        node_lifecycle.gone(state, node, node.reason, reclaimed=machine.reclaimed)
    else:
        billing.disk_seen(state, node, state.now)


def _miss(state: State, site: Site, node: Node) -> None:
    if node.linked:
        node.unlisted_mark_s = None  # it talks, so it exists
    elif node.unlisted_mark_s is None:
        node.unlisted_mark_s = site.connected_s
    elif site.connected_s - node.unlisted_mark_s > state.timings.visibility_s:
        state.note("node", node.id, Why.NOT_LISTED())
        fleet.power_off(state, node)
        estimates.disk_ended(state, node, None)
        node_lifecycle.gone(state, node, Why.NOT_LISTED())


def _enforce_termination(state: State, site: Site, node: Node, machine: Machine) -> None:
    """A machine that is shutting down costs nothing and cannot come back, but its processes may still run."""
    if node.state is not NodeState.TERMINATING:
        return
    timings, waited_s = state.timings, site.connected_s - node.waiting_mark_s
    if machine.state is MachineState.SHUTTING_DOWN and waited_s >= timings.resume_deadline_s:
        reason = Why.LEFT_TO_PROVIDER()
        state.note("node", node.id, reason)
        node_lifecycle.gone(state, node, reason)
    elif waited_s >= timings.terminating_deadline_s and node.overdue_as != machine.state.value:
        with fleet.retallied(state, node):
            node.overdue_as = machine.state.value
        node.reason = Why.TERMINATION_OVERDUE(state=node.overdue_as, minutes=round(waited_s / 60))
        state.note("node", node.id, node.reason)
        state.supply_grew()
        fleet.ask_for_power(state, node)


def _deadline_s(state: State, node: Node) -> float | None:
    policy = state.pool_of(node).policy
    if node.state is NodeState.BOOTING:
        return policy.boot_timeout_s
    if node.state is NodeState.PREPARING:
        return policy.setup_timeout_s
    if node.state is NodeState.STOPPING:
        return state.timings.resume_deadline_s if node.has_attempts else state.timings.stopping_deadline_s
    return policy.lost_after_s if node.silent_since is not None else None


def _enforce_deadline(state: State, site: Site, node: Node, doubting: bool) -> None:
    deadline_s = _deadline_s(state, node)
    if deadline_s is None:
        return
    if doubting and node.silent_since is not None:
        deadline_s *= _SELF_DOUBT_FACTOR
    if site.connected_s - node.waiting_mark_s < deadline_s:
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


def _next_listing_s(state: State, site: Site) -> float:
    timings = state.timings
    jobs_wait = state.queue.classes or any(node.slots and not node.linked for node in site.nodes.values())
    growth = _EAGER_POLL_GROWTH if jobs_wait else _LAZY_POLL_GROWTH
    site.poll_s = min(max(growth * site.poll_s, timings.poll_first_s), timings.poll_longest_s)
    if not (site.nodes or site.launches or site.orphans):
        return timings.empty_sweep_s if site.capabilities.costs_money else float("inf")
    wait_s = timings.poll_longest_s if site.launches or site.orphans else timings.sweep_s
    for node in site.nodes.values():
        changing = node.state in fleet.POWER_ACTIONS or node.silent_since is not None
        if changing or (node.state is NodeState.BOOTING and not node.address):
            wait_s = min(wait_s, site.poll_s)
        if (deadline_s := _deadline_s(state, node)) is not None:
            wait_s = min(wait_s, timings.poll_longest_s, deadline_s / _LISTINGS_PER_DEADLINE)
    return max(wait_s, timings.poll_first_s)
