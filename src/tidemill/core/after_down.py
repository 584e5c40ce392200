"""The time between `down` and the next job, in which nothing runs and nothing is rented."""

from __future__ import annotations

from tidemill.core.events import Reopened
from tidemill.core.jobs import job_lifecycle
from tidemill.core.nodes import fleet, node_lifecycle
from tidemill.core.state import State
from tidemill.model.reasons import Why


def stay_down(state: State) -> None:
    """At a start. Whatever is still live was ended by a `down` that could not record it, or was cut short."""
    state.is_down, reason = True, Why.DOWN()
    job_lifecycle.cancel_all(state, reason)
    for node in list(state.nodes.values()):
        fleet.set_holder(state, node, "")
        node_lifecycle.doom(state, node, reason)
        if node.instance_id:
            node_lifecycle.terminate(state, node, reason)


def on_reopened(state: State, _: Reopened) -> None:
    state.is_down = False
    state.supply_grew()


def warnings(state: State) -> list[str]:
    if state.is_down and any(pool.min_nodes for pool in state.policy.pools.values()):
        return ["Since `tidemill down`, no machine is kept for min_nodes. The next job brings them back."]
    return []
