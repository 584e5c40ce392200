"""The spot policy in small markets. Every replay is audited, and its bill worked out again."""

import json
from random import Random

import pytest
from click.testing import CliRunner

from benchmarks.cost.audit import AuditError
from benchmarks.spot import generated, product
from benchmarks.spot.audit import Job, audit
from tidemill.cli.commands.planning import simulate
from tidemill.model.errors import InputError
from tidemill.sim.spot_market import read_spot_market

H = 3600
BOOT_S = 120
EAST, EAST_B, WEST = "us-east-1a", "us-east-1b", "us-west-2a"
HEADER = "at_s,zone,instance_type,spot_usd\n"


@pytest.fixture
def places(tmp_path):
    """Returns the zone or "on-demand" of each attempt, with its start in hours. No job may be late."""

    def replay(jobs, market, restart_s=0, **settings):
        jobs = jobs if isinstance(jobs, list) else [jobs]
        bill, schedule = product.simulate(tmp_path, jobs, market, BOOT_S, restart_s, **settings)
        assert bill.late == []
        replay.bill, replay.nodes = bill, schedule["nodes"]
        names = {x["id"]: x["zone"] if x["market"] == "spot" else x["market"] for x in schedule["nodes"]}
        attempts = sorted(schedule["jobs"] + schedule["interrupted"], key=lambda each: each["start_s"])
        replay.hours = [each["start_s"] / H for each in attempts]
        return [names[each["nodes"][0]] for each in attempts]

    return replay


def test_a_job_with_slack_waits_for_spot_and_one_with_no_deadline_does_not(places):
    market = [(0, EAST, None), (2 * H, EAST, 1.0)]
    assert places(Job(0, H, 10 * H, resumable=0), market) == [EAST]
    assert 2 < places.hours[0] < 2.1
    assert places(Job(0, H, None, resumable=0), market) == ["on-demand"]
    assert places.hours[0] < 0.1


@pytest.mark.parametrize("resumable", [0, 1])
def test_it_goes_on_demand_in_time(places, resumable):
    assert places(Job(0, 2 * H, 10 * H, resumable=resumable), [(0, EAST, None)]) == ["on-demand"]
    assert places.hours[0] > 4


def test_a_job_that_starts_over_takes_spot_only_with_time_to_run_twice(places):
    market = [(0, EAST, 1.0), (3.99 * H, EAST, None), (4.1 * H, EAST, 1.0)]
    assert places(Job(0, 4 * H, 7 * H, resumable=0), market) == ["on-demand"]
    assert places(Job(0, 4 * H, 10 * H, resumable=0), market) == [EAST, "on-demand"]


def test_a_job_that_starts_over_is_not_failed_by_reclaims(places):
    market = [(n * H / 4, EAST, None if n % 2 else 1.0) for n in range(100)]
    assert places(Job(0, H, 30 * H, resumable=0), market) == [*[EAST] * 10, "on-demand"]


def test_it_waits_for_the_cheap_zone_until_slack_is_worth_more_than_the_difference(places):
    market = [(0, EAST, 0.9), (H, EAST, None), (0, EAST_B, 1.5)]
    assert places(Job(0, 2 * H, 20 * H), [*market, (2 * H, EAST, 0.9)]) == [EAST, EAST]
    assert places(Job(0, 2 * H, 20 * H), market) == [EAST, EAST_B]


def test_a_checkpoint_changes_region_only_where_that_pays(places):
    market = [(0, EAST, 0.9), (H, EAST, None), (1.5 * H, EAST, 0.9), (0, WEST, 0.91)]
    assert places(Job(0, 4 * H, 20 * H, checkpoint_gib=100), market) == [EAST, EAST]
    assert places(Job(0, 4 * H, 20 * H, checkpoint_gib=0), market) == [EAST, WEST]
    assert places(Job(0, 4 * H, 20 * H, checkpoint_gib=100), [*market[:2], market[3]]) == [EAST, WEST]
    assert places.bill.transfer_usd == pytest.approx(2)


def test_without_a_deadline_too_the_transfer_counts(places):
    market = [(0, EAST, 0.9), (H, EAST, None), (0, EAST_B, 1.0), (0, WEST, 0.95)]
    assert places(Job(0, 2 * H, None, checkpoint_gib=100), market) == [EAST, EAST_B]
    assert places(Job(0, 2 * H, None, checkpoint_gib=1), market) == [EAST, WEST]


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_resumable_job_goes_back_to_spot_and_no_other_does(places, nodes):
    market = [(0, EAST, None), (2 * H, EAST, 1.0)]
    assert places(Job(0, 6 * H, None, nodes=nodes), market) == ["on-demand", EAST]
    assert 2 < places.hours[1] < 2.1
    assert len(places.nodes) == 2 * nodes
    assert places(Job(0, 6 * H, None, nodes=nodes, resumable=0), market) == ["on-demand"]


def test_it_stays_on_demand_with_no_slack_or_little_left_to_do(places):
    assert places(Job(0, 6 * H, 6.1 * H), [(0, EAST, None), (2 * H, EAST, 1.0)]) == ["on-demand"]
    assert places(Job(0, 6 * H, 7 * H), [(0, EAST, None), (5.99 * H, EAST, 1.0)]) == ["on-demand"]
    assert len(places.nodes) == 1


def test_a_probe_that_is_reclaimed_as_it_boots_is_paid_for_and_costs_the_job_nothing(places):
    market = [(0, EAST, None), *((H + n * 100, EAST, None if n % 2 else 1.0) for n in range(10))]
    assert places(Job(0, 2 * H, None), market) == ["on-demand"]
    assert any(node["market"] == "spot" for node in places.nodes)


def test_it_leaves_a_zone_whose_price_has_risen(places):
    market = [(0, EAST, 0.9), (H, EAST, 2.0), (0, EAST_B, 1.0)]
    assert places(Job(0, 10 * H, 20 * H), market) == [EAST, EAST_B]


def test_a_zone_that_keeps_reclaiming_loses_to_a_dearer_one(places):
    market = [(0, EAST_B, 1.03), *((n * H / 2, EAST, None if n % 2 else 1.0) for n in range(40))]
    found = places([Job(n * 2 * H, H, None) for n in range(6)], market)
    assert (found[0], found[-3:]) == (EAST, [EAST_B] * 3)


@pytest.mark.parametrize("limit", [{"max_nodes": 2}, {"budget": {"hourly_usd": 7}}])
def test_jobs_that_must_take_turns_stop_waiting_sooner(places, limit):
    assert places([Job(0, H, 12 * H)] * 8, [(0, EAST, None)], **limit) == ["on-demand"] * 8
    assert places.hours[0] > 1


def test_later_jobs_do_not_take_the_room_that_a_waiting_one_will_need(places):
    places([Job(0, H, 8 * H), *[Job(H, 20 * H, None, resumable=0)] * 2], [(0, EAST, None)], max_nodes=2)


def test_nothing_is_decided_by_what_is_still_to_come(places):
    market = [(0, EAST, None), (0, WEST, 1.4), (H, EAST, 1.0), (2 * H, EAST, None)]
    launches = []
    for future in ([(5 * H, EAST, 0.1)], [(5 * H, WEST, None)]):
        places(Job(0, 6 * H, 12 * H, 10), market + future)
        launches.append([(x["zone"], x["launched_s"]) for x in places.nodes if x["launched_s"] < 5 * H])
    assert launches[0] == launches[1] != []


@pytest.mark.parametrize("seed", range(6))
def test_no_deadline_is_missed_in_a_generated_market(places, seed):
    random = Random(seed)
    market, jobs = generated.market(random, 16 * H), []
    for _ in range(4):
        duration_s = random.uniform(0.2, 3) * H
        deadline_s = duration_s * random.uniform(1, 4) + 2 * BOOT_S
        size = {"nodes": random.choice([1, 1, 2]), "resumable": random.randint(0, 1)}
        jobs.append(Job(random.uniform(0, 4 * H), duration_s, deadline_s, random.choice([0, 30]), **size))
    places(jobs, market, restart_s=random.choice([0, 600]))


def test_the_command_bills_each_moment_at_its_price_and_names_who_is_late(run, rig):
    jobs = [Job(0, 2 * H - 45, None, resumable=0), Job(3 * H, H, H)]
    market = [(0, EAST, 1.0), (H, EAST, 2.0)]
    product.write_files(rig.folder, jobs, market, idle_timeout="0s", keep_stopped="0s")
    args = ["trace.csv", "--spot-market", "market.csv"]
    summary = json.loads(run(simulate, *args, "--json", "--schedule", "out.json"))
    assert summary["cost_usd"] == pytest.approx(1 + 2 + 3.06 * (H + 45) / H)
    assert (summary["transfer_usd"], summary["late"]) == (0, [1])
    assert "Past their deadline  1 job (1)" in run(simulate, *args)
    schedule = json.loads((rig.folder / "out.json").read_text())
    with pytest.raises(AuditError, match="has no machine"):
        audit(schedule, jobs, [*market, (1.5 * H, EAST, None)], 3.06, 45, 0)
    with pytest.raises(InputError, match="Leave out --seed"):
        run(simulate, *args, "--seed", "1")
    product.write_files(rig.folder, jobs, market, zones=[WEST])
    with pytest.raises(
        InputError, match=r"can rent anything in market\.csv, which has p3\.2xlarge in us-east-1a"
    ):
        run(simulate, *args)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER, "no rows"),
        ("at_s,zone,instance_type,price\n0,us-east-1a,a.b,1\n", "'spot_usd' is missing"),
        (HEADER + "0,us-east-1a,a.b,cheap\n", "2.*spot_usd"),
        (HEADER + "0,us-east-1a,a.b,-1\n", "negative"),
        (HEADER + "0,us-east-1a,a.b,0\n", "Leave it blank"),
        (HEADER + ",us-east-1a,a.b,1\n", "at_s: it has no value"),
        (HEADER + "0,us-east-1,a.b,1\n", "not a zone's name"),
        (HEADER + "0,us-east-1a,a.b,1\n0,us-east-1a,a.b,\n", "3.*another price"),
    ],
)
def test_a_malformed_market_is_refused_with_its_cause(tmp_path, text, words):
    (tmp_path / "market.csv").write_text(text)
    with pytest.raises(InputError, match=words):
        read_spot_market(tmp_path / "market.csv")


@pytest.mark.parametrize("begins_s", [0, 1_676_419_200])
def test_a_market_on_another_clock_is_pointed_out(run, rig, begins_s):
    product.write_files(rig.folder, [Job(0, H, None)], [(begins_s, EAST, 1.0)])
    result = CliRunner().invoke(simulate, ["trace.csv", "--spot-market", "market.csv"])
    assert (result.exit_code, "from the same moment" in result.stderr) == (0, bool(begins_s))


def test_a_market_may_be_in_any_order_and_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "market.csv").write_text(
        "Zone;at_s;instance_type;spot_usd\nUS-EAST-1A;60;a.b;\nus-east-1a;10;a.b;0,5\n"
    )
    prices = read_spot_market(tmp_path / "market.csv").prices[EAST, "a.b"]
    assert [prices.lasts_until(now, None) for now in (0, 10, 70)] == [0, 60, 70]
    assert [prices.quoted(now) for now in (0, 10, 70)] == [None, 0.5, 0.5]
    assert prices.lasts_until(10, 0.4) == 10
