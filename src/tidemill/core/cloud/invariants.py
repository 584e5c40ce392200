"""What must be true of the sites, their launches and their calls after every step."""

from __future__ import annotations

from collections import Counter

from tidemill.core.cloud.records import SiteState
from tidemill.core.effects import TERMINATE
from tidemill.core.state import State
from tidemill.core.timers import Timer
from tidemill.model.nodes import NodeState


def check(state: State) -> None:
    for site in state.sites.values():
        _check_site(state, site)
    ends = [pool.paused_until for pool in state.pools.values() if pool.paused_until > state.now]
    if ends or any(site.set_aside or site.quotas for site in state.sites.values()):
        assert state.timers.is_set(Timer.SUPPLY, ""), "a pause or a refusal has no timer"


def _check_site(state: State, site: SiteState) -> None:
    nodes = [node for node in state.nodes.values() if node.site == site.name]
    assert site.nodes == {n.instance_id: n for n in nodes if n.instance_id}, f"the machines of {site.name}"
    used: Counter[tuple[str, str]] = Counter()
    for node in nodes:
        used[node.offer.market, node.offer.quota_group] += node.usage.millicpus
        is_requested = node.state is NodeState.REQUESTED
        assert is_requested != bool(node.instance_id), f"the machine of {node.id}"
        assert not is_requested or node.launch_id in site.launches, f"{node.id} has no launch"
    assert site.used_millicpus == used, f"the quota in use in {site.name}"
    awaited = {node.launch_id for node in nodes if not node.instance_id}
    assert site.launches.keys() == awaited, f"a launch in {site.name} has no node that waits for it"
    for action, queue in site.calls.items():
        needed = {node.instance_id for node in nodes if node.needed_call == action}
        # Orphans are terminated too, and an overdue node once more.
        assert action == TERMINATE or queue.waiting.keys() <= needed, f"a needless {action} in {site.name}"
        unasked = [x for x in needed - queue.waiting.keys() if site.nodes[x].power_confirmed_at is None]
        assert queue.in_flight or not unasked, f"no {action} is queued for {unasked}"
    for instance_id in site.calls[TERMINATE].waiting.keys() & site.nodes.keys():
        assert site.nodes[instance_id].state is NodeState.TERMINATING, (
            f"a needless terminate of {instance_id}"
        )
    if site.nodes and not (state.is_going_down or site.listing_in_flight or site.name in state.touched_sites):
        assert state.timers.is_set(Timer.SITE, site.name), f"no listing of {site.name} is due"
