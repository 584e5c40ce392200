"""Submissions that share one max_parallel."""

import random

import pytest

from tests.simulation.harness import Simulation, job, policy_of
from tidemill.core import events
from tidemill.core.jobs import job_lifecycle
from tidemill.model.reasons import Why

GROUP = {"parallel_group": "a1", "max_parallel": 3}


def running(sim):
    return sum(len(instance.agent.running) for instance in sim.alive.values())


def test_they_take_turns_in_order_and_another_user_has_a_limit_of_their_own():
    sim = Simulation(policy_of())
    ids = sim.submit(*[job(1000 + 10 * n, **GROUP) for n in range(7)])
    sim.submit(job(1000, **GROUP), user="bob")
    sim.run(600)
    assert running(sim) == 4
    sim.finish()
    starts = [sim.started_at(each) for each in ids[2:]]
    assert starts == sorted(starts) and not sim.state.jobs.groups


@pytest.mark.parametrize("seed", range(2))
def test_the_limit_holds_through_arrays_dependencies_cancels_and_restarts(seed, monkeypatch):
    monkeypatch.setattr(job_lifecycle, "MAX_ADMITTED_PER_STEP", 2)
    sim, chance, ids, counts = Simulation(policy_of(), seed=seed), random.Random(seed), [], set()
    for _ in range(40):
        after = (chance.choice(ids),) if ids and chance.random() < 0.3 else ()
        ids += sim.submit(job(chance.choice([5, 90]), array=chance.choice([0, 0, 4]), after=after, **GROUP))
        if chance.random() < 0.2:
            sim.tell(events.CancelAsked([chance.choice(ids)], Why.CANCELLED(user="ada")))
        if chance.random() < 0.1:
            sim.controller.crash(down_s=1)
            sim.run(2)
        sim.run(20)
        counts.add(running(sim))
    sim.finish()
    assert max(counts) == 3
