"""With `on_exceed: stop`, agents are told when the money would run out if the controller left now."""

from __future__ import annotations

import calendar
import math
import time
from collections.abc import Sequence

from tidemill.core import billing, estimates
from tidemill.core.billing import FLEET
from tidemill.core.effects import Fund
from tidemill.core.events import AttemptEnded, Event
from tidemill.core.state import Node, State, Tenancy
from tidemill.model.changes import DAY_S, HOUR_S
from tidemill.model.jobs import Job, Outcome
from tidemill.model.offers import SPOT
from tidemill.model.policy import Limits

_TOLERANCE_S = 1.0
# An agent's clock and the ledger never agree exactly.
_SPENT_SHARE = 0.98
_MAX_WAIT_FOR_REPORTS_S = 600.0

Spending = Sequence[tuple[float, float]]  # each until when, and its dollars an hour


def limits_of(state: State, who: str) -> Limits:
    return state.policy.budget.per_user if who else state.policy.budget.fleet


def runs_out_at(state: State, who: str, spending: Spending) -> float:
    limits = limits_of(state, who)
    if limits.daily_usd is None and limits.monthly_usd is None:
        return math.inf
    today_usd, month_usd = billing.spent_usd(state, who)
    date = time.gmtime(state.now)
    midnight = (state.now // DAY_S + 1) * DAY_S
    month_end = midnight + (calendar.monthrange(date.tm_year, date.tm_mon)[1] - date.tm_mday) * DAY_S
    times = [math.inf]
    for cap_usd, spent_usd, renewed_at, period_s in (
        (limits.daily_usd, today_usd, midnight, DAY_S),
        (limits.monthly_usd, month_usd, month_end, 31 * DAY_S),
    ):
        if cap_usd is None:
            continue
        at = _spent_at(spending, state.now, cap_usd - spent_usd)
        if at >= renewed_at:
            at = _spent_at(spending, renewed_at, cap_usd)
        times.append(at if at < renewed_at + period_s else math.inf)
    return min(times)


def tell_agents(state: State) -> None:
    forecast = _forecast(state) if billing.budget_stops_jobs(state) else {}
    ends_at = {who: runs_out_at(state, who, spending) for who, spending in forecast.items()}
    ends_at = {who: at for who, at in ends_at.items() if at < math.inf}
    funding, told = Fund(ends_at.pop(FLEET, None), ends_at), state.purse.funding
    if told is None or _differs(told, funding):
        state.purse.funding = funding
        state.effects.append(funding)


def ended_too_soon(state: State, job: Job, at: float) -> bool:
    """For a job that its agent ended for lack of money: whether the ledger says otherwise.

    A node that is on its own must assume that the others are still as busy as they were.
    """
    if job.spec.hold:
        return False  # what its sessions held is lost, so there is nothing to run again
    if state.purse.closed_at != state.now:
        billing.close_ledger(state)
    for who in (FLEET, job.submission.user):
        limits, spent = limits_of(state, who), billing.totals(state, at).get(who, (0.0, 0.0))
        for cap_usd, usd in zip((limits.daily_usd, limits.monthly_usd), spent, strict=True):
            if cap_usd is not None and usd >= cap_usd * _SPENT_SHARE:
                return False
    return True


def defer(state: State, event: Event) -> bool:
    """Keeps an unfunded ending back until the other nodes have said what they cost meanwhile."""
    if not isinstance(event, AttemptEnded) or event.ending.outcome is not Outcome.UNFUNDED:
        return False
    if not _lacks_reports(state):
        return False
    job = state.jobs.get(event.key.job_id)
    if job is None or not ended_too_soon(state, job, event.ending.ended_at):
        return False
    state.purse.deferred.setdefault(event.key, (event, state.now + _MAX_WAIT_FOR_REPORTS_S))
    return True


def take_deferred(state: State) -> list[AttemptEnded]:
    """Those that can be judged now."""
    deferred = state.purse.deferred
    if not deferred:
        return []
    due_at = min(at for _, at in deferred.values())
    if state.now < due_at and _lacks_reports(state):
        state.reschedule_at(due_at)
        return []
    state.purse.deferred = {}
    return [event for event, _ in deferred.values()]


def _lacks_reports(state: State) -> bool:
    return state.is_blind or any(map(estimates.awaits_report, state.nodes.values()))


def _forecast(state: State) -> dict[str, list[tuple[float, float]]]:
    """A job may run until its timeout, but an idle node only until its lease ends."""
    forecast: dict[str, list[tuple[float, float]]] = {FLEET: []}
    for node in state.nodes.values():
        if not (hourly_usd := billing.billed_hourly_usd(node)):
            continue
        disk_hourly_usd = node.offer.disk_hourly_usd
        if hourly_usd <= disk_hourly_usd:
            forecast[FLEET].append((math.inf, hourly_usd))
            continue
        slots = billing.paying_slots(node)
        tenancies = [node.slots[slot] for slot in slots]
        ends_at = [_ends_by(slot.started_at or state.now, node.slots[slot]) for slot in slots]
        off_at = _powers_off_by(node, max([state.now, *ends_at]))
        forecast[FLEET] += [(off_at, hourly_usd - disk_hourly_usd)]
        forecast[FLEET] += [(off_at if node.offer.market == SPOT else math.inf, disk_hourly_usd)]
        shares = [billing.share(node, tenancy) for tenancy in tenancies]
        total = sum(shares)
        for tenancy, until, units in zip(tenancies, ends_at, shares, strict=True):
            forecast.setdefault(tenancy.job.submission.user, []).append((until, hourly_usd * units / total))
    return forecast


def _ends_by(started_at: float, tenancy: Tenancy) -> float:
    spec = tenancy.job.spec
    if spec.timeout_s is None:
        return math.inf
    # A setup has as long again.
    return started_at + spec.timeout_s * (2 if spec.setup else 1) + spec.grace_s


def _powers_off_by(node: Node, idle_at: float) -> float:
    holds_results = node.offer.market == SPOT and node.has_attempts
    return idle_at + (node.hold_results_s if holds_results else 0.0) + (node.lease_s or 0.0)


def _spent_at(spending: Spending, start: float, usd: float) -> float:
    """When this much will have been spent, counting from `start`."""
    parts = sorted(part for part in spending if part[0] > start and part[1])
    hourly_usd = sum(rate for _, rate in parts)
    for until, rate in parts:
        at = start + max(usd, 0.0) / hourly_usd * HOUR_S
        if at <= until:
            return at
        usd -= hourly_usd * (until - start) / HOUR_S
        start, hourly_usd = until, hourly_usd - rate
    return math.inf


def _differs(one: Fund, other: Fund) -> bool:
    pairs = [(one.fleet_until, other.fleet_until)]
    pairs += [
        (one.users_until.get(user), other.users_until.get(user))
        for user in {*one.users_until, *other.users_until}
    ]
    return any(
        (a is None) != (b is None) or (a is not None and b is not None and abs(a - b) > _TOLERANCE_S)
        for a, b in pairs
    )
