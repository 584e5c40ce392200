import json
from xml.etree import ElementTree

import pytest

from benchmarks.cost.audit import audit_schedule
from benchmarks.cost.data import Job, write_jobs
from tests.sim.rig import JOBS
from tidemill.cli.commands.planning import plan, simulate
from tidemill.model.errors import InputError


def test_simulate_prints_what_its_schedule_adds_up_to(run, rig):
    summary = json.loads(run(simulate, "jobs.csv", "--boot", "1m", "--json", "--schedule", "out.json"))
    audit = audit_schedule(json.loads((rig.folder / "out.json").read_text()), JOBS, rig.types, 60, 300)
    assert (summary["cost_usd"], summary["mean_wait_s"]) == pytest.approx(audit[:2])
    assert (summary["finished"], summary["unplaced"]) == (3, [])
    assert "3 jobs" in run(simulate, "jobs.csv")


def test_configs_and_idle_timeouts_are_compared_and_drawn(run, rig):
    rig.config("<spot> & co.yaml", market="spot")
    args = ["jobs.csv", "--config", "config.yaml", "--config", "<spot> & co.yaml", "--idle-timeout", "1m,1h"]
    brief, patient, spot, _ = json.loads(run(simulate, *args, "--json", "--plot", "out.svg"))
    assert spot["cost_usd"] < brief["cost_usd"] < patient["cost_usd"]
    assert patient["mean_wait_s"] < brief["mean_wait_s"]
    chart = ElementTree.parse(rig.folder / "out.svg").getroot()
    assert len(chart.findall("{*}polyline")) == 3 * 4
    assert "<spot> & co.yaml, idle 1h" in "".join(chart.itertext())
    assert len(run(simulate, *args).splitlines()) == 1 + 4


def test_plan_takes_every_row_as_waiting_now(run, rig):
    write_jobs(rig.folder / "jobs.csv", [*JOBS, Job(0, 1, 999, 1, 0)])
    answer = json.loads(run(plan, "--trace", "jobs.csv", "--json"))
    assert sorted(row for node in answer["nodes"] for row in node["jobs"]) == [0, 1, 1, 2]
    assert answer["hourly_usd"] == pytest.approx(0.75 + 2 * 0.08)
    assert (answer["unplaced"], answer["planning_s"] > 0) == ([3], True)
    assert "1 job left out (3)" in run(plan, "--trace", "jobs.csv")


def test_plan_starts_no_controller(run, rig):
    assert json.loads(run(plan, "--json"))["nodes"] == []
    assert not (rig.folder / "state.db").exists()


def test_plan_reads_the_queue_of_a_running_controller(make_home, rig):
    home = make_home("pools:\n  here: {provider: local, cpus: 2, memory: 4GiB, max_nodes: 1}\n")
    home.client.submit(["sleep", "60"], cpus=2, no_workdir=True)
    home.until(1, "running")
    waiting = home.client.submit(["true"], cpus=2, no_workdir=True)
    (node,) = home.json("plan", "--config", rig.config())["nodes"]
    assert (node["instance_type"], node["jobs"]) == ("c6a.large", [waiting.id])
    narrowed = home.client.submit(["true"], cpus=2, pool="here", no_workdir=True)
    assert home.json("plan", "--config", rig.config())["unplaced"] == [narrowed.id]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--boot", "soon"], "--boot"),
        (["--boot", "1h"], "boot_timeout"),
        (["--spot-lifetime", "0s"], "--spot-lifetime"),
        (["--schedule", "jobs.csv"], "overwrite"),
        (["--schedule", "missing/out.json"], "folder that exists"),
        (["--schedule", "out.json", "--idle-timeout", "1m,2m"], "one replay"),
        (["--plot", "out.png"], "SVG"),
        (["--config", "missing.yaml"], "missing.yaml"),
    ],
)
def test_a_mistake_in_the_arguments_is_named(run, args, words):
    with pytest.raises(InputError, match=words):
        run(simulate, "jobs.csv", *args)
