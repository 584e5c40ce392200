"""The replay's loop: the core takes a step, and the clock jumps to whatever happens next."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from tidemill.core import events
from tidemill.core.step import Core
from tidemill.model.changes import DAY_S, HOUR_S
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.offers import SPOT
from tidemill.sim.driver import Conditions, ReplayDriver
from tidemill.sim.jobs import TraceJob
from tidemill.sim.results import Rental, Result
from tidemill.sim.scenario import Scenario

MAX_STEPS_AT_ONE_TIME = 100_000
LONGEST_BUDGET_WAIT_S = 32 * DAY_S
_STEPS_PER_REPORT = 500


def replay(
    scenario: Scenario,
    jobs: Sequence[TraceJob],
    conditions: Conditions,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Result:
    """`on_progress` hears now and then how many jobs are done with."""
    _check_boot(scenario, conditions.boot_s)
    accepted, refused = scenario.submissions(sorted(jobs, key=lambda job: job.submit_s))
    coming = deque(submission for _, submission in accepted)
    now = coming[0].submitted_at if coming else 0.0
    driver = ReplayDriver(scenario, conditions, {each.id: job for job, each in accepted}, now)
    core, steps, steps_at_this_time = driver.core, 0, 0
    last_deadline_s = max((each.deadline_at for each in coming if each.spec.deadline), default=0.0)
    while accepted:
        driver.advance(now)
        arrived = []
        while coming and coming[0].submitted_at <= now:
            arrived.append(coming.popleft())
            driver.last_activity_s = now
        step = driver.step(now, [events.Submitted(arrived)] if arrived else ())
        driver.answer_listings()
        times = (step.wake_at, driver.clock.next_at(), coming[0].submitted_at if coming else None)
        upcoming = now if driver.inbox else max(now, min(time for time in times if time is not None))
        is_quiet = not (coming or driver.ranks_running or (now < last_deadline_s and core.queries.jobs))
        if is_quiet and upcoming - driver.last_activity_s > _longest_quiet_s(core, conditions):
            break
        steps_at_this_time = steps_at_this_time + 1 if upcoming == now else 0
        if steps_at_this_time > MAX_STEPS_AT_ONE_TIME or upcoming == math.inf:
            raise TidemillError(
                f"The replay is stuck at {now:g}s. Please report this, with the trace and config."
            )
        now, steps = upcoming, steps + 1
        if steps % _STEPS_PER_REPORT == 0:
            on_progress(len(jobs) - len(coming) - len(core.queries.jobs))
    on_progress(len(jobs))
    _close_rentals(scenario, driver.rentals, driver.last_activity_s)
    _bill_at_market_prices(scenario, driver.rentals)
    return Result(scenario, jobs, driver.rentals, list(driver.runs.values()), refused)


def _check_boot(scenario: Scenario, boot_s: float) -> None:
    for pool in scenario.policy.pools.values():
        if pool.capabilities.owns_machines and boot_s >= pool.boot_timeout_s:
            raise InputError(
                f"A boot of {boot_s:g}s does not end within the boot_timeout of the pool {pool.name}, "
                f"{pool.boot_timeout_s:g}s. Shorten --boot, or raise boot_timeout."
            )


def _longest_quiet_s(core: Core, conditions: Conditions) -> float:
    """With no job running or to come, after this long nothing more will happen."""
    pools = core.queries.policy.pools.values()
    leaving_s = max(pool.idle_timeout_s + pool.keep_stopped_s for pool in pools) + conditions.boot_s + HOUR_S
    return leaving_s + (LONGEST_BUDGET_WAIT_S if core.queries.jobs else 0.0)


def _bill_at_market_prices(scenario: Scenario, rentals: list[Rental]) -> None:
    """Whatever the core was last quoted."""
    for rental in rentals:
        if scenario.market and rental.offer.market == SPOT:
            hourly_usd = scenario.market.prices_of(rental.offer).mean_usd(rental.launched_s, rental.ended_s)
            rental.offer = replace(rental.offer, hourly_usd=hourly_usd)


def _close_rentals(scenario: Scenario, rentals: list[Rental], last_activity_s: float) -> None:
    """Nodes that min_nodes keeps for ever are billed as if they had idled out after the last job."""
    for rental in list(rentals):
        pool = scenario.policy.pools[rental.pool]
        closing_s = last_activity_s + pool.idle_timeout_s
        if pool.min_nodes and rental.launched_s > closing_s:
            rentals.remove(rental)
        elif rental.ended_s == math.inf or (pool.min_nodes and rental.ended_s > closing_s + HOUR_S):
            rental.ended_s = rental.disk_until_s = max(closing_s, rental.launched_s)
