"""Reads the state that Ray keeps for autoscalers: a ClusterResourceState message."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from .packing import Request, nodes_to_add
from .scaling import Load

RANK_LABEL = "tidemill-rank"
_RUNNING, _IDLE = 1, 3  # of NodeStatus


def read_load(state: Any, max_nodes: int) -> tuple[Load, dict[int, bytes]]:
    """Also returns Ray's id of each rank."""
    nodes = {
        int(node.labels[RANK_LABEL]): node
        for node in state.node_states
        if node.status in (_RUNNING, _IDLE) and RANK_LABEL in node.labels
    }
    idle_s = {
        rank: node.idle_duration_ms / 1000 if node.status == _IDLE else None for rank, node in nodes.items()
    }
    totals = nodes[0].total_resources if 0 in nodes else {}
    shape = {name: amount for name, amount in totals.items() if not _is_one_nodes_own(name)}
    waiting = [*_counted(state.pending_resource_requests), *_gangs(state.pending_gang_resource_requests)]
    more = nodes_to_add(waiting, [node.available_resources for node in nodes.values()], shape, max_nodes)
    # What request_resources() asked for is a size to keep, whether it is used or not.
    asked = [
        request
        for floor in state.cluster_resource_constraints
        for request in _counted(floor.resource_requests)
    ]
    needed = max(len(nodes) + more if more else 0, nodes_to_add(asked, [], shape, max_nodes))
    return Load(idle_s, needed), {rank: node.node_id for rank, node in nodes.items()}


def _is_one_nodes_own(resource: str) -> bool:
    """A new node has neither the head's address nor its placement groups."""
    return resource.startswith("node:") or "_group_" in resource


def _counted(entries: Iterable[Any]) -> Iterator[Request]:
    for entry in entries:
        # A task that is tied to certain nodes gains nothing from another.
        if not any(selector.label_constraints for selector in entry.request.label_selectors):
            yield Request(dict(entry.request.resources_bundle), entry.count)


def _gangs(gangs: Iterable[Any]) -> Iterator[Request]:
    """Placement groups: STRICT_PACK has an affinity, and STRICT_SPREAD an anti-affinity."""
    for number, gang in enumerate(gangs):
        bundles = gang.bundle_selectors[0].resource_requests if gang.bundle_selectors else gang.requests
        together: Counter[str] = Counter()
        for bundle in bundles:
            rules = bundle.placement_constraints
            if any(rule.HasField("affinity") for rule in rules):
                together.update(dict(bundle.resources_bundle))
            else:
                is_spread = any(rule.HasField("anti_affinity") for rule in rules)
                yield Request(dict(bundle.resources_bundle), apart=f"group {number}" if is_spread else "")
        if together:
            yield Request(together)
