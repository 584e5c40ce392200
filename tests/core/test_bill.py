"""The ledger against the simulated cloud's own bill, when the controller has been away."""

import dataclasses

import pytest

from tests.simulation.agenda import START_S
from tests.simulation.world import HOUR_S, World, job, policy_of
from tidemill.core.jobs.explain import warnings
from tidemill.core.money import billing, estimates
from tidemill.model.changes import DAY_S
from tidemill.model.machines import Fault, MachineState
from tidemill.model.nodes import NodeRecord
from tidemill.model.offers import ON_DEMAND, SPOT
from tidemill.model.policy import Budget, Limits
from tidemill.store import ledger

SMALL = ["c.small"]
WEEKEND_S = 60 * HOUR_S
LEASE_S = 900
SMALL_HOURLY_USD = 0.082
leaving = pytest.mark.parametrize("how", ["crash", "sleep"])


def new_world(types=SMALL, **settings):
    world = World(policy_of(**settings), types)
    world.run(-START_S % DAY_S + 1)  # to the start of a day
    return world


def stay_away(world, for_s, how="crash"):
    getattr(world.shell, how)(for_s)
    world.run(for_s + 5)


def run_to_its_end(world, spec):
    world.submit(spec)
    assert world.run(HOUR_S, lambda: not world.state.jobs)


def margin(world):
    gone = [node for node in world.stored_nodes() if node.id not in world.state.nodes]
    return estimates.margin(world.state, gone)


def costs(world, by):
    return ledger.job_costs(world.shell.store.database, by)


def assert_settled(world):
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.02)
    assert not margin(world)


def assert_within_margin(world):
    usd, (less_usd, more_usd) = world.check_books(), margin(world)
    assert 0.98 * (usd - less_usd) <= world.cloud.bill_usd() <= 1.02 * (usd + more_usd)
    assert usd <= 1.02 * world.cloud.bill_usd() + SMALL_HOURLY_USD * LEASE_S / HOUR_S


@leaving
@pytest.mark.parametrize("idle_s", [1, 45, 280])
@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
def test_an_idle_node_is_billed_until_its_lease_ended(market, idle_s, how):
    world = new_world(["g.small"], market=market)
    run_to_its_end(world, job(gpus=1))
    world.run(idle_s)
    stay_away(world, 6 * HOUR_S, how)
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.02)
    world.finish()
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.02)
    # A spot machine that has left the listing may have been reclaimed sooner.
    assert bool(margin(world)) == (market == SPOT)


@leaving
def test_a_node_that_ran_on_is_billed_for_all_of_it(how):
    world = new_world()
    world.submit(job(10 * HOUR_S))
    world.until_running()
    stay_away(world, 6 * HOUR_S, how)
    assert_settled(world)
    assert costs(world, "job") == pytest.approx({"1": 6 * SMALL_HOURLY_USD}, rel=0.01)


@leaving
def test_an_estimate_is_corrected_in_the_right_days_and_for_the_right_users(how):
    world = new_world(max_nodes=1)
    world.submit(job(30 * HOUR_S), user="ada")
    world.submit(job(12 * HOUR_S), user="bo")
    world.until_running(2)
    stay_away(world, WEEKEND_S, how)
    assert margin(world).more_usd > 30 * 0.08
    assert_within_margin(world)
    assert world.finish() == {"succeeded": 2}
    assert_settled(world)
    hours = {user: usd / SMALL_HOURLY_USD for user, usd in costs(world, "user").items()}
    assert hours == pytest.approx({"ada": 6 + 18, "bo": 6}, rel=0.005)
    by_day = [usd / SMALL_HOURLY_USD for _, usd in sorted(costs(world, "day").items()) if usd > 1e-9]
    assert by_day == pytest.approx([24, 6], abs=0.05)
    assert world.shell.store.database.value("SELECT min(usd) FROM spend") > -1e-9


@pytest.mark.parametrize("keeps_a_record", [True, False])
def test_a_node_says_when_it_powered_off_or_else_its_last_job_does(keeps_a_record):
    world = new_world()
    world.submit(job(5 * HOUR_S))
    world.until_running()
    (machine,) = world.cloud.alive.values()
    if keeps_a_record:
        world.agenda.after(2 * HOUR_S, world.cloud.power_off, machine)  # long before its lease would
    else:
        world.agenda.after(8 * HOUR_S, machine.agent.power_offs.clear)
    stay_away(world, 9 * HOUR_S)
    assert world.run(HOUR_S, lambda: machine.agent.tell)
    world.run(1)
    assert_settled(world)


def test_a_spot_node_that_holds_results_is_idle_cost_and_not_its_users():
    world = new_world(market=SPOT, budget=Budget(per_user=Limits(daily_usd=0.05), on_exceed="stop"))
    world.submit(job(600))
    world.until_running()
    stay_away(world, 10 * HOUR_S)
    assert world.finish() == {"succeeded": 1}
    assert_settled(world)
    assert costs(world, "user") == pytest.approx({"ada": 0.034 / 6}, rel=0.01)
    assert "budget_reached" not in [notice.kind for notice in world.shell.notices]


def test_a_busy_spot_node_that_has_left_the_listing_stays_an_estimate():
    world = new_world(market=SPOT)
    world.submit(job(HOUR_S))
    world.until_running()
    stay_away(world, WEEKEND_S)
    world.finish()
    assert margin(world).more_usd
    assert_within_margin(world)


@pytest.mark.parametrize("away_s", [6 * HOUR_S, 12.5 * HOUR_S, WEEKEND_S])
def test_a_spot_node_that_missed_a_release_may_have_waited_with_the_result(away_s):
    world = new_world(market=SPOT)
    run_to_its_end(world, job())
    assert world.cloud.instances["i-1"].agent.attempts  # the release is still on its way
    stay_away(world, away_s)
    world.finish()
    assert_within_margin(world)
    if away_s < WEEKEND_S:  # it is still listed
        assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.02)
    assert margin(world).more_usd < 12.1 * 0.034


def test_a_spot_node_that_stayed_in_touch_after_a_release_did_not_wait():
    world = new_world(market=SPOT)
    run_to_its_end(world, job())
    world.run(120)
    stay_away(world, WEEKEND_S)
    world.finish()
    assert not margin(world).more_usd


@leaving
def test_a_connection_that_was_never_recorded_may_have_renewed_the_lease(how):
    world = new_world(market=SPOT, idle_timeout_s=HOUR_S)
    run_to_its_end(world, job())
    world.run(120)
    world.shell.crash(600)
    assert world.run(HOUR_S, lambda: world.cloud.instances["i-1"].agent.tell)
    stay_away(world, HOUR_S, how)  # before the agent's greeting arrives
    world.finish()
    assert_within_margin(world)


def test_the_minimum_is_in_the_ledger_from_a_machines_start():
    world = new_world()
    world.submit(job(600))
    assert world.run(60, lambda: world.cloud.alive)
    for wait_s, billed_s in [(10, 60), (40, 60), (70, 120)]:
        world.run(wait_s)
        assert world.check_books() == pytest.approx(SMALL_HOURLY_USD * billed_s / HOUR_S, rel=0.03)


@pytest.mark.parametrize("seconds", [60, 20 * HOUR_S])
def test_with_expired_credentials_the_sum_is_an_estimate_that_spends_no_budget(seconds):
    world = new_world(budget=Budget(Limits(monthly_usd=3.0), on_exceed="stop"))
    world.submit(job(seconds))
    world.run(200)
    world.cloud.refusing = Fault.DENIED
    stay_away(world, WEEKEND_S)
    world.run(HOUR_S)
    assert margin(world)
    assert_within_margin(world)
    assert not world.state.spend.exhausted
    world.cloud.refusing = None
    assert world.finish() == {"succeeded": 1}
    assert_settled(world)


def test_a_node_that_stopped_and_was_then_terminated_by_hand_is_not_billed_in_between():
    world = new_world()
    run_to_its_end(world, job())
    world.agenda.after(WEEKEND_S - 600, world.cloud.terminate, ["i-1"])
    stay_away(world, WEEKEND_S)
    world.finish()
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.02)


@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
def test_a_node_that_was_terminating_keeps_no_disk_over_the_weekend(market):
    world = new_world(["g.small"], market=market, idle_timeout_s=0)
    world.cloud.shutdown_s = (300, 300)
    run_to_its_end(world, job(600, gpus=1))
    world.run(30)
    stay_away(world, WEEKEND_S)
    assert_settled(world)
    stay_away(world, HOUR_S)
    world.finish()
    assert_settled(world)


def test_a_machine_that_came_and_went_unseen_is_billed_as_an_estimate():
    world = new_world(market=SPOT)
    world.shell.lose_replies = 1
    world.submit(job())
    assert world.run(60, lambda: world.cloud.alive)
    stay_away(world, 6 * HOUR_S)
    world.finish()
    assert margin(world).less_usd
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.05)


def test_a_machine_that_is_found_after_two_restarts_is_billed_from_its_launch():
    world = new_world()
    world.shell.lose_replies = 1
    world.submit(job(HOUR_S))
    assert world.run(60, lambda: world.cloud.alive)
    world.cloud.refusing = Fault.THROTTLED
    stay_away(world, 600)
    world.cloud.refusing = None
    stay_away(world, 1)
    world.until_running()
    assert_settled(world)


@pytest.mark.parametrize("away_s", [600, 1500])
@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
def test_a_machine_that_was_too_new_to_be_terminated_is_still_billed(market, away_s):
    world = new_world(market=market, idle_timeout_s=0)
    world.submit(job(10))
    world.until_running()
    world.cloud.lag_s = 120
    assert world.run(60, lambda: world.cloud.calls["terminate"])
    world.run(1)
    assert world.cloud.instances["i-1"].state is MachineState.RUNNING
    stay_away(world, away_s)
    world.finish()
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.03)


def test_a_start_whose_answer_was_lost_in_a_crash_is_billed():
    world = new_world(keep_stopped_s=DAY_S, idle_timeout_s=0)
    run_to_its_end(world, job())
    world.run(600)
    world.submit(job())
    assert world.run(60, lambda: world.cloud.calls["start"])
    stay_away(world, 3 * HOUR_S)
    assert world.finish() == {"succeeded": 2}
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.02)


def test_a_resumed_machine_that_is_still_listed_as_stopped_is_started_and_billed_once():
    world = new_world(keep_stopped_s=DAY_S, idle_timeout_s=0)
    run_to_its_end(world, job())
    world.run(600)
    world.cloud.lag_s = 120
    world.submit(job(600))
    world.until_running()
    world.run(600)
    assert world.cloud.calls["start"] == 1
    assert_settled(world)


def test_a_start_that_the_controller_never_saw_is_billed():
    world = new_world(keep_stopped_s=DAY_S, idle_timeout_s=0)
    run_to_its_end(world, job())
    world.run(600)
    world.agenda.after(HOUR_S, world.cloud.start, ["i-1"])
    stay_away(world, 3 * HOUR_S)
    assert [view.state for _, view in world.cloud.instances["i-1"].history].count(MachineState.STOPPED) == 2
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.05)


@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
@pytest.mark.parametrize("seconds", [60, 100 * HOUR_S])
def test_down_with_no_controller_records_what_was_spent(market, seconds):
    world = new_world(market=market)
    world.submit(job(seconds))
    world.run(200)
    world.shell.end_process()
    world.run(WEEKEND_S)
    world.shell.down(lambda task: task.result())
    world.run(HOUR_S)
    assert not world.cloud.alive
    usd = sum(node.cost_usd for node in world.stored_nodes())
    assert usd == pytest.approx(world.cloud.bill_usd(), rel=0.02)


@pytest.mark.parametrize("market", [SPOT, ON_DEMAND])
def test_down_bills_a_disk_for_as_long_as_it_sees_the_machine_shutting_down(market):
    world = new_world(market=market)
    world.cloud.shutdown_s = (550, 550)
    world.submit(job(DAY_S))
    world.until_running()
    world.shell.down(lambda task: task.result())
    world.run(HOUR_S)
    (node,) = world.stored_nodes()
    assert node.cost_usd == pytest.approx(world.cloud.bill_usd(), rel=0.02)


def test_a_node_in_a_store_of_format_1_is_billed_by_its_pools_lease():
    world = new_world()
    run_to_its_end(world, job())
    world.shell.crash(WEEKEND_S)
    newer = [f"'$.{field.name}'" for field in dataclasses.fields(NodeRecord)]
    newer = newer[newer.index("'$.lease_s'") :]
    with world.shell.store.database.transaction() as db:
        db.execute(f"UPDATE nodes SET record = json_remove(record, {', '.join(newer)})")
    world.run(WEEKEND_S)
    world.finish()
    assert_settled(world)


def test_a_large_fleets_reports_do_not_each_close_the_ledger(monkeypatch):
    world = new_world(max_nodes=80)
    world.submit(job(DAY_S, cpus=2, array=80))
    world.until_running(80)
    closings, close = [], billing.close_ledger
    world.shell.crash(HOUR_S)
    monkeypatch.setattr(billing, "close_ledger", lambda state: (closings.append(state.now), close(state)))
    world.run(HOUR_S + 30)
    assert len(closings) < 10
    assert sum(costs(world, "job").values()) == pytest.approx(80 * SMALL_HOURLY_USD, rel=0.02)


def stopping_at(daily_usd):
    return new_world(["c.small", "g.small"], budget=Budget(Limits(daily_usd=daily_usd), on_exceed="stop"))


@pytest.mark.parametrize("neighbour", [job(60, gpus=1, cpus=4), job(DAY_S, gpus=1, cpus=4, timeout_s=1800)])
def test_a_lone_node_counts_its_neighbours_only_for_as_long_as_they_can_run(neighbour):
    world = stopping_at(1.5)
    _, job_id = world.submit(neighbour, job(DAY_S, cpus=2))
    world.run(200)
    spent_usd = []
    world.cloud.on_end = lambda *_: spent_usd.append(world.cloud.bill_usd())
    stay_away(world, 20 * HOUR_S)
    assert spent_usd[-1] == pytest.approx(1.5, rel=0.02)
    world.finish()
    assert (world.job(job_id).state.value, world.job(job_id).attempts) == ("cancelled", 1)


def test_no_job_is_ended_for_what_a_silent_machine_may_have_cost():
    world = stopping_at(0.4)
    _, job_id = world.submit(job(DAY_S, gpus=1, cpus=4), job(DAY_S, cpus=2))
    world.until_running(2)
    world.run(1800)
    world.cloud.refusing = Fault.DENIED
    world.cloud.power_off(world.instance_of("1"))
    world.run(DAY_S, lambda: job_id not in world.state.jobs)
    assert world.cloud.bill_usd() == pytest.approx(0.4, rel=0.03)


def test_a_job_that_a_lone_node_ended_too_soon_runs_again():
    world = stopping_at(2.0)
    _, job_id = world.submit(job(600, gpus=1, cpus=4), job(5 * HOUR_S, cpus=2))
    world.until_running(2)
    stay_away(world, 6 * HOUR_S)
    assert world.finish() == {"succeeded": 2}
    assert world.job(job_id).attempts == 2


def test_a_job_is_not_run_again_on_the_word_of_the_first_node_to_answer():
    world = stopping_at(2.0)
    world.submit(job(DAY_S, gpus=1, cpus=4), job(DAY_S, cpus=2))
    world.until_running(2)
    world.instance_of("1").cut_off = True
    stay_away(world, 30 * HOUR_S)
    world.agenda.after(240, setattr, world.instance_of("1"), "cut_off", False)
    assert world.finish() == {"cancelled": 2}
    assert world.job("2").attempts == 1


def slowly_stopping(**settings):
    world = new_world(["g.small"], idle_timeout_s=0, keep_stopped_s=HOUR_S, **settings)
    world.cloud.shutdown_s = (300, 300)
    world.submit(job(gpus=1))
    return world


def until_stopping(world):
    assert world.run(HOUR_S, lambda: MachineState.STOPPING in [i.state for i in world.cloud.alive.values()])


@pytest.mark.parametrize("options", [{}, {"exclusive": True}, {"nodes": 2}])
def test_a_new_job_does_not_wait_for_a_node_that_is_stopping(options):
    world = slowly_stopping()
    until_stopping(world)
    submitted_at, (job_id,) = world.agenda.now, world.submit(job(gpus=1, **options))
    world.finish()
    assert world.started_at(job_id) - submitted_at < 70


@pytest.mark.parametrize(("busy_s", "machine_id"), [(150, "i-2"), (HOUR_S, "i-1")])
def test_at_the_cap_a_job_takes_whichever_node_is_free_first(busy_s, machine_id):
    world = slowly_stopping(max_nodes=2)
    world.run(20)
    world.submit(job(busy_s, gpus=1))
    until_stopping(world)
    (job_id,) = world.submit(job(gpus=1))
    world.finish()
    assert world.instance_of(job_id).id == machine_id


def test_a_machine_that_stays_shutting_down_gives_up_its_place():
    world = new_world(max_nodes=1, idle_timeout_s=0)
    world.thorough = False  # the cloud counts it for as long as it is listed
    world.cloud.shutdown_s = (5 * HOUR_S, 5 * HOUR_S)
    run_to_its_end(world, job())
    world.run(60)
    submitted_at, (job_id,) = world.agenda.now, world.submit(job())
    world.run(HOUR_S)
    assert world.started_at(job_id) - submitted_at == pytest.approx(1800, abs=120)


def test_a_machine_that_cannot_be_terminated_is_named_and_billed(monkeypatch):
    world = new_world(idle_timeout_s=0, lost_after_s=300)
    monkeypatch.setattr(type(world.cloud), "terminate", lambda cloud, instance_ids: None)
    world.cloud.lease_s = DAY_S
    run_to_its_end(world, job())
    world.run(HOUR_S)
    assert "node-1 has not ended: it is still running" in " ".join(warnings(world.state))
    assert world.check_books() == pytest.approx(world.cloud.bill_usd(), rel=0.1)
