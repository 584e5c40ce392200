"""The fleet and its cost, as people see them."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping

import tidemill
from tidemill.controller.context import Context
from tidemill.controller.views.job_views import iso, iso_or_none
from tidemill.core.cloud import limits
from tidemill.core.jobs import explain
from tidemill.core.money import billing, estimates
from tidemill.core.state import Node, State
from tidemill.model.changes import HOUR_S
from tidemill.model.errors import InputError
from tidemill.model.jobs import JobState, split_id
from tidemill.model.nodes import NodeState
from tidemill.model.resources import MILLI
from tidemill.schema import views
from tidemill.store import ledger


def node_view(state: State, node: Node) -> views.NodeView:
    offer, capacity, room = node.offer, node.capacity, node.room
    silent = node.silent_since is not None and node.link_problem
    return views.NodeView(
        id=node.id,
        pool=node.pool,
        state=node.state.value,
        instance_id=node.instance_id or None,
        instance_type=offer.instance_type,
        market=offer.market,
        zone=offer.zone or None,
        hourly_usd=offer.hourly_usd,
        reason=(explain.node_condition(node) if silent else node.reason) or None,
        address=node.address if node.address and node.state is not NodeState.STOPPED else None,
        private_address=node.private_address or None,
        held_by=node.held_by or None,
        jobs=list(dict.fromkeys(slot.job_id for slot in node.slots)),
        cpus=capacity.millicpus / MILLI,
        cpus_used=(capacity.millicpus - room.millicpus) / MILLI,
        memory_bytes=capacity.memory_bytes,
        memory_bytes_used=capacity.memory_bytes - room.memory_bytes,
        gpus=capacity.milligpus / MILLI,
        gpus_used=(MILLI * len(room.gpus) - sum(room.gpus)) / MILLI,
        cost_usd=node.cost_usd + billing.unbilled_usd(node, time.time()),
        launched_at=iso(node.created_at),
        ended_at=iso_or_none(node.ended_at),
        cost_is_estimate=bool(estimates.node_margin(state, node)),
    )


def status(context: Context, ended_counts: Mapping[str, int]) -> views.StatusView:
    state = context.state
    jobs = {each.value: ended_counts.get(each.value, 0) for each in JobState}
    jobs |= {"queued": len(state.jobs) - state.running, "running": state.running}
    pools = [
        views.PoolView(
            name,
            settings.provider,
            len(state.pools[name].nodes),
            limits.max_nodes(state, state.pools[name]),
            explain.pool_problem(state, state.pools[name]) or None,
        )
        for name, settings in context.config.pools.items()
        if name in state.pools and (not settings.registered or state.pools[name].nodes)
    ]
    return views.StatusView(
        version=tidemill.__version__,
        home_id=context.identity.home_id,
        pid=os.getpid(),
        jobs=jobs,
        nodes=dict(Counter(node.state.value for node in state.nodes.values())),
        hourly_usd=state.spend.rates.get(billing.FLEET, 0.0),
        budget=_budget(context),
        pools=pools,
        warnings=[*context.problems.values(), *explain.warnings(state)],
    )


def _budget(context: Context) -> views.BudgetView:
    state, budget, now = context.state, context.state.policy.budget, time.time()
    lately_s = min(max(0.0, now - state.spend.metered_to), state.timings.ledger_s)
    lately_usd = state.spend.rates.get(billing.FLEET, 0.0) * lately_s / HOUR_S
    today_usd, month_usd = (usd + lately_usd for usd in billing.spent_usd(state, billing.FLEET))
    midnight, first_of_month = billing.period_starts(now)
    return views.BudgetView(
        *(budget.fleet.hourly_usd, budget.fleet.daily_usd, budget.fleet.monthly_usd, budget.on_exceed),
        today_usd,
        month_usd,
        context.estimates.range_of(state, today_usd, midnight),
        context.estimates.range_of(state, month_usd, first_of_month),
    )


def cost(context: Context, by: str) -> views.CostView:
    if by not in ledger.GROUPINGS:
        raise InputError(f"Cost cannot be grouped by {by!r:.50}. Use one of: {', '.join(ledger.GROUPINGS)}.")
    database = context.store.database
    jobs = ledger.job_costs(database, "job")
    idle = ledger.idle_costs(database, "day" if by == "day" else "pool")
    idle_usd = sum(idle.values(), 0.0)
    groups = jobs if by == "job" else ledger.job_costs(database, by)
    jobs = dict.fromkeys(context.store.history.started_ids(), 0.0) | jobs
    total_usd = sum(jobs.values()) + idle_usd
    return views.CostView(
        *(total_usd, idle_usd, jobs, by, groups, idle if by in ("pool", "day") else {}),
        estimate=context.estimates.range_of(context.state, total_usd),
        estimated_jobs=sorted(context.estimates.job_ids(context.state), key=split_id),
    )


def spend(context: Context, since_s: float) -> list[views.SpendView]:
    hours = ledger.by_hour(context.store.database, int(max(0.0, time.time() - since_s) // HOUR_S))
    periods = context.estimates.periods(context.state)
    return [
        views.SpendView(
            *(iso(hour * HOUR_S), jobs_usd, idle_usd),
            is_estimate=any(start < (hour + 1) * HOUR_S and end > hour * HOUR_S for start, end in periods),
        )
        for hour, jobs_usd, idle_usd in hours
    ]
