"""A controller that finds itself on a rented machine, whose files the test keeps."""

import asyncio
import json
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from botocore.exceptions import ClientError

from tests.simulation.harness import HOUR_S, Simulation, job, policy_of
from tests.support import eventually
from tests.support.homes import LOCAL_CONFIG, is_alive
from tests.testcloud.aws.bill import charge_usd
from tidemill.api import middleware
from tidemill.api.access import Identity
from tidemill.common.records import to_json
from tidemill.config.home import Home
from tidemill.config.rented_machine import FOLDER_VARIABLE, RentedMachine
from tidemill.controller.home import identity
from tidemill.controller.rented import machine_watch
from tidemill.core import events
from tidemill.model.errors import TidemillError
from tidemill.model.policy import Budget, Limits
from tidemill.providers.ec2.aws.errors import translate

PRICES = (0.0188, 0.005, 0.0033)
MACHINE = RentedMachine("", "cloud", "us-east-1", "vpc-1", *PRICES, 60.0, 600.0)


@pytest.fixture
def boot(home, tmp_path, monkeypatch):
    """Takes the machine's earlier runs and the start of this one, and returns its lease's file."""
    home.configure(LOCAL_CONFIG)
    home_id = identity.renew(Home(home.path), None).home_id
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    (tmp_path / "memory").mkdir()

    def boot(runs, started_at, **settings):
        (tmp_path / "machine.json").write_text(to_json(replace(MACHINE, home_id=home_id, **settings)))
        (tmp_path / "instance-id").write_text("i-1")
        (tmp_path / "runs").write_text("".join(f"{start} {end}\n" for start, end in runs))
        (tmp_path / "run").write_text(f"{started_at} {started_at}\n")
        return tmp_path / "memory/lease"

    return boot


def test_stopped_time_costs_only_the_disk_and_nothing_is_billed_twice(home, boot, monkeypatch):
    now = int(time.time())
    runs = [(now - 240 * HOUR_S, now - 230 * HOUR_S), (now - 100 * HOUR_S, now - 100 * HOUR_S + 20)]
    boot(runs, now - HOUR_S)
    changes = [change for start, end in runs for change in ((start, "running"), (end, "stopped"))]
    changes.append((now - HOUR_S, "running"))
    for _ in range(2):
        cost, owed_usd = home.client.cost(by="pool"), charge_usd(changes, time.time(), *PRICES)
        assert cost.idle_groups == {"controller:i-1": pytest.approx(owed_usd, abs=2e-5)}
        assert home.client.status().hourly_usd == pytest.approx(sum(PRICES))
        home.kill_controller()

    monkeypatch.delenv(FOLDER_VARIABLE)  # the home has moved on
    assert home.client.cost().total_usd == pytest.approx(cost.total_usd, abs=5e-5)
    assert home.client.status().hourly_usd == 0


def test_it_leaves_when_idle_but_not_while_it_is_asked_and_runs_no_job_itself(home, boot):
    lease = boot([], int(time.time()), idle_timeout_s=2)
    pid = home.client.status().pid
    with pytest.raises(TidemillError, match="off until `tidemill controller move --to here`"):
        home.client.submit("true")
    for _ in range(8):
        time.sleep(0.4)
        assert home.client.status().pid == pid
    eventually(lambda: not is_alive(pid), "the controller to leave")
    assert int(lease.read_text()) <= time.time()


@pytest.mark.parametrize(
    ("is_page", "method", "leaves_at_s"), [(True, "GET", 3600), (True, "POST", 7800), (False, "GET", 7800)]
)
def test_a_page_that_only_polls_keeps_it_on_for_an_hour_at_most(
    tmp_path, monkeypatch, is_page, method, leaves_at_s
):
    clock = SimpleNamespace(monotonic=lambda: now_s, time=time.time)
    for module in (machine_watch, middleware):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    (tmp_path / "memory").mkdir()
    now_s, context = 0, Mock(machine=MACHINE, problems={}, config=Mock(pools={}))
    context.queries.needs_controller.return_value = False
    watch = machine_watch.MachineWatch(Mock(context=context))
    requests = middleware.Middleware(Mock(), 1, Mock(), "")
    watch.bill, watch.last_request_at = Mock(), requests.last_request_at
    requests._admit = lambda *_: Identity("ada", "user", browser=is_page)
    app = requests.wrap(AsyncMock(), trusted=False)
    while not watch.tick():
        now_s += 300
        if now_s <= 7200:
            asyncio.run(app({"type": "http", "method": method, "raw_path": b"/"}, None, None))
    assert now_s == leaves_at_s


def test_a_refusal_there_names_the_command_that_updates_the_role(boot):
    refusal = ClientError({"Error": {"Code": "UnauthorizedOperation"}}, "RunInstances")
    assert "iam-policy" in str(translate(refusal, "RunInstances", "us-west-2"))
    boot([], 0)
    assert "controller upgrade" in str(translate(refusal, "RunInstances", "us-west-2"))


def test_a_boot_that_renumbers_folders_is_not_taken_for_a_restore(home):
    home.configure(LOCAL_CONFIG)
    assert home.client.submit("true").id == "1"
    home.kill_controller()
    stored = json.loads((home.path / identity.FILE_NAME).read_text())
    stored["place"]["inode"] += 1
    (home.path / identity.FILE_NAME).write_text(json.dumps(stored))
    assert home.client.submit("true").id == "2"


def test_it_is_needed_until_the_last_stopped_node_is_gone():
    sim = Simulation(policy_of(idle_timeout_s=60, keep_stopped_s=HOUR_S), ["c.small"])

    def is_needed():
        return sim.controller.core.queries.needs_controller()

    assert not is_needed()
    sim.submit(job(60))
    assert is_needed()
    sim.run(HOUR_S / 2)
    assert (sim.states(), len(sim.cloud.alive), is_needed()) == ({"succeeded": 1}, 1, True)
    sim.run(HOUR_S)
    assert (sim.cloud.alive, is_needed()) == ({}, False)


@pytest.mark.parametrize(("cap", "is_needed"), [("daily_usd", True), ("monthly_usd", False)])
def test_waiting_jobs_keep_it_on_until_midnight_but_not_until_next_month(cap, is_needed):
    sim = Simulation(policy_of(budget=Budget(Limits(**{cap: 0.01})), max_nodes=1), ["c.small"])
    sim.submit(job(900, cpus=2, array=2))
    sim.run(HOUR_S)
    assert (sim.states(), sim.cloud.alive) == ({"succeeded": 1, "queued": 1}, {})
    assert sim.controller.core.queries.needs_controller() == is_needed


def test_it_takes_its_share_of_the_hourly_budget():
    sim = Simulation(policy_of(budget=Budget(Limits(hourly_usd=0.25))), ["c.small"])
    sim.tell(events.ControllerBilled(sum(PRICES), {}))
    sim.submit(job(600, cpus=2, array=10))
    sim.run(200)
    assert len(sim.cloud.alive) == 2  # of three that fit without it


def test_its_cost_counts_against_the_monthly_budget(home, boot):
    home.configure("pools: {cloud: {provider: ec2, region: us-east-1}}\nbudget: {monthly_usd: 1}")
    boot([], int(time.time()) - 10, machine_hourly_usd=100.0)  # its first minute is owed at once
    eventually(lambda: any("monthly" in str(each) for each in home.client.status().warnings), "the warning")
