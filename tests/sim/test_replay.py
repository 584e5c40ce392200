from random import Random

import pytest

from benchmarks.cost.audit import AuditError, audit_attempts, audit_plan, audit_schedule
from benchmarks.cost.bound import lower_bound_usd
from benchmarks.cost.data import Job, holdable
from benchmarks.cost.simple import simple_schedule
from benchmarks.cost.workloads import flood, gpu_shares, sweeps
from tests.sim.rig import rows_of
from tidemill.sim.driver import Conditions, ReplayDriver
from tidemill.sim.plan import plan_now

HOUR_S, DAY_S = 3600, 86400


def small(submit_s=0, duration_s=HOUR_S, nodes=1):
    return Job(submit_s, duration_s, 2, 1, 0, nodes)


def mixture(seed, count=70):
    random = Random(seed)
    shapes = [(1, 2, 0), (3, 20, 0), (8, 8, 0), (2, 8, 0.3), (2, 8, 0.6), (4, 15, 1)]
    return [
        Job(random.choice([0, random.randrange(9000)]), random.randrange(3000), *random.choice(shapes), nodes)
        for nodes in random.choices([1, 2, 3], [10, 1, 1], k=count)
    ]


def peak(steps):
    return max(level for _, level in steps)


def test_one_job_pays_for_the_boot_its_run_and_the_idle_timeout(rig):
    summary = rig.audited([small(100)]).summary()
    assert summary["cost_usd"] == pytest.approx(0.08 * (45 + HOUR_S + 300) / HOUR_S)
    assert summary["extras_usd"] == pytest.approx((0.005 + 8 / 730) * (45 + HOUR_S + 300) / HOUR_S)
    assert (summary["mean_wait_s"], summary["p95_wait_s"], summary["finished"]) == (45, 45, 1)


def test_a_node_is_billed_for_a_minute_at_least(rig):
    result = rig.audited([small(duration_s=1)], idle_s=0, idle_timeout="0s")
    assert result.summary()["cost_usd"] == pytest.approx(0.08 / 60)


@pytest.mark.parametrize("seed", range(3))
def test_caps_hold_gangs_are_whole_and_every_job_runs(rig, seed):
    jobs = mixture(seed)
    # Under a cap an idle node may leave early, to make room.
    assert peak(rig.audited(jobs, idle_s=0, max_nodes=4).nodes_over_time()) <= 4
    assert peak(rig.audited(jobs, idle_s=0, budget={"hourly_usd": 5}).hourly_usd_over_time()) <= 5 + 1e-9


def test_a_replay_repeats_and_sees_neither_durations_nor_the_future(rig):
    jobs, turn_s = mixture(7), 4000
    schedule = rig.audited(jobs).schedule()
    assert rig.replay(jobs).schedule() == schedule
    ends_s = [entry["start_s"] + jobs[entry["row"]].duration_s for entry in schedule["jobs"]]
    other = [
        job._replace(duration_s=DAY_S) if end_s > turn_s else job
        for job, end_s in zip(jobs, ends_s, strict=True)
    ]
    other = [job._replace(cpus=7) if job.submit_s > turn_s else job for job in other]

    def before_the_turn(whole):
        return [entry | {"end_s": None} for entry in whole["jobs"] if entry["start_s"] < turn_s]

    assert before_the_turn(rig.replay(other).schedule()) == before_the_turn(schedule) != []


@pytest.mark.parametrize("make", [flood, gpu_shares, sweeps])
def test_it_costs_less_than_either_simple_policy_and_more_than_the_bound(rig, make):
    jobs = holdable(make(0, 300), rig.types)
    summary = rig.audited(jobs).summary()
    schedules = (simple_schedule(jobs, rig.types, share=share) for share in (False, True))
    simple_usd = min(audit_schedule(schedule, jobs, rig.types, 45, 300)[0] for schedule in schedules)
    assert lower_bound_usd(jobs, rig.types) < summary["cost_usd"] < simple_usd


def test_rows_that_can_never_run_are_unplaced_and_hold_nobody_up(rig):
    jobs = [Job(0, 60, 999, 1, 0), small(nodes=5), Job(0, 60, 1, 1, 1), small(10)]
    summary = rig.replay(jobs, max_nodes=4, budget={"hourly_usd": 0.5}).summary()
    assert (summary["unplaced"], summary["finished"], summary["launches"]) == ([0, 1, 2], 1, 1)
    assert rig.replay([]).summary()["cost_usd"] == 0


def test_a_stopped_node_is_resumed_and_only_its_disk_is_billed_meanwhile(rig):
    jobs = [small(0, 600), small(2000, 600)]
    kept, ended = rig.audited(jobs, keep_stopped="1h"), rig.audited(jobs)
    assert [node["id"] for node in kept.schedule()["nodes"]] == ["node-1", "node-1.2"]
    assert kept.summary()["cost_usd"] == pytest.approx(ended.summary()["cost_usd"])
    assert kept.summary()["extras_usd"] > ended.summary()["extras_usd"]


def test_a_daily_budget_holds_jobs_until_midnight_or_stops_them(rig):
    jobs = [small(0, 10 * HOUR_S), small(11 * HOUR_S)]
    drained = rig.audited(jobs, idle_s=0, budget={"daily_usd": 0.4})
    assert drained.schedule()["jobs"][1]["start_s"] == DAY_S + 45
    stopped = rig.replay(jobs[:1], budget={"daily_usd": 0.4, "on_exceed": "stop"}).summary()
    assert (stopped["unfinished"], stopped["cost_usd"]) == ([0], pytest.approx(0.4, abs=0.001))


def test_warm_nodes_spare_the_boot_and_are_billed_to_the_end_of_the_trace(rig):
    result = rig.audited([small(0, 60), small(DAY_S, 60)], min_nodes=1)
    assert result.schedule()["jobs"][1]["start_s"] == DAY_S
    assert result.summary()["cost_usd"] == pytest.approx(0.08 * (DAY_S + 360) / HOUR_S)


def test_a_local_pool_goes_first_and_is_free(rig):
    here = {"here": {"provider": "local", "cpus": 2, "memory": "4GiB", "max_nodes": 1}}
    summary = rig.replay([small(), small()], pools=here).summary()
    assert summary["finished"] == 2
    assert summary["cost_usd"] == pytest.approx(rig.replay([small()]).summary()["cost_usd"], rel=0.01)


def test_spot_interruptions_follow_the_seed_and_jobs_run_again(rig):
    jobs = [small(number * 100, nodes=1 + number % 2) for number in range(12)]
    calm = rig.replay(jobs, market="spot").summary()
    first, again, other = (
        rig.replay(jobs, Conditions(45, 5 * HOUR_S, seed), market="spot") for seed in (1, 1, 2)
    )
    assert first.schedule() == again.schedule() != other.schedule()
    assert first.summary()["finished"] == 12
    assert first.summary()["interrupted"] > calm["interrupted"] == 0
    assert first.summary()["cost_usd"] > calm["cost_usd"]


def test_a_pool_that_filled_its_cap_with_small_nodes_trades_them_for_large_ones(rig):
    jobs = [Job(number * 20, 900, 1, 1, 0) for number in range(300)]
    summary = rig.audited(jobs, idle_s=0, max_nodes=3).summary()
    assert "c6a.8xlarge" in summary["cost_by_type_usd"]
    assert summary["mean_wait_s"] < 2 * HOUR_S  # three small nodes would make it over five hours


def test_a_plan_places_gangs_whole_and_leaves_out_what_a_cap_does(rig):
    jobs = mixture(1)
    report = plan_now(rig.scenario(), rows_of(jobs))
    plan = {"nodes": [vars(node) for node in report.nodes]}
    assert report.hourly_usd == pytest.approx(audit_plan(plan, jobs, rig.types))
    capped = plan_now(rig.scenario(budget={"hourly_usd": 0.2}), rows_of([small()] * 4))
    assert (capped.hourly_usd, capped.unplaced) == (0.16, [2, 3])


def test_an_effect_with_no_handler_is_an_error(rig):
    driver = ReplayDriver(rig.scenario(), Conditions(), {}, 0.0)
    with pytest.raises(AssertionError, match="a new effect"):
        driver.perform("a new effect")


@pytest.mark.parametrize(
    ("job", "start_s", "ended_s", "fault"),
    [
        (Job(0, 60, 5, 1, 0), 45, 405, "too few cpus"),
        (Job(0, 60, 1, 15, 0), 45, 405, "too few memory"),
        (Job(50, 60, 1, 1, 0), 45, 405, "before its submit"),
        (Job(0, 60, 1, 1, 0), 44, 405, "before it is up"),
        (Job(0, 60, 1, 1, 0), 45, 404, "ends too early"),
    ],
)
def test_the_audit_catches_a_false_schedule(rig, job, start_s, ended_s, fault):
    schedule = {
        "nodes": [{"id": "a", "instance_type": "g4dn.2xlarge", "launched_s": 0, "ended_s": ended_s}],
        "jobs": [{"row": row, "start_s": start_s, "end_s": start_s + 60, "nodes": ["a"]} for row in range(2)],
        "interrupted": [],
    }
    with pytest.raises(AuditError, match=fault):
        audit_schedule(schedule, [job, job], rig.types, 45, 300)


@pytest.mark.parametrize(
    ("resumable", "stop_s", "start_s", "end_s", "fault"),
    [
        (1, 145, 145, 255, ""),
        (0, 145, 145, 355, "not resumable"),
        (1, 145, 144, 254, "twice at once"),
        (1, 145, 145, 245, "does 190s of work"),
        (1, 146, 146, 255, "a ends too early"),
    ],
)
def test_the_audit_follows_a_job_that_moves(rig, resumable, stop_s, start_s, end_s, fault):
    node = {"instance_type": "c6a.large", "launched_s": 0}
    schedule = {
        "nodes": [node | {"id": "a", "ended_s": 145}, node | {"id": "b", "ended_s": 755}],
        "interrupted": [{"row": 0, "start_s": 45, "end_s": stop_s, "nodes": ["a"]}],
        "jobs": [{"row": 0, "start_s": start_s, "end_s": end_s, "nodes": ["b"]}],
    }
    arguments = schedule, [Job(0, 200, 1, 1, 0, resumable=resumable)], rig.types, 45, 300, 10
    if fault:
        with pytest.raises(AuditError, match=fault):
            audit_schedule(*arguments)
    else:
        assert audit_schedule(*arguments) == pytest.approx((0.08 / 4, 45, 55, 1))


def test_a_resumable_row_leaves_a_large_node_and_keeps_its_progress(rig):
    jobs = [Job(0, 36000, 1, 1, 0), Job(0, 600, 31, 31, 0)]
    fixed = rig.audited(jobs, restart_s=90).summary()
    moved = rig.audited([jobs[0]._replace(resumable=1), jobs[1]], restart_s=90).summary()
    assert (fixed["moves"], moved["moves"], moved["mean_delay_s"] - fixed["mean_delay_s"]) == (0, 1, 90 / 2)
    assert fixed["cost_usd"] > 12.8 and moved["cost_usd"] < 1.2


def test_a_reclaimed_row_starts_over_unless_it_is_resumable(rig):
    jobs = [Job(0, 36000, 1, 1, 0, nodes, resumable=1) for nodes in (1, 2)] + [Job(0, 36000, 1, 1, 0)]
    result = rig.replay(jobs, Conditions(spot_lifetime_s=1200, restart_s=30), market="spot")
    assert result.summary()["unfinished"] == [2]
    schedule = result.schedule()
    schedule["interrupted"] = [each for each in schedule["interrupted"] if each["row"] == 0]
    schedule["jobs"] = schedule["jobs"][:1]
    assert len(audit_attempts(schedule, jobs[:1], 45, 30)[0]) > 20


def test_the_audit_counts_gpus_by_device(rig):
    plan = {"nodes": [{"instance_type": "g4dn.12xlarge", "jobs": list(range(5))}]}
    with pytest.raises(AuditError, match="splits a share"):
        audit_plan(plan, [Job(0, 1, 1, 1, 0.6)] * 5, rig.types)
