"""Where a job may start: not on what a user has drained, and not past a pool before its overflow_after."""

from tests.simulation.rules.rule import Rule


def check_start(sim, slot):
    if slot.ending:
        return
    node, job = sim.state.nodes[slot.node_id], sim.state.jobs[slot.job_id]
    if not node.held_by:
        name = node.offer.host or node.id
        sim.require(name not in sim.drained, Rule.DRAINS_HOLD, f"{slot.key} starts on {name}")
    first = next(iter(sim.policy.pools.values()))
    if node.pool != first.name and _had_to_wait_for(sim, first, job.spec):
        waited_s = slot.started_at - job.submission.submitted_at
        detail = f"{slot.key} starts in {node.pool} after {waited_s:.0f} s"
        sim.require(waited_s >= first.overflow_after_s, Rule.OVERFLOW_WAITS, detail)


def _had_to_wait_for(sim, pool, spec):
    if spec.pool or spec.nodes > 1 or sim.controller.clock_was_set or pool.capabilities.costs_money:
        return False
    offers = [each for each in sim.controller.offers[pool.name] if each.host not in sim.ever_out_of_service]
    return any(offer.capacity.holds(spec.need) for offer in offers)
