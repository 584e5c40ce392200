"""`cost` against the test cloud's own bill, after the controller has been away for hours."""

import json
import time

import pytest

from tests.fleet.helpers import GATED_JOB, ended, open_gate, start_gated_job, wait_for
from tests.support import eventually

AWAY_S = 6 * 3600
USD_PER_S = 0.05  # so that a budget is spent within the test


def let_hours_pass(home, cloud):
    """For the cloud and for later commands. The machines' own clocks stay behind."""
    cloud.advance(AWAY_S)
    home.env["TIDEMILL_TEST_CLOCK_AHEAD_S"] = AWAY_S


def until_powered_off(cloud):
    eventually(lambda: not cloud.instances("running", "stopping", "shutting-down"), "the lease", timeout_s=90)


def assert_agrees(home, cloud):
    before_usd, cost = cloud.bill_usd(), home.json("cost")
    assert 0.98 * before_usd <= cost["total_usd"] <= 1.02 * cloud.bill_usd()
    return cost


@pytest.mark.parametrize("market", ["on-demand", "spot"])
def test_a_node_that_powered_itself_off_is_billed_no_further(booting_cloud, rent, market):
    cloud = booting_cloud
    home = rent(cloud, market=market, lease="3s", hold_results="1s", idle_timeout="1h")
    ended(home, home.client.submit("true"))
    home.kill_controller()
    until_powered_off(cloud)
    let_hours_pass(home, cloud)

    # Such a short run is billed as a minute. On demand, the disk has lasted.
    assert home.json("cost")["total_usd"] == pytest.approx(cloud.bill_usd(), rel=0.02, abs=0.001)
    assert home.json("status")["budget"]["spent_this_month_usd"] < cloud.bill_usd() + 0.001


def test_one_look_gives_the_present_sum_or_says_that_it_cannot(booting_cloud, rent):
    cloud, home = booting_cloud, rent(booting_cloud)
    job, instance = start_gated_job(home, cloud)
    home.kill_controller()
    let_hours_pass(home, cloud)

    cloud.outage = True
    cloud.cut_link(instance.id)
    table = home.cli("cost")
    assert "Total (estimate)" in table.stdout
    assert "this is an estimate" in table.stderr
    estimate = home.json("cost")["estimate"]
    assert estimate["least_usd"] < cloud.bill_usd() == pytest.approx(estimate["most_usd"], rel=0.02)
    for command in (["status"], ["jobs"], ["show", job.id]):
        assert "estimate" in home.cli(*command).stdout
    assert home.json("nodes")[0]["cost_is_estimate"]

    home.kill_controller()
    cloud.outage = False
    cloud.restore_link(instance.id)
    # On a slow machine the listing may outlast the first question's wait.
    eventually(lambda: not home.json("cost")["estimate"], "a listing", timeout_s=90)
    assert_agrees(home, cloud)
    eventually(lambda: not job.info().cost_is_estimate, "the node's report", timeout_s=90)
    assert job.cost_usd == pytest.approx(cloud.bill_usd(), rel=0.02)


def test_a_lone_node_works_on_with_the_money_that_its_neighbour_left(booting_cloud, rent):
    cloud, home = booting_cloud, rent(booting_cloud, lease="3s", idle_timeout="1h")
    cloud.market.prices["c6a.large"] = 3600 * USD_PER_S
    short, long = (home.client.submit(GATED_JOB, cpus=2) for _ in range(2))
    wait_for(home, lambda: "before" in short.logs() and "before" in long.logs(), "both jobs")
    (neighbour,) = (cloud.instance(node.instance_id) for node in home.client.nodes() if short.id in node.jobs)
    run_s = sum(time.time() - at for each in cloud.launched() for at, to in each.changes if to == "running")
    cap_usd = (run_s + 40) * USD_PER_S
    config = json.loads((home.path / "config.yaml").read_text())
    home.configure(config | {"budget": {"monthly_usd": cap_usd, "on_exceed": "stop"}})
    wait_for(home, lambda: home.client.status().budget.monthly_usd, "the budget")
    home.cli("cost")  # by now the nodes have heard of it
    home.kill_controller()

    open_gate(cloud, neighbour)
    until_powered_off(cloud)

    runs = [{state: at for at, state in each.changes} for each in cloud.launched()]
    assert sum(at["stopping"] - at["running"] for at in runs) * USD_PER_S > 0.95 * cap_usd
    assert (ended(home, short).state, ended(home, long).state, long.attempts) == ("succeeded", "cancelled", 1)
    cost = home.json("cost")
    assert (cost["estimate"], cost["estimated_jobs"]) == (None, [])
    assert cost["total_usd"] == pytest.approx(cloud.bill_usd(), rel=0.1)


def test_a_resumed_node_has_a_record_of_its_power_off(booting_cloud, rent):
    cloud, home = booting_cloud, rent(booting_cloud, lease="3s", idle_timeout="1h")
    job, instance = start_gated_job(home, cloud)
    home.kill_controller()
    let_hours_pass(home, cloud)
    opened_at = time.time()
    open_gate(cloud, instance)
    until_powered_off(cloud)
    off_by = time.time()

    home.cli("status")
    assert ended(home, job).state == "succeeded"

    assert opened_at < int(cloud.run(instance.id, "cat /run/tidemill/power-offs")) < off_by
    cost = assert_agrees(home, cloud)
    assert (cost["estimate"], cost["estimated_jobs"]) == (None, [])
    assert cost["jobs"][job.id] == pytest.approx(cloud.bill_usd(), rel=0.02)
