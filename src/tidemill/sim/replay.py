"""The replay's loop: the core and the world take turns, and the clock jumps to whatever happens next."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence

from tidemill.core import events
from tidemill.core.step import Core
from tidemill.model.changes import DAY_S, HOUR_S
from tidemill.model.errors import InputError, TidemillError
from tidemill.sim.jobs import TraceJob
from tidemill.sim.results import Result
from tidemill.sim.scenario import Scenario
from tidemill.sim.world import Conditions, World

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
    world = World(scenario, conditions, {submission.id: job for job, submission in accepted})
    coming = deque(submission for _, submission in accepted)
    now = coming[0].submitted_at if coming else 0.0
    core, steps, steps_at_this_time, last_arrival_s = scenario.new_core(now), 0, 0, now
    while accepted:
        world.advance(now)
        arrived = []
        while coming and coming[0].submitted_at <= now:
            arrived.append(coming.popleft())
        news, world.news = world.news, []
        if arrived:
            news.append(events.Submitted(arrived))
            last_arrival_s = now
        step = core.step(news, now)
        world.perform(step.effects)
        times = (
            [now]
            if world.news
            else [step.wake_at, world.next_at(), coming[0].submitted_at if coming else None]
        )
        upcoming = max(now, min((time for time in times if time is not None), default=math.inf))
        if not (coming or world.ranks_running):
            quiet_s = upcoming - max(last_arrival_s, world.last_activity_s)
            if quiet_s > _patience_s(core, conditions):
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
    _close_rentals(scenario, world, max(last_arrival_s, world.last_activity_s))
    return Result(scenario, jobs, world.rentals, list(world.runs.values()), refused)


def _check_boot(scenario: Scenario, boot_s: float) -> None:
    for pool in scenario.policy.pools.values():
        if pool.capabilities.owns_machines and boot_s >= pool.boot_timeout_s:
            raise InputError(
                f"A boot of {boot_s:g}s does not end within the boot_timeout of the pool {pool.name}, "
                f"{pool.boot_timeout_s:g}s. Shorten --boot, or raise boot_timeout."
            )


def _patience_s(core: Core, conditions: Conditions) -> float:
    """With no job running or to come, after this long nothing more will happen."""
    pools = core.queries.policy.pools.values()
    leaving_s = max(pool.idle_timeout_s + pool.keep_stopped_s for pool in pools) + conditions.boot_s + HOUR_S
    return leaving_s + (LONGEST_BUDGET_WAIT_S if core.queries.jobs else 0.0)


def _close_rentals(scenario: Scenario, world: World, last_activity_s: float) -> None:
    """Nodes that min_nodes keeps for ever are billed as if they had idled out after the last job."""
    for rental in list(world.rentals):
        pool = scenario.policy.pools[rental.pool]
        closing_s = last_activity_s + pool.idle_timeout_s
        if pool.min_nodes and rental.launched_s > closing_s:
            world.rentals.remove(rental)
        elif rental.ended_s is None or (pool.min_nodes and rental.ended_s > closing_s + HOUR_S):
            rental.ended_s = rental.disk_until_s = max(closing_s, rental.launched_s)
