"""A pool that reached max_nodes on small machines replaces them with larger ones while a backlog lasts."""

from __future__ import annotations

from tidemill.core.cloud import limits, market
from tidemill.core.nodes import node_lifecycle
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling.records import JobClass
from tidemill.core.state import Pool, State
from tidemill.model.nodes import NodeState
from tidemill.model.reasons import Why
from tidemill.planner.fitting import copies_on
from tidemill.planner.headroom import affordable
from tidemill.planner.limited_buying import MAX_PREMIUM
from tidemill.planner.types import Headroom

BACKLOG_AGE_S = 600.0
CHECK_EVERY_S = 60.0  # it looks at every running job, which is too much for each step
LEAST_GROWTH = 4  # a node is replaced only by one that holds this many times the jobs
BACKLOG_ROUNDS = 2  # and only if the backlog would fill the present nodes this many times over


def upsize(state: State, pool: Pool, job_class: JobClass) -> None:
    """Drains the smallest node, one at a time. The planner then sizes its successor for the backlog."""
    if (
        pool.capabilities.has_fixed_size
        or pool.schedule.drain
        or not job_class.requirements.is_packable
        or state.now - job_class.head.job.queued_at < BACKLOG_AGE_S
        or state.nodes.counts[pool.cap_pool] != limits.max_nodes(state, pool)
        or 0 <= state.now - pool.schedule.upsize_checked_at < CHECK_EVERY_S
    ):
        return
    pool.schedule.upsize_checked_at = state.now
    if any(node.is_retiring for node in pool.nodes.values()):
        return
    # Nodes with other work on them are left alone: it may be a service that never ends.
    alike = [
        node
        for node in pool.nodes.values()
        if node.state is NodeState.READY
        and node.slots
        and all(each.granted == job_class.need and each.job.spec.nodes == 1 for each in node.slots.values())
    ]
    if not alike or len(job_class.entries) < BACKLOG_ROUNDS * sum(len(node.slots) for node in alike):
        return
    smallest = min(alike, key=lambda n: (n.offer.hourly_usd, -min(each.since for each in n.slots.values())))
    if _has_larger_successor(state, pool, job_class, smallest):
        node_lifecycle.retire(state, smallest, Why.MAKES_ROOM_FOR_LARGER_NODE())


def _has_larger_successor(state: State, pool: Pool, job_class: JobClass, node: LiveNode) -> bool:
    requirements = job_class.requirements
    least_jobs = LEAST_GROWTH * copies_on(node.capacity, requirements.need)
    left = limits.headroom(state, pool, requirements.user)
    with_its_place = Headroom(1, left.hourly_usd, left.millicpus)
    for name in market.markets_for(state, pool, requirements)[:1]:
        offer_index = market.offer_index(state, pool, name, requirements.types)
        fair_usd = MAX_PREMIUM * offer_index.unit_hourly_usd(requirements.need)
        for jobs, offer in offer_index.sizes_for(requirements.need):
            if least_jobs <= jobs <= len(job_class.entries) and offer.total_hourly_usd <= fair_usd * jobs:
                return affordable(with_its_place, offer) > 0
    return False
