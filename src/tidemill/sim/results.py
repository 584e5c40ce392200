"""What a replay cost, how long its jobs waited, and the schedule from which anyone can work out both."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tidemill.model.changes import HOUR_S
from tidemill.model.deadlines import deadline_at
from tidemill.model.offers import Offer
from tidemill.model.resources import GIB
from tidemill.sim.jobs import TraceJob
from tidemill.sim.scenario import Scenario

Steps = list[tuple[float, float]]  # a time, and the level from then on
_USD_DIGITS = 9


@dataclass
class Rental:
    """A machine, from a start to the next shutdown. One that is stopped and resumed has several."""

    id: str
    pool: str
    offer: Offer
    launched_s: float
    minimum_billed_s: float
    ended_s: float = math.inf
    disk_until_s: float = math.inf  # later than ended_s if it was kept stopped

    @property
    def billed_hours(self) -> float:
        return max(self.ended_s - self.launched_s, self.minimum_billed_s) / HOUR_S


@dataclass
class JobRun:
    """One attempt of a job."""

    job: TraceJob
    start_s: float
    working_s: float  # from when it makes progress
    nodes: list[str] = field(default_factory=list)  # ids of rentals, by rank
    end_s: float | None = None
    finished: bool = False
    moved: bool = False  # it was stopped so that the job could go on elsewhere


@dataclass
class Result:
    scenario: Scenario
    jobs: Sequence[TraceJob]
    rentals: list[Rental]
    runs: list[JobRun]
    too_large: list[int]  # rows, in order

    def __post_init__(self) -> None:
        self._started = [rental for rental in self.rentals if not rental.offer.host]  # hosts are always there
        self._first_starts = {run.job.row: run.start_s for run in reversed(self.runs)}

    def summary(self) -> dict[str, Any]:
        """`cost_usd` is machine-hours at list price. A job's wait ends at its first start."""
        starts = self._first_starts
        waits_s = sorted(starts[job.row] - job.submit_s for job in self.jobs if job.row in starts) or [0.0]
        finished = {run.job.row for run in self.runs if run.finished}
        ends = ((run.job, run.end_s) for run in self.runs if run.finished and run.end_s is not None)
        delays_s = [end_s - job.submit_s - job.duration_s for job, end_s in ends] or [0.0]
        by_type: dict[str, float] = defaultdict(float)
        pools = {rental.id: rental.pool for rental in self.rentals}
        by_pool = Counter(pools[run.nodes[0]] for run in self.runs if run.finished)
        for rental in self._started:
            by_type[rental.offer.instance_type] += rental.offer.hourly_usd * rental.billed_hours
        return {
            "cost_usd": round(sum(by_type.values()), _USD_DIGITS),
            "mean_wait_s": sum(waits_s) / len(waits_s),
            "p95_wait_s": waits_s[math.ceil(0.95 * len(waits_s)) - 1],
            "finished": len(finished),
            "finished_by_pool": {name: by_pool[name] for name in self.scenario.policy.pools},
            "unplaced": sorted(job.row for job in self.jobs if job.row not in starts),
            "unfinished": sorted(starts.keys() - finished),
            "interrupted": sum(not run.finished for run in self.runs),
            "moves": sum(run.moved for run in self.runs),
            "mean_delay_s": sum(delays_s) / len(delays_s),
            "extras_usd": round(self._extras_usd(), _USD_DIGITS),
            "transfer_usd": round(self._transfer_usd(), _USD_DIGITS),
            "late": self._late_rows(),
            "launches": len(self._started),
            "peak_nodes": int(max((level for _, level in self.nodes_over_time()), default=0)),
            "cost_by_type_usd": {
                name: round(by_type[name], _USD_DIGITS) for name in sorted(by_type, key=lambda n: -by_type[n])
            },
        }

    def schedule(self) -> dict[str, Any]:
        """`jobs` has the attempts that ran to their end, and `interrupted` those that were cut short."""
        runs = sorted(self.runs, key=lambda run: run.job.row)
        return {
            "nodes": [
                {
                    "id": rental.id,
                    "pool": rental.pool,
                    "instance_type": rental.offer.instance_type,
                    "host": rental.offer.host or None,
                    "market": rental.offer.market,
                    "zone": rental.offer.zone or None,
                    "hourly_usd": rental.offer.hourly_usd,
                    "launched_s": rental.launched_s,
                    "ended_s": rental.ended_s,
                }
                for rental in self.rentals
            ],
            "jobs": [_entry(run) for run in runs if run.finished],
            "interrupted": [_entry(run) for run in runs if not run.finished],
        }

    def nodes_over_time(self) -> Steps:
        return _levels([(rental.launched_s, rental.ended_s, 1.0) for rental in self._started])

    def hourly_usd_over_time(self) -> Steps:
        return _levels([(r.launched_s, r.ended_s, r.offer.hourly_usd) for r in self.rentals])

    def waiting_over_time(self) -> Steps:
        starts = self._first_starts
        return _levels([(job.submit_s, starts[job.row], 1.0) for job in self.jobs if job.row in starts])

    def _late_rows(self) -> list[int]:
        """Those with a deadline that ended after it, or never."""
        ends = {run.job.row: run.end_s for run in self.runs if run.finished and run.end_s is not None}
        return sorted(
            job.row
            for job in self.jobs
            if ends.get(job.row, math.inf) > deadline_at(job.spec.deadline, job.submit_s)
        )

    def _transfer_usd(self) -> float:
        """A checkpoint follows its job from each attempt to the next."""
        rentals, total_usd = {rental.id: rental for rental in self.rentals}, 0.0
        regions: dict[int, str] = {}  # by row
        for run in self.runs:
            rental, former = rentals[run.nodes[0]], regions.get(run.job.row)
            regions[run.job.row] = region = rental.offer.region
            if run.job.spec.resumable and former and region and former != region:
                usd_per_gib = self.scenario.policy.pools[rental.pool].transfer_usd_per_gib
                total_usd += usd_per_gib * run.job.checkpoint_bytes / GIB
        return total_usd

    def _extras_usd(self) -> float:
        """Disks, which are billed while stopped too, and public addresses."""
        total_usd, full_offers = 0.0, self.scenario.full_offers()
        for rental in self.rentals:
            offer = full_offers[rental.pool, rental.offer.instance_type]
            disk_hours = (rental.disk_until_s - rental.launched_s) / HOUR_S
            total_usd += offer.address_hourly_usd * rental.billed_hours + offer.disk_hourly_usd * disk_hours
        return total_usd


def _entry(run: JobRun) -> dict[str, Any]:
    return {"row": run.job.row, "start_s": run.start_s, "end_s": run.end_s, "nodes": run.nodes}


def _levels(spans: Sequence[tuple[float, float, float]]) -> Steps:
    changes: dict[float, float] = defaultdict(float)
    for start_s, end_s, height in spans:
        changes[start_s] += height
        changes[end_s] -= height
    steps, level = [], 0.0
    for time_s in sorted(changes):
        level += changes[time_s]
        steps.append((time_s, max(0.0, level)))
    return steps
