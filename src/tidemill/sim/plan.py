"""What the core would rent if all these jobs were waiting now, and it had rented nothing yet."""

from __future__ import annotations

import gc
import importlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tidemill.core import effects, events
from tidemill.schema.views import NodeView
from tidemill.sim.driver import Conditions, ReplayDriver
from tidemill.sim.jobs import TraceJob
from tidemill.sim.scenario import Scenario

MAX_STEPS = 100_000


@dataclass(frozen=True)
class PlannedNode:
    pool: str
    instance_type: str
    market: str
    hourly_usd: float
    jobs: list[int]  # rows; a gang's is on each of its nodes
    host: str | None


@dataclass(frozen=True)
class PlanReport:
    hourly_usd: float  # machines alone
    extras_hourly_usd: float  # their disks and addresses
    planning_s: float  # the search for the cheapest machines
    total_s: float  # with the core's bookkeeping for every job and node
    nodes: list[PlannedNode]
    unplaced: list[int]
    too_large: list[int]  # those of the unplaced that no pool could ever hold


class _PlanDriver(ReplayDriver):
    timings = replace(ReplayDriver.timings, batch_quiet_s=0.0, inline_plan_jobs=0)
    planning_s = 0.0

    def perform(self, effect: effects.Effect) -> None:
        began = time.perf_counter()
        # Launches go unanswered: the nodes count, with their jobs, from the moment that they are ordered.
        if not isinstance(effect, effects.Launch):
            super().perform(effect)
        if isinstance(effect, effects.PlanPurchases):
            self.planning_s += time.perf_counter() - began


def plan_now(scenario: Scenario, jobs: Sequence[TraceJob], nodes: Sequence[NodeView] = ()) -> PlanReport:
    """The hosts among `nodes` have only the room that they have now."""
    importlib.import_module("tidemill.planner.packing.sampling")  # loading the solver is not planning
    # Nearly all that is made here lives to the end, so looking for garbage would only take time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _plan_now(scenario.after_overflow(), jobs, nodes)
    finally:
        if was_collecting:
            gc.enable()


def _plan_now(scenario: Scenario, jobs: Sequence[TraceJob], present: Sequence[NodeView]) -> PlanReport:
    began = time.perf_counter()
    accepted, too_large = scenario.submissions(jobs)
    driver = _PlanDriver(scenario.with_room_left(present), Conditions(), {}, 0.0)
    driver.inbox.append(events.Submitted([submission for _, submission in accepted]))
    for _ in range(MAX_STEPS):
        driver.step(0.0)
        if not driver.inbox and not driver.core.queries.has_scheduling_left:
            break
    rows = {submission.id: job.row for job, submission in accepted}
    nodes = [
        PlannedNode(
            node.pool,
            node.offer.instance_type,
            node.offer.market,
            node.offer.hourly_usd,
            sorted(rows[job_id] for job_id in driver.core.queries.node_status(node.id).job_ids),
            node.offer.host or None,
        )
        for node in driver.core.queries.nodes.values()
    ]
    nodes = [node for node in nodes if node.jobs or not node.host]
    total_s = time.perf_counter() - began
    placed = {row for node in nodes for row in node.jobs}
    full_offers = scenario.full_offers()
    offers = [full_offers[node.pool, node.instance_type] for node in nodes]
    return PlanReport(
        hourly_usd=round(sum(node.hourly_usd for node in nodes), 9),
        extras_hourly_usd=round(sum(offer.disk_hourly_usd + offer.address_hourly_usd for offer in offers), 9),
        planning_s=driver.planning_s,
        total_s=total_s,
        nodes=nodes,
        unplaced=sorted(job.row for job in jobs if job.row not in placed),
        too_large=too_large,
    )
