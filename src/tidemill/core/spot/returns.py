"""Moves resumable jobs from on-demand back to spot, and from dear spot to cheap.

EC2 tells whether it has a spot machine only to one who launches it. So the probe is the destination itself:
a refused launch costs nothing and calls the move off, and a machine that comes is paid for and used.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tidemill.core.cloud import launches, limits, market
from tidemill.core.jobs import progress
from tidemill.core.jobs.attempts import MAX_INTERRUPTIONS
from tidemill.core.moves import moves
from tidemill.core.nodes import pool_health
from tidemill.core.nodes.records import LiveNode
from tidemill.core.scheduling import reservations
from tidemill.core.spot import history, slack, terms
from tidemill.core.state import Pool, State
from tidemill.core.timers import Timer
from tidemill.model.changes import HOUR_S
from tidemill.model.jobs import JobRecord
from tidemill.model.offers import ON_DEMAND, SPOT, Offer
from tidemill.model.reasons import Why
from tidemill.model.resources import GIB, FreeResources
from tidemill.planner.fitting import all_fit

PAYBACK = 1.0  # a move must be expected to save this many times its cost. Chosen on generated markets.
_ANSWER_S = 5.0  # for a call to be answered


class _Group(NamedTuple):
    """What moves together: one node's jobs, or a gang that has its nodes to itself."""

    nodes: list[LiveNode]
    jobs: list[JobRecord]


def watch(state: State, node: LiveNode) -> None:
    """For a node that has changed. After a start or a sleep, spot may have been back for hours."""
    if _may_be_left(state, node):
        has_woken = state.now - state.spend.woke_at < state.timings.reconnect_grace_s
        wait_s = _ANSWER_S if has_woken else state.timings.sold_out_s
        state.timers.set_no_later(Timer.SPOT, node.pool, state.now + wait_s)


def review(state: State, pool_name: str) -> None:
    pool = state.pools.get(pool_name)
    if pool is None or not (nodes := [node for node in pool.nodes.values() if _may_be_left(state, node)]):
        return
    state.timers.set_no_later(Timer.SPOT, pool_name, state.now + state.timings.sold_out_s)
    if pool_name not in state.policy.pools or state.is_going_down or state.after_restore.sites:
        return
    market.want_offers(state, pool)
    if pool.fetching:
        state.timers.set_no_later(Timer.SPOT, pool_name, state.now + _ANSWER_S)
    if pool.fetching or state.awaits_listings or pool_health.is_probing(pool) or pool.schedule.drain:
        return
    prices = {_kind(offer): offer for offer in pool.offers or () if offer.market == SPOT}
    # Until a launch is answered, one machine is enough to ask the question.
    proven = {_kind(node.offer) for node in pool.starting.values() if node.instance_id}
    asked = {_kind(node.offer) for node in pool.starting.values()} - proven
    for group in _groups(state, nodes):
        if not limits.may_rent(state, pool):
            break
        present = group.nodes[0].offer
        if present.market == SPOT:
            present = prices.get(_kind(present), present)
        if offer := _destination(state, pool, group, present):
            state.timers.set_no_later(Timer.SPOT, pool_name, state.now + _ANSWER_S)
            if _kind(offer) not in asked:
                asked |= {_kind(offer)} - proven
                _move(state, pool, group, present, offer)


def leaves_slack(state: State, pool: Pool, job: JobRecord, offer: Offer) -> bool:
    """Whether a running job can afford the pause of a move, and then a reclaim."""
    work = progress.work_of(state, job)
    offers = (offer, state.nodes[job.slots[0].node_id].offer)
    return work is None or slack.spare_s(state, pool, work, offers) > moves.pause_s(state, job)


def _may_be_left(state: State, node: LiveNode) -> bool:
    if not (node.capabilities.costs_money and node.slots) or state.pool_of(node).policy.market == ON_DEMAND:
        return False
    return all(x.job.spec.resumable and x.job.spec.market != ON_DEMAND for x in node.slots.values())


def _kind(offer: Offer) -> tuple[str, str, str]:
    return offer.instance_type, offer.market, offer.zone


def _groups(state: State, nodes: list[LiveNode]) -> Iterator[_Group]:
    """The dearest first."""
    for node in sorted(nodes, key=lambda each: -each.offer.hourly_usd):
        jobs = [each.job for each in node.slots.values()]
        can_move = all(moves.can_move(state, job) and job.interruptions < MAX_INTERRUPTIONS for job in jobs)
        if not (jobs and can_move and node.takes_jobs):
            continue
        if all(len(job.slots) == 1 for job in jobs):
            yield _Group([node], jobs)
        elif jobs[0].slots[0].node_id == node.id:
            own = [state.nodes[slot.node_id] for slot in jobs[0].slots]
            if all(len(each.slots) == 1 for each in own):
                yield _Group(own, jobs)


def _destination(state: State, pool: Pool, group: _Group, present: Offer) -> Offer | None:
    wants = [reservations.requirements_of(state, job) for job in group.jobs]
    if any(limits.out_of_money(state, pool, each.user) for each in wants):
        return None
    load, count = [(each.lone_need, 1) for each in wants], len(group.nodes)
    suitable = (
        offer
        for offer in market.offer_index(state, pool, SPOT, wants[0].types).holding(wants[0].need)
        if offer.total_hourly_usd < present.total_hourly_usd
        and all(each.accepts(offer, pool.policy) for each in wants)
        and all_fit(FreeResources(offer.capacity), load)
        and all(limits.affords(state, pool, each.user, [offer] * count) for each in wants)
    )
    gains = {x: _gain_usd(state, pool, group, present, x) for x in terms.first_by_region(suitable, pool)}
    best = max(gains, key=gains.__getitem__, default=None)
    if best is None or gains[best] <= 0:
        return None
    return best if all(leaves_slack(state, pool, job, best) for job in group.jobs) else None


def _gain_usd(state: State, pool: Pool, group: _Group, present: Offer, offer: Offer) -> float:
    boot_s, count = history.boot_s(state, pool, offer), len(group.nodes)
    stay_s = min(
        history.life_s(state, pool, offer), *(progress.expected_left_s(state, x) for x in group.jobs)
    )
    saving_usd = history.hourly_work_usd(state, pool, present) - history.hourly_work_usd(state, pool, offer)
    unused_s = boot_s + max(moves.pause_s(state, job) for job in group.jobs)
    cost_usd = count * offer.total_hourly_usd * unused_s / HOUR_S
    if offer.region != present.region:
        cost_usd += pool.policy.transfer_usd_per_gib * sum(job.checkpoint_bytes for job in group.jobs) / GIB
    return count * saving_usd * (stay_s - boot_s) / HOUR_S - PAYBACK * cost_usd if saving_usd > 0 else 0.0


def _move(state: State, pool: Pool, group: _Group, present: Offer, offer: Offer) -> None:
    nodes = launches.order(
        state, pool, offer, len(group.nodes), group.jobs[0].submission.user, all_or_none=True
    )
    cause = Why.CHEAPER_ON_SPOT(zone=offer.zone, hourly_usd=offer.hourly_usd, former_usd=present.hourly_usd)
    for job in group.jobs:
        moves.begin(state, job, nodes, cause)
