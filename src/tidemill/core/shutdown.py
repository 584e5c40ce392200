"""The core's part in `down`, and the time until the next job, in which nothing runs and nothing is rented.

The machines are ended from outside, so that `down` also works with no core.
"""

from __future__ import annotations

from tidemill.core.cloud import launches
from tidemill.core.events import CancelAsked, DownAsked, Reopened, SiteCleared
from tidemill.core.jobs import job_lifecycle
from tidemill.core.money import billing, estimates, leases
from tidemill.core.nodes import fleet, node_lifecycle
from tidemill.core.state import State
from tidemill.model.machines import Machine, MachineState
from tidemill.model.offers import SPOT
from tidemill.model.reasons import Reason, Why


def on_down_asked(state: State, event: DownAsked) -> None:
    state.is_going_down = True
    _end_everything(state, event.reason)


def stay_down(state: State) -> None:
    """At a start. Whatever is still live was ended by a `down` that could not record it, or was cut short."""
    state.is_down = True
    _end_everything(state, Why.DOWN())
    for node in [node for node in state.nodes.values() if node.instance_id]:
        node_lifecycle.terminate(state, node, Why.DOWN())


def _end_everything(state: State, reason: Reason) -> None:
    job_lifecycle.on_cancel_asked(state, CancelAsked(list(reversed(state.jobs.submissions)), reason))
    # Should some stay unconfirmed, the next controller goes on terminating them.
    for node in list(state.nodes.values()):
        fleet.set_holder(state, node, "")
        node_lifecycle.retire(state, node, reason)


def on_site_cleared(state: State, event: SiteCleared) -> None:
    site = state.site(event.site)
    for launch_id, launch in list(site.launches.items()):  # so that what it rented is billed
        launches.adopt(state, site, launch, [each for each in event.found if each.launch_id == launch_id])
    for launch in list(site.launches.values()):
        launches.settle(state, launch, event.reason)
    for node in list(site.nodes.values()):
        off_at, started_at = event.off_at.get(node.instance_id), event.started_at.get(node.instance_id)
        stopped = Machine(node.instance_id, MachineState.STOPPED, changed_at=off_at, started_at=started_at)
        leases.bill_unseen_start(state, node, stopped)
        leases.power_off(state, node, None if off_at is None else stopped)
        billing.disk_seen(state, node, min(event.listed_at.get(node.instance_id, 0.0), state.now))
        if node.offer.market == SPOT:
            estimates.disk_ended(state, node, None)
        node_lifecycle.gone(state, node, event.reason)
    site.awaits_listing = False


def on_reopened(state: State, _: Reopened) -> None:
    state.is_down = False
    state.supply_grew()
