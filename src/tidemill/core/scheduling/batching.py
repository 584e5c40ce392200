"""When to buy. A burst is gathered into one plan, and jobs that are just ending get a moment to make room."""

from __future__ import annotations

from collections.abc import Sequence

from tidemill.core.scheduling.records import JobClass
from tidemill.core.state import Pool, State


def should_wait(state: State, pool: Pool, job_classes: Sequence[JobClass]) -> bool:
    timings = state.timings
    if pool.schedule.batch_opened_at is None:
        pool.schedule.batch_opened_at = state.now
    latest = float("-inf")
    if state.queue.last_arrival_at - state.queue.previous_arrival_at < timings.batch_quiet_s:
        latest = state.queue.last_arrival_at
    if any(
        node.is_serving and node.slots and node.capacity.holds(job_classes[0].requirements.need)
        for node in pool.nodes.values()
    ):
        latest = max(state.queue.last_arrival_at, pool.schedule.last_ending_at)
    until = min(latest + timings.batch_quiet_s, pool.schedule.batch_opened_at + timings.batch_longest_s)
    if until <= state.now:
        return False
    state.reschedule_at(until)
    return True
