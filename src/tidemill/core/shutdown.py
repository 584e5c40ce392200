"""The core's part in `down`. The machines are ended from outside, so that it also works with no core."""

from __future__ import annotations

from tidemill.core.cloud import launches
from tidemill.core.events import DownAsked, SiteCleared
from tidemill.core.jobs import job_lifecycle
from tidemill.core.money import billing, estimates, leases
from tidemill.core.nodes import fleet, node_lifecycle
from tidemill.core.state import State
from tidemill.model.machines import Machine, MachineState
from tidemill.model.offers import SPOT


def on_down_asked(state: State, event: DownAsked) -> None:
    state.closing = True
    job_lifecycle.cancel_all(state, event.reason)
    # Should some stay unconfirmed, the next controller goes on terminating them.
    for node in list(state.nodes.values()):
        fleet.set_holder(state, node, "")
        node_lifecycle.doom(state, node, event.reason)


def on_site_cleared(state: State, event: SiteCleared) -> None:
    site = state.site(event.site)
    for launch in list(site.launches.values()):
        launches.settle(state, site, launch, event.reason)
    for node in list(site.nodes.values()):
        off_at, started_at = event.off_at.get(node.instance_id), event.started_at.get(node.instance_id)
        stopped = Machine(node.instance_id, MachineState.STOPPED, changed_at=off_at, started_at=started_at)
        leases.bill_unseen_start(state, node, stopped)
        leases.power_off(state, node, None if off_at is None else stopped)
        billing.disk_seen(state, node, min(event.listed_at.get(node.instance_id, 0.0), state.now))
        if node.offer.market == SPOT:
            estimates.disk_ended(state, node, None)
        node_lifecycle.gone(state, node, event.reason)
    site.blind = False
