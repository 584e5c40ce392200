"""Stopping, starting and terminating machines, many to a call."""

from __future__ import annotations

from itertools import islice

from tidemill.core.cloud import launches
from tidemill.core.cloud.records import SiteState
from tidemill.core.effects import START, Power
from tidemill.core.events import PowerAnswered
from tidemill.core.money import billing, leases
from tidemill.core.nodes import fleet, node_lifecycle, pool_health
from tidemill.core.nodes.records import CHANGING_POWER, LiveNode
from tidemill.core.scheduling import reservations
from tidemill.core.state import State
from tidemill.model.machines import Failure, Fault, Machine, MachineState
from tidemill.model.nodes import WantedPower
from tidemill.model.reasons import Why

MAX_MACHINES_PER_CALL = 1000
_TEMPORARY_FAULTS = (Fault.THROTTLED, Fault.UNKNOWN, Fault.DENIED)


def send_due(state: State, site: SiteState) -> float:
    """Sends what the rate limits allow, and returns when to come back."""
    due_at = float("inf")
    for action, queue in site.calls.items():
        # After an absence the listing goes first, as a call would overwrite when a machine stopped.
        if queue.in_flight or not queue.waiting or site.awaits_listing:
            continue
        # A start would also hide a run that no listing has shown, and only a listing gives the new address.
        if action == START and site.listed_at is None:
            continue
        ready_at = max(queue.backoff.until, queue.limit.ready_at())
        if ready_at > state.now:
            due_at = min(due_at, ready_at)
            continue
        instance_ids = list(islice(queue.waiting, MAX_MACHINES_PER_CALL))
        if action == START:
            # One sold-out type would fail the start of all the others.
            offer = site.nodes[instance_ids[0]].offer
            instance_ids = [each for each in instance_ids if site.nodes[each].offer == offer]
        for instance_id in instance_ids:
            del queue.waiting[instance_id]
        queue.limit.take(state.now)
        queue.in_flight = True
        state.effects.append(Power(site.name, action, instance_ids))
    return due_at


def on_answered(state: State, event: PowerAnswered) -> None:
    site = state.touch_site(event.site)
    queue = site.calls[event.action]
    queue.in_flight = False
    asked = (site.nodes.get(instance_id) for instance_id in event.instance_ids)
    waiting = [node for node in asked if node and node.needed_call == event.action]
    if event.failure is None:
        queue.backoff.reset()
        site.power_problem = ""
        if _is_awaited(state, site, event.action, waiting):
            state.list_soon(site)
        for node in waiting:
            if event.action == START:
                started(state, node)
            else:
                _power_off_accepted(state, site, node)
        return
    state.back_off(queue.backoff)
    site.power_problem = f"cannot {event.action} machines: {event.failure.reason}"
    site.list_at = min(site.list_at, state.now + state.timings.poll_longest_s)
    for node in waiting:
        if event.action == START:
            _start_failed(state, site, node, event.failure)
        elif node.power_confirmed_at is None:
            fleet.queue_call(state, node, event.action)


def _power_off_accepted(state: State, site: SiteState, node: LiveNode) -> None:
    node.power_confirmed_at = node.power_confirmed_at or state.now
    # A call passes over a machine that is too new for the provider to find, and still succeeds.
    is_new = node.powered_since is not None and state.now - node.powered_since < state.timings.visibility_s
    if not (is_new and node.capabilities.lists_late):
        site.calls[node.needed_call].waiting.pop(node.instance_id, None)
        leases.power_off(state, node)


def _is_awaited(state: State, site: SiteState, action: str, asked: list[LiveNode]) -> bool:
    """If no job waits for these machines, the listings that watch an earlier batch can serve this one too."""
    if action == START or state.queue.classes or any(node.slots for node in asked):
        return True
    return not any(node.state in CHANGING_POWER and node.power_confirmed_at for node in site.nodes.values())


def started(state: State, node: LiveNode) -> None:
    if node.powered_since is None:
        billing.power_on(state, node, state.now)
    # It comes back with another public address, which a listing tells.
    machine = Machine(node.instance_id, MachineState.PENDING, private_address=node.private_address)
    fleet.set_machine(state, node, machine)


def _start_failed(state: State, site: SiteState, node: LiveNode, failure: Failure) -> None:
    holds_files = node.has_attempts or bool(node.held_by)
    patience_s = state.timings.resume_deadline_s if holds_files else state.timings.launch_deadline_s
    overdue = site.clock_s(state.now) - node.waiting_since_s > patience_s
    if (holds_files or failure.fault in _TEMPORARY_FAULTS) and not overdue and node.slots:
        fleet.set_reason(state, node, Why.START_DELAYED(cause=failure.reason))
        fleet.queue_call(state, node, START)
        return
    state.note("refusal", node.id, failure.reason)
    if node.held_by and not node.has_attempts:
        evicted = reservations.evict(state, node)
        fleet.want(state, node, WantedPower.STOPPED, failure.reason)
        if evicted:
            pool_health.boot_failed(state, node, failure.reason, evicted)
        return
    # A fresh launch takes its place, and may find another zone or type.
    node_lifecycle.terminate(state, node, Why.START_FAILED(cause=failure.reason))
    if failure.fault is Fault.QUOTA:
        launches.learn_quota(state, site, node.offer, 0, failure)
