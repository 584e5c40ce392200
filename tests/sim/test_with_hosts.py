"""`plan` and `simulate` with a pool of hosts before the cloud."""

import json

import pytest

from benchmarks.cost.data import Job, write_jobs
from tests.sim.rig import rows_of
from tidemill.cli.commands.planning import plan, simulate
from tidemill.model.errors import InputError

BOX = {"host": "box", "cpus": 8, "memory": "32GiB"}
DGX = {"host": "dgx", "cpus": 16, "memory": "64GiB", "gpus": [2, 3]}
HOUR_JOB = Job(0, 3600, 8, 8, 0)


@pytest.fixture
def lab_of(rig):
    """No name leads anywhere."""
    (rig.folder / "ssh_config").write_text("Host *\n  ProxyCommand false\n")
    return lambda *hosts, **more: {
        "lab": {"provider": "ssh", "hosts": hosts, "ssh_config": "ssh_config", **more}
    }


def places(result):
    schedule = result.schedule()
    names = {node["id"]: node["host"] or node["pool"] for node in schedule["nodes"]}
    return [sorted(names[each] for each in job["nodes"]) for job in schedule["jobs"]]


def test_hosts_are_filled_at_once_and_only_the_rest_is_paid_for(rig, lab_of):
    result = rig.replay([HOUR_JOB] * 4, pools=lab_of(BOX, DGX))
    assert places(result) == [["box"], ["dgx"], ["dgx"], ["cloud"]]
    assert [job["start_s"] for job in result.schedule()["jobs"]][:3] == [0, 0, 0]
    summary, alone = result.summary(), rig.replay([HOUR_JOB]).summary()
    assert summary["finished_by_pool"] == {"lab": 3, "cloud": 1}
    assert summary["cost_usd"] == pytest.approx(alone["cost_usd"], rel=0.001)
    assert (summary["launches"], summary["peak_nodes"], list(summary["cost_by_type_usd"])) == (
        1,
        1,
        ["c6a.2xlarge"],
    )


@pytest.mark.parametrize(("wait", "place", "start_s"), [("10m", "cloud", 645), ("2h", "box", 3600)])
def test_a_job_waits_for_the_hosts_as_long_as_the_pool_says(rig, lab_of, wait, place, start_s):
    result = rig.replay([HOUR_JOB] * 2, pools=lab_of(BOX, overflow_after=wait))
    assert places(result)[1] == [place]
    assert result.schedule()["jobs"][1]["start_s"] == pytest.approx(start_s, abs=2)


def test_what_the_hosts_could_never_hold_is_rented_at_once(rig, lab_of):
    jobs = [Job(0, 60, 12, 1, 0, 2), Job(0, 60, 1, 1, 0, 3), Job(0, 60, 1, 1, 4), Job(0, 60, 8, 1, 0, 2)]
    result = rig.replay(jobs, pools=lab_of(BOX, DGX, overflow_after="1h"))
    assert places(result) == [["cloud"] * 2, ["cloud"] * 3, ["cloud"], ["box", "dgx"]]
    assert result.summary()["p95_wait_s"] < 60


def test_a_gang_that_too_few_hosts_could_hold_is_too_large(rig, lab_of):
    scenario = rig.scenario(pools=lab_of(BOX, DGX), max_nodes=0)
    assert scenario.submissions(rows_of([Job(0, 60, 12, 1, 0, 2), Job(0, 60, 12, 1, 0)]))[1] == [0]


def test_a_plan_fills_the_hosts_and_rents_for_the_rest(rig, run, lab_of):
    rig.config(pools=lab_of(BOX, DGX, overflow_after="10m"))
    write_jobs(rig.folder / "jobs.csv", [HOUR_JOB] * 4)
    report = json.loads(run(plan, "--trace", "jobs.csv", "--json"))
    assert [(node["host"], node["jobs"]) for node in report["nodes"]] == [
        ("box", [0]),
        ("dgx", [1, 2]),
        (None, [3]),
    ]
    assert (report["hourly_usd"], report["unplaced"]) == (0.32, [])
    text = run(plan, "--trace", "jobs.csv")
    assert "$0.32 an hour for 1 node" in text and "first wait 10m00s" in text
    write_jobs(rig.folder / "jobs.csv", [HOUR_JOB])
    assert run(plan, "--trace", "jobs.csv").endswith("Nothing would be rented.\n")


def test_one_more_box_saves_what_a_config_with_that_box_does(rig, run, lab_of):
    rig.config(pools=lab_of(BOX))
    rig.config("more.yaml", pools=lab_of(BOX, BOX | {"host": "new"}))
    write_jobs(rig.folder / "jobs.csv", [HOUR_JOB] * 3)
    now, one, two = json.loads(run(simulate, "jobs.csv", "--add-host", "box", "--add-host", "box", "--json"))
    _, by_file = json.loads(
        run(simulate, "jobs.csv", "--config", "config.yaml", "--config", "more.yaml", "--json")
    )
    assert 0 < one["saves_usd"] == by_file["saves_usd"] < two["saves_usd"]
    assert two["saves_usd"] == pytest.approx(now["cost_usd"] + now["extras_usd"]) and two["cost_usd"] == 0
    assert f"${one['saves_usd']:.2f}" in run(simulate, "jobs.csv", "--add-host", "box").splitlines()[2]
    with pytest.raises(InputError, match=r"no host 'bax' to copy\. It has: box"):
        run(simulate, "jobs.csv", "--add-host", "bax")


def test_no_saving_is_given_for_a_replay_that_did_other_work(rig, run, lab_of):
    rig.config("less.yaml", pools=lab_of(BOX), max_nodes=0)
    replays = json.loads(
        run(simulate, "jobs.csv", "--config", "config.yaml", "--config", "less.yaml", "--json")
    )
    assert replays[1]["unplaced"] and replays[1]["saves_usd"] is None


def test_a_host_of_unknown_size_is_not_guessed_at(rig, run, lab_of):
    rig.config(pools=lab_of(BOX, "far"))
    with pytest.raises(InputError, match=r"size of far is not known.*\{host: far, cpus: "):
        run(simulate, "jobs.csv")
