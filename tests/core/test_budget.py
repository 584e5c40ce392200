"""What is spent, and the limits on it."""

import re

import pytest

from tests.simulation.clock import START_S
from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tidemill.core.queries import JobRequirements
from tidemill.model.changes import DAY_S
from tidemill.model.policy import Budget, Limits
from tidemill.model.reasons import Why
from tidemill.store import ledger

SMALL = ["c.small"]
NODE_HOURLY_USD = 0.082


def with_budget(on_exceed="drain", per_user=None, **limits):
    sim = Simulation(policy_of(budget=Budget(Limits(**limits), per_user or Limits(), on_exceed)), SMALL)
    sim.run(-START_S % DAY_S + 1)  # to the start of a day
    return sim


def test_jobs_split_their_node_by_share_and_the_rest_is_idle():
    sim = Simulation(policy_of(max_nodes=1, idle_timeout_s=300), ["c.medium"])
    sim.cloud.boot_s = (60, 60)
    sim.submit(job(HOUR_S, cpus=3), job(HOUR_S, cpus=1))
    sim.finish()
    database = sim.controller.store.database
    assert ledger.job_costs(database, "job") == pytest.approx({"1": 0.162 * 3 / 4, "2": 0.162 / 4}, rel=0.001)
    assert ledger.idle_costs(database, "pool") == pytest.approx({"pool": 0.162 / 10}, rel=0.02)


def test_a_short_start_is_billed_for_a_minute():
    sim = Simulation(policy_of(idle_timeout_s=0), SMALL)
    sim.cloud.boot_s = (5, 5)
    sim.submit(job(1))
    sim.finish()
    assert sim.check_ledger() == pytest.approx(0.08 / 60, rel=0.03)


def test_the_hourly_budget_caps_the_fleet_and_a_dearer_job_blocks_nobody():
    sim = Simulation(policy_of(budget=Budget(Limits(hourly_usd=0.25))), ["c.small", "g.small"])
    dear, array = sim.submit(job(gpus=1, priority=1), job(600, cpus=2, array=10))
    sim.run(200)
    assert len(sim.cloud.alive) == 3
    assert "budget of $0.25 an hour" in sim.reason(f"{array}.9")
    sim.run(2 * HOUR_S)
    assert sim.states() == {"succeeded": 10, "queued": 1}
    assert "budget of $0.25 an hour" in sim.reason(dear)


def test_drain_lets_running_jobs_end_survives_a_restart_and_lifts_at_midnight():
    sim = with_budget(daily_usd=NODE_HOURLY_USD)
    sim.submit(job(2 * HOUR_S))
    sim.run(1.5 * HOUR_S)
    (held,) = sim.submit(job())
    sim.run(0.6 * HOUR_S)
    assert (sim.states(), sim.cloud.alive) == ({"succeeded": 1, "queued": 1}, {})
    assert [notice.kind for notice in sim.controller.notices].count("budget_reached") == 1
    sim.controller.crash(down_s=10)
    sim.run(21 * HOUR_S)
    assert "daily budget of $0.082 is spent" in sim.reason(held)
    assert sim.finish(within_s=2 * HOUR_S) == {"succeeded": 2}


@pytest.mark.parametrize("limit", ["daily_usd", "monthly_usd"])
@pytest.mark.parametrize("is_away", [False, True])
def test_stop_ends_jobs_on_time_with_or_without_the_controller(limit, is_away):
    sim = with_budget("stop", **{limit: 4 * NODE_HOURLY_USD})
    (array,) = sim.submit(job(10 * HOUR_S, cpus=2, array=2))
    sim.until_running(2)
    sim.run(10)
    if is_away:
        sim.controller.crash(down_s=8 * HOUR_S)
    assert sim.finish() == {"cancelled": 2}
    ended = sim.job(f"{array}.0")
    assert ended.ended_at - ended.submission.submitted_at == pytest.approx(2 * HOUR_S, abs=10)
    assert ended.reason.has(Why.DAILY_BUDGET_SPENT, Why.MONTHLY_BUDGET_SPENT, Why.UNFUNDED)


def test_machines_that_stopped_while_the_controller_was_away_spend_no_budget():
    sim = with_budget("stop", daily_usd=1.0)
    sim.submit(job(600))
    sim.until_running()
    sim.controller.crash(down_s=20 * HOUR_S)
    assert sim.finish() == {"succeeded": 1}
    assert "budget_reached" not in [notice.kind for notice in sim.controller.notices]


def test_a_placed_job_does_not_start_on_money_that_went_while_the_controller_was_away():
    sim = with_budget(daily_usd=NODE_HOURLY_USD / 12)
    (job_id,) = sim.submit(job())
    sim.run(25)  # its machine has an address, and is still booting
    sim.cloud.answer_s = 20  # so that its agent answers before the first listing does
    sim.controller.crash(down_s=600)
    sim.run(HOUR_S)
    assert not sim.spawns
    assert "daily budget" in sim.reason(job_id)


def test_one_users_budget_holds_back_only_that_user():
    sim = with_budget(per_user=Limits(hourly_usd=0.2, daily_usd=0.1))
    (ada,) = sim.submit(job(HOUR_S, cpus=2, array=4), user="ada")
    sim.run(200)
    assert "ada's budget of $0.2 an hour" in sim.reason(f"{ada}.3")
    assert len(sim.cloud.alive) == 2
    sim.run(HOUR_S)
    assert "ada's daily budget" in sim.reason(f"{ada}.3")
    sim.submit(job(), user="bo")
    sim.run(600)
    assert sim.states() == {"succeeded": 3, "queued": 2}


@pytest.mark.parametrize(
    ("fleet_usd", "own_usd", "keys"),
    [
        (None, 0.09, []),
        (None, 0.08, ["budget.per_user.hourly_usd"]),
        (0.08, 0.09, ["budget.hourly_usd"]),
        (0.08, 0.08, ["budget.hourly_usd", "budget.per_user.hourly_usd"]),
    ],
)
def test_a_submit_names_each_hourly_cap_that_the_job_alone_is_over(fleet_usd, own_usd, keys):
    sim = with_budget(per_user=Limits(hourly_usd=own_usd), hourly_usd=fleet_usd)
    sim.submit(spec := job(600))
    sim.run(300)
    note = sim.controller.core.queries.beyond_budget(JobRequirements.of(spec, "ada", False))
    assert (re.findall(r"budget\.[a-z_.]+usd", note), bool(sim.spawns)) == (keys, not keys)
