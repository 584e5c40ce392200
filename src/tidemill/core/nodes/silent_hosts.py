"""Hosts that do not answer. Nobody can power one off, or confirm that it is dead.

So its attempts are given up only when its agent must have ended them itself, which it does after the pool's
`lost_after`. The node stays, and its link keeps trying.
"""

from __future__ import annotations

import math

from tidemill.core.events import AgentReady, HostForgotten
from tidemill.core.jobs import attempts
from tidemill.core.nodes import fleet
from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import State
from tidemill.core.timers import Timer
from tidemill.model.jobs import Ending, Outcome
from tidemill.model.reasons import Reason, Why
from tidemill.protocol.silence import dead_after_s


def on_agent_ready(state: State, event: AgentReady) -> None:
    node = state.nodes.get(event.node_id)
    if node and node.is_up and node.capabilities.has_hosts:
        # The greeting may be from a link that has since been replaced, to pass on a longer time.
        fleet.set_lost_after(state, node, node.lost_after_s, _longer(event.lost_after_s, node.lost_after_s))


def on_forgotten(state: State, event: HostForgotten) -> None:
    node = state.nodes.get(event.node_id)
    if node and node.capabilities.has_hosts and not node.is_connected:
        _give_up_attempts(state, node, Why.FORGOTTEN(user=event.user))
        if node.site in state.after_restore.sites:
            state.after_restore.forgotten_hosts.add(node.id)
        state.list_soon(state.site(node.site))  # the provider forgets a node that is leaving


def review(state: State, node: LiveNode) -> None:
    _pass_on_lost_after(state, node)
    due_at = _give_up_at(state, node)
    if state.now >= due_at:
        _give_up_attempts(state, node, Why.SILENT_TOO_LONG(detail=node.link_problem))
    elif due_at < math.inf:
        state.timers.set_no_later(Timer.NODE, node.id, due_at)


def outlook(state: State, node: LiveNode) -> Reason | None:
    """What becomes of the jobs on a host that does not answer."""
    if not node.capabilities.has_hosts:
        return None
    if (due_at := _give_up_at(state, node)) < math.inf:
        return Why.GIVEN_UP_AFTER(wait_s=round(due_at - node.silent_since))
    return Why.AWAITS_SILENT_HOST(node=node.id, is_too_late=node.lost_after_s is not None)


def _give_up_attempts(state: State, node: LiveNode, cause: Reason) -> None:
    """Should the host come back, its agent is told to stop them, and their results are dropped."""
    state.note("node", node.id, f"its jobs are taken for lost, since {cause}")
    for slot in [slot for slot in node.slots if slot.attempt]:
        attempts.end_rank(state, slot, Ending(Outcome.LOST, None, state.now, cause=cause))


def _pass_on_lost_after(state: State, node: LiveNode) -> None:
    """A longer time is on record before the agent can hear of it, and a shorter one only once it has."""
    settings = state.policy.pools.get(node.pool)
    if settings is None:
        return
    wanted_s = None if settings.lost_after_s == math.inf else settings.lost_after_s
    if wanted_s != node.lost_after_s:
        fleet.set_lost_after(state, node, wanted_s, _longer(wanted_s, node.agent_lost_after_s))
        fleet.reconnect(state, node)


def _give_up_at(state: State, node: LiveNode) -> float:
    """A start or a sleep begins the count again, as the clock may have been set."""
    if node.is_connected or node.agent_lost_after_s is None or not node.has_attempts:
        return math.inf
    if node.site in state.after_restore.sites:  # the agent may have been given longer since the backup
        return math.inf
    return node.silent_since + dead_after_s(node.agent_lost_after_s)


def _longer(one_s: float | None, other_s: float | None) -> float | None:
    """None is for ever."""
    return None if one_s is None or other_s is None else max(one_s, other_s)
