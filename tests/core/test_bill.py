"""The ledger against the simulated cloud's own bill, when the controller has been away."""

import dataclasses

import pytest

from tests.simulation.clock import START_S
from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tidemill.core import events
from tidemill.core.jobs.explain import warnings
from tidemill.core.money import billing, estimates
from tidemill.model.changes import DAY_S
from tidemill.model.machines import Fault, MachineState
from tidemill.model.nodes import NodeRecord
from tidemill.model.offers import ON_DEMAND, SPOT
from tidemill.model.policy import Budget, Limits
from tidemill.providers.base import ProviderError
from tidemill.store import ledger

SMALL = ["c.small"]
WEEKEND_S = 60 * HOUR_S
LEASE_S = 900
SMALL_HOURLY_USD = 0.082
leaving = pytest.mark.parametrize("how", ["crash", "sleep"])


def new_sim(types=SMALL, **settings):
    sim = Simulation(policy_of(**settings), types)
    sim.run(-START_S % DAY_S + 1)  # to the start of a day
    return sim


def stay_away(sim, for_s, how="crash"):
    getattr(sim.controller, how)(for_s)
    sim.run(for_s + 5)


def run_to_its_end(sim, spec):
    sim.submit(spec)
    assert sim.run(HOUR_S, lambda: not sim.state.jobs)


def margin(sim):
    gone = [node for node in sim.stored_nodes() if node.id not in sim.state.nodes]
    return estimates.margin(sim.state, gone)


def costs(sim, by):
    return ledger.job_costs(sim.controller.store.database, by)


def assert_settled(sim):
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.02)
    assert not margin(sim)


def assert_within_margin(sim):
    usd, (less_usd, more_usd) = sim.check_ledger(), margin(sim)
    assert 0.98 * (usd - less_usd) <= sim.cloud.bill_usd() <= 1.02 * (usd + more_usd)
    assert usd <= 1.02 * sim.cloud.bill_usd() + SMALL_HOURLY_USD * LEASE_S / HOUR_S


@leaving
@pytest.mark.parametrize("idle_s", [1, 45, 280])
@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
def test_an_idle_node_is_billed_until_its_lease_ended(market, idle_s, how):
    sim = new_sim(["g.small"], market=market)
    run_to_its_end(sim, job(gpus=1))
    sim.run(idle_s)
    stay_away(sim, 6 * HOUR_S, how)
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.02)
    sim.finish()
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.02)
    # A spot machine that has left the listing may have been reclaimed sooner.
    assert bool(margin(sim)) == (market == SPOT)


@leaving
def test_a_node_that_ran_on_is_billed_for_all_of_it(how):
    sim = new_sim()
    sim.submit(job(10 * HOUR_S))
    sim.until_running()
    stay_away(sim, 6 * HOUR_S, how)
    assert_settled(sim)
    assert costs(sim, "job") == pytest.approx({"1": 6 * SMALL_HOURLY_USD}, rel=0.01)


@leaving
def test_an_estimate_is_corrected_in_the_right_days_and_for_the_right_users(how):
    sim = new_sim(max_nodes=1)
    sim.submit(job(30 * HOUR_S), user="ada")
    sim.submit(job(12 * HOUR_S), user="bo")
    sim.until_running(2)
    stay_away(sim, WEEKEND_S, how)
    assert margin(sim).more_usd > 30 * 0.08
    assert_within_margin(sim)
    assert sim.finish() == {"succeeded": 2}
    assert_settled(sim)
    hours = {user: usd / SMALL_HOURLY_USD for user, usd in costs(sim, "user").items()}
    assert hours == pytest.approx({"ada": 6 + 18, "bo": 6}, rel=0.005)
    by_day = [usd / SMALL_HOURLY_USD for _, usd in sorted(costs(sim, "day").items()) if usd > 1e-9]
    assert by_day == pytest.approx([24, 6], abs=0.05)
    assert sim.controller.store.database.value("SELECT min(usd) FROM spend") > -1e-9


@pytest.mark.parametrize("keeps_a_record", [True, False])
def test_a_node_says_when_it_powered_off_or_else_its_last_job_does(keeps_a_record):
    sim = new_sim()
    sim.submit(job(5 * HOUR_S))
    sim.until_running()
    (machine,) = sim.cloud.alive.values()
    if keeps_a_record:
        sim.clock.after(2 * HOUR_S, sim.cloud.power_off, machine)  # long before its lease would
    else:
        sim.clock.after(8 * HOUR_S, machine.agent.power_offs.clear)
    stay_away(sim, 9 * HOUR_S)
    assert sim.run(HOUR_S, lambda: machine.agent.tell)
    sim.run(1)
    assert_settled(sim)


def test_a_spot_node_that_holds_results_is_idle_cost_and_not_its_users():
    sim = new_sim(market=SPOT, budget=Budget(per_user=Limits(daily_usd=0.05), on_exceed="stop"))
    sim.submit(job(600))
    sim.until_running()
    stay_away(sim, 10 * HOUR_S)
    assert sim.finish() == {"succeeded": 1}
    assert_settled(sim)
    assert costs(sim, "user") == pytest.approx({"ada": 0.034 / 6}, rel=0.01)
    assert "budget_reached" not in [notice.kind for notice in sim.controller.notices]


def test_a_busy_spot_node_that_has_left_the_listing_stays_an_estimate():
    sim = new_sim(market=SPOT)
    sim.submit(job(HOUR_S))
    sim.until_running()
    stay_away(sim, WEEKEND_S)
    sim.finish()
    assert margin(sim).more_usd
    assert_within_margin(sim)


@pytest.mark.parametrize("away_s", [6 * HOUR_S, 12.5 * HOUR_S, WEEKEND_S])
def test_a_spot_node_that_missed_a_release_may_have_waited_with_the_result(away_s):
    sim = new_sim(market=SPOT)
    run_to_its_end(sim, job())
    assert sim.cloud.instances["i-1"].agent.attempts  # the release is still on its way
    stay_away(sim, away_s)
    sim.finish()
    assert_within_margin(sim)
    if away_s < WEEKEND_S:  # it is still listed
        assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.02)
    assert margin(sim).more_usd < 12.1 * 0.034


def test_a_spot_node_that_stayed_in_touch_after_a_release_did_not_wait():
    sim = new_sim(market=SPOT)
    run_to_its_end(sim, job())
    sim.run(120)
    stay_away(sim, WEEKEND_S)
    sim.finish()
    assert not margin(sim).more_usd


@leaving
def test_a_connection_that_was_never_recorded_may_have_renewed_the_lease(how):
    sim = new_sim(market=SPOT, idle_timeout_s=HOUR_S)
    run_to_its_end(sim, job())
    sim.run(120)
    sim.controller.crash(600)
    assert sim.run(HOUR_S, lambda: sim.cloud.instances["i-1"].agent.tell)
    stay_away(sim, HOUR_S, how)  # before the agent's greeting arrives
    sim.finish()
    assert_within_margin(sim)


def test_the_minimum_is_in_the_ledger_from_a_machines_start():
    sim = new_sim()
    sim.submit(job(600))
    assert sim.run(60, lambda: sim.cloud.alive)
    for wait_s, billed_s in [(10, 60), (40, 60), (70, 120)]:
        sim.run(wait_s)
        assert sim.check_ledger() == pytest.approx(SMALL_HOURLY_USD * billed_s / HOUR_S, rel=0.03)


@pytest.mark.parametrize("seconds", [60, 20 * HOUR_S])
def test_with_expired_credentials_the_sum_is_an_estimate_that_spends_no_budget(seconds):
    sim = new_sim(budget=Budget(Limits(monthly_usd=3.0), on_exceed="stop"))
    sim.submit(job(seconds))
    sim.run(200)
    sim.cloud.refusing = Fault.DENIED
    stay_away(sim, WEEKEND_S)
    sim.run(HOUR_S)
    assert margin(sim)
    assert_within_margin(sim)
    assert not sim.state.spend.exhausted
    sim.cloud.refusing = None
    assert sim.finish() == {"succeeded": 1}
    assert_settled(sim)


def test_a_node_that_stopped_and_was_then_terminated_by_hand_is_not_billed_in_between():
    sim = new_sim()
    run_to_its_end(sim, job())
    sim.clock.after(WEEKEND_S - 600, sim.cloud.terminate, ["i-1"])
    stay_away(sim, WEEKEND_S)
    sim.finish()
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.02)


@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
def test_a_node_that_was_terminating_keeps_no_disk_over_the_weekend(market):
    sim = new_sim(["g.small"], market=market, idle_timeout_s=0)
    sim.cloud.shutdown_s = (300, 300)
    run_to_its_end(sim, job(600, gpus=1))
    sim.run(30)
    stay_away(sim, WEEKEND_S)
    assert_settled(sim)
    stay_away(sim, HOUR_S)
    sim.finish()
    assert_settled(sim)


def test_a_machine_that_came_and_went_unseen_is_billed_as_an_estimate():
    sim = new_sim(market=SPOT)
    sim.controller.lose_replies = 1
    sim.submit(job())
    assert sim.run(60, lambda: sim.cloud.alive)
    stay_away(sim, 6 * HOUR_S)
    sim.finish()
    assert margin(sim).less_usd
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.05)


@pytest.mark.parametrize("fault", [Fault.SPENT_TOKEN, Fault.CALLED_OFF, Fault.SITE_REMOVED])
def test_only_a_spent_token_shows_that_an_unanswered_launch_rented_a_machine(fault, monkeypatch):
    def refuse(_cloud, _parameters):
        raise ProviderError(answer, "no")

    sim, answer = new_sim(), Fault.UNKNOWN
    monkeypatch.setattr(type(sim.cloud), "launch", refuse)
    sim.submit(job())
    sim.run(120)
    answer = fault
    assert sim.run(HOUR_S, lambda: "node-1" not in sim.state.nodes)
    assert bool(sim.check_ledger()) == (fault is Fault.SPENT_TOKEN)
    assert not sim.state.pools["pool"].problem


def test_a_machine_that_is_found_after_two_restarts_is_billed_from_its_launch():
    sim = new_sim()
    sim.controller.lose_replies = 1
    sim.submit(job(HOUR_S))
    assert sim.run(60, lambda: sim.cloud.alive)
    sim.cloud.refusing = Fault.THROTTLED
    stay_away(sim, 600)
    sim.cloud.refusing = None
    stay_away(sim, 1)
    sim.until_running()
    assert_settled(sim)


@pytest.mark.parametrize("away_s", [600, 1500])
@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
def test_a_machine_that_was_too_new_to_be_terminated_is_still_billed(market, away_s):
    sim = new_sim(market=market, idle_timeout_s=0)
    sim.submit(job(10))
    sim.until_running()
    sim.cloud.lag_s = 120
    assert sim.run(60, lambda: sim.cloud.calls["terminate"])
    sim.run(1)
    assert sim.cloud.instances["i-1"].state is MachineState.RUNNING
    stay_away(sim, away_s)
    sim.finish()
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.03)


def test_a_start_whose_answer_was_lost_in_a_crash_is_billed():
    sim = new_sim(keep_stopped_s=DAY_S, idle_timeout_s=0)
    run_to_its_end(sim, job())
    sim.run(600)
    sim.submit(job())
    assert sim.run(60, lambda: sim.cloud.calls["start"])
    stay_away(sim, 3 * HOUR_S)
    assert sim.finish() == {"succeeded": 2}
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.02)


def test_a_resumed_machine_that_is_still_listed_as_stopped_is_started_and_billed_once():
    sim = new_sim(keep_stopped_s=DAY_S, idle_timeout_s=0)
    run_to_its_end(sim, job())
    sim.run(600)
    sim.cloud.lag_s = 120
    sim.submit(job(600))
    sim.until_running()
    sim.run(600)
    assert sim.cloud.calls["start"] == 1
    assert_settled(sim)


def test_a_start_that_the_controller_never_saw_is_billed():
    sim = new_sim(keep_stopped_s=DAY_S, idle_timeout_s=0)
    run_to_its_end(sim, job())
    sim.run(600)
    sim.clock.after(HOUR_S, sim.cloud.start, ["i-1"])
    stay_away(sim, 3 * HOUR_S)
    assert [view.state for _, view in sim.cloud.instances["i-1"].history].count(MachineState.STOPPED) == 2
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.05)


@pytest.mark.parametrize("market", [ON_DEMAND, SPOT])
@pytest.mark.parametrize("seconds", [60, 100 * HOUR_S])
def test_down_with_no_controller_records_what_was_spent(market, seconds):
    sim = new_sim(market=market)
    sim.submit(job(seconds))
    sim.run(200)
    sim.controller.end_process()
    sim.run(WEEKEND_S)
    sim.controller.down(lambda task: task.result())
    sim.run(HOUR_S)
    assert not sim.cloud.alive
    usd = sum(node.cost_usd for node in sim.stored_nodes())
    assert usd == pytest.approx(sim.cloud.bill_usd(), rel=0.02)


def test_a_spot_disk_is_billed_once_when_the_true_end_replaces_an_estimate(monkeypatch):
    def fail(*_):
        raise ProviderError(Fault.UNKNOWN, "no reply")

    sim = new_sim(market=SPOT, boot_timeout_s=DAY_S)
    sim.cloud.boot_fault_for = lambda order: "dead"
    sim.submit(job())
    sim.run(60)
    sim.cloud.refusing = Fault.UNKNOWN
    sim.tell(events.DownAsked())
    stay_away(sim, 5 * HOUR_S)
    with monkeypatch.context() as patch:  # so it is terminated before any listing shows that it ran on
        patch.setattr(type(sim.cloud), "machines", fail)
        sim.cloud.refusing = None
        assert sim.run(HOUR_S, lambda: sim.state.nodes["node-1"].powered_since is None)
    sim.run(HOUR_S)
    (node,) = sim.stored_nodes()
    assert node.cost_usd == pytest.approx(sim.cloud.bill_usd(), rel=0.01)


def test_down_bills_the_machine_of_a_launch_that_was_never_answered():
    sim = new_sim()
    sim.controller.lose_replies = 1
    sim.submit(job(HOUR_S))
    assert sim.run(60, lambda: sim.cloud.alive)
    sim.controller.end_process()
    sim.run(600)
    sim.controller.down(lambda task: task.result())
    sim.run(HOUR_S)
    (node,) = sim.stored_nodes()
    assert node.cost_usd == pytest.approx(sim.cloud.bill_usd(), rel=0.02)


@pytest.mark.parametrize("market", [SPOT, ON_DEMAND])
def test_down_bills_a_disk_for_as_long_as_it_sees_the_machine_shutting_down(market):
    sim = new_sim(market=market)
    sim.cloud.shutdown_s = (550, 550)
    sim.submit(job(DAY_S))
    sim.until_running()
    sim.controller.down(lambda task: task.result())
    sim.run(HOUR_S)
    (node,) = sim.stored_nodes()
    assert node.cost_usd == pytest.approx(sim.cloud.bill_usd(), rel=0.02)


def test_a_node_in_a_store_of_format_1_is_billed_by_its_pools_lease():
    sim = new_sim()
    run_to_its_end(sim, job())
    sim.controller.crash(WEEKEND_S)
    newer = [f"'$.{field.name}'" for field in dataclasses.fields(NodeRecord)]
    newer = newer[newer.index("'$.lease_s'") :]
    with sim.controller.store.database.transaction() as db:
        db.execute(f"UPDATE nodes SET record = json_remove(record, {', '.join(newer)})")
    sim.run(WEEKEND_S)
    sim.finish()
    assert_settled(sim)


def test_a_large_fleets_reports_do_not_each_close_the_ledger(monkeypatch):
    sim = new_sim(max_nodes=80)
    sim.submit(job(DAY_S, cpus=2, array=80))
    sim.until_running(80)
    closings, close = [], billing.close_ledger
    sim.controller.crash(HOUR_S)
    monkeypatch.setattr(billing, "close_ledger", lambda state: (closings.append(state.now), close(state)))
    sim.run(HOUR_S + 30)
    assert len(closings) < 10
    assert sum(costs(sim, "job").values()) == pytest.approx(80 * SMALL_HOURLY_USD, rel=0.02)


def stopping_at(daily_usd):
    return new_sim(["c.small", "g.small"], budget=Budget(Limits(daily_usd=daily_usd), on_exceed="stop"))


@pytest.mark.parametrize("neighbour", [job(60, gpus=1, cpus=4), job(DAY_S, gpus=1, cpus=4, timeout_s=1800)])
def test_a_lone_node_counts_its_neighbours_only_for_as_long_as_they_can_run(neighbour):
    sim = stopping_at(1.5)
    _, job_id = sim.submit(neighbour, job(DAY_S, cpus=2))
    sim.run(200)
    spent_usd = []
    sim.cloud.on_end = lambda *_: spent_usd.append(sim.cloud.bill_usd())
    stay_away(sim, 20 * HOUR_S)
    assert spent_usd[-1] == pytest.approx(1.5, rel=0.02)
    sim.finish()
    assert (sim.job(job_id).state.value, sim.job(job_id).attempts) == ("cancelled", 1)


def test_no_job_is_ended_for_what_a_silent_machine_may_have_cost():
    sim = stopping_at(0.4)
    _, job_id = sim.submit(job(DAY_S, gpus=1, cpus=4), job(DAY_S, cpus=2))
    sim.until_running(2)
    sim.run(1800)
    sim.cloud.refusing = Fault.DENIED
    sim.cloud.power_off(sim.instance_of("1"))
    sim.run(DAY_S, lambda: job_id not in sim.state.jobs)
    assert sim.cloud.bill_usd() == pytest.approx(0.4, rel=0.03)


def test_a_job_that_a_lone_node_ended_too_soon_runs_again():
    sim = stopping_at(2.0)
    _, job_id = sim.submit(job(600, gpus=1, cpus=4), job(5 * HOUR_S, cpus=2))
    sim.until_running(2)
    stay_away(sim, 6 * HOUR_S)
    assert sim.finish() == {"succeeded": 2}
    assert sim.job(job_id).attempts == 2


def test_a_job_is_not_run_again_on_the_word_of_the_first_node_to_answer():
    sim = stopping_at(2.0)
    sim.submit(job(DAY_S, gpus=1, cpus=4), job(DAY_S, cpus=2))
    sim.until_running(2)
    sim.instance_of("1").cut_off = True
    stay_away(sim, 30 * HOUR_S)
    sim.clock.after(240, setattr, sim.instance_of("1"), "cut_off", False)
    assert sim.finish() == {"cancelled": 2}
    assert sim.job("2").attempts == 1


def slowly_stopping(**settings):
    sim = new_sim(["g.small"], idle_timeout_s=0, keep_stopped_s=HOUR_S, **settings)
    sim.cloud.shutdown_s = (300, 300)
    sim.submit(job(gpus=1))
    return sim


def until_stopping(sim):
    assert sim.run(HOUR_S, lambda: MachineState.STOPPING in [i.state for i in sim.cloud.alive.values()])


@pytest.mark.parametrize("options", [{}, {"exclusive": True}, {"nodes": 2}])
def test_a_new_job_does_not_wait_for_a_node_that_is_stopping(options):
    sim = slowly_stopping()
    until_stopping(sim)
    submitted_at, (job_id,) = sim.clock.now, sim.submit(job(gpus=1, **options))
    sim.finish()
    assert sim.started_at(job_id) - submitted_at < 70


@pytest.mark.parametrize(("busy_s", "machine_id"), [(150, "i-2"), (HOUR_S, "i-1")])
def test_at_the_cap_a_job_takes_whichever_node_is_free_first(busy_s, machine_id):
    sim = slowly_stopping(max_nodes=2)
    sim.run(20)
    sim.submit(job(busy_s, gpus=1))
    until_stopping(sim)
    (job_id,) = sim.submit(job(gpus=1))
    sim.finish()
    assert sim.instance_of(job_id).id == machine_id


def test_a_machine_that_stays_shutting_down_gives_up_its_place():
    sim = new_sim(max_nodes=1, idle_timeout_s=0)
    sim.checks_whole_fleet = False  # the cloud counts it for as long as it is listed
    sim.cloud.shutdown_s = (5 * HOUR_S, 5 * HOUR_S)
    run_to_its_end(sim, job())
    sim.run(60)
    submitted_at, (job_id,) = sim.clock.now, sim.submit(job())
    sim.run(HOUR_S)
    assert sim.started_at(job_id) - submitted_at == pytest.approx(1800, abs=120)


def test_a_machine_that_cannot_be_terminated_is_named_and_billed(monkeypatch):
    sim = new_sim(idle_timeout_s=0, lost_after_s=300)
    monkeypatch.setattr(type(sim.cloud), "terminate", lambda cloud, instance_ids: None)
    sim.cloud.lease_s = DAY_S
    run_to_its_end(sim, job())
    sim.run(HOUR_S)
    assert "node-1 has not ended: it is still running" in " ".join(warnings(sim.state))
    assert sim.check_ledger() == pytest.approx(sim.cloud.bill_usd(), rel=0.1)
