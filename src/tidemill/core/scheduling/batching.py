"""When to buy. A burst is gathered into one plan, and jobs that are just ending get a moment to make room."""

from __future__ import annotations

from tidemill.core.scheduling.records import JobClass
from tidemill.core.state import Pool, State


def should_wait(state: State, pool: Pool, first: JobClass) -> bool:
    if not first.requirements.is_batched:
        return False
    timings, queue, schedule = state.timings, state.queue, pool.schedule
    if schedule.batch_opened_at is None:
        schedule.batch_opened_at = state.now
    is_burst = queue.last_arrival_at - queue.previous_arrival_at < timings.batch_quiet_s
    latest = queue.last_arrival_at if is_burst else float("-inf")
    if any(n.is_serving and n.slots and n.capacity.holds(first.need) for n in pool.nodes.values()):
        latest = max(queue.last_arrival_at, schedule.last_ending_at)
    until = min(latest + timings.batch_quiet_s, schedule.batch_opened_at + timings.batch_longest_s)
    if until > state.now:
        state.reschedule_at(until)
    return until > state.now
