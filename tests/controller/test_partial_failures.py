"""The controller's shell, when a call, a command or Tidemill's own code fails half-way."""

import asyncio
import dataclasses

import pytest

from tests.controller.test_damaged_home import CLOUD, rent, stop_controller
from tests.support import eventually
from tidemill.config.home import Home
from tidemill.controller.agents import node_links
from tidemill.controller.down import teardown
from tidemill.controller.down.down_progress import DownProgress
from tidemill.controller.runtime import Controller
from tidemill.core import recovery
from tidemill.model.spec import Caller, JobRequest, JobSpec


def raising(error):
    def call(*_):
        raise error

    return call


def test_a_launch_that_failed_before_it_was_sent_is_dropped_with_its_job(cloud, make_home):
    cloud.sell_only("c6a.large")
    cloud.fail("CreateSecurityGroup", "InternalError", times=1000, status=500)
    home = make_home(CLOUD)
    job_id = home.submit("--", "true")
    eventually(lambda: "InternalError" in home.json("show", job_id)["reason"], "the reason")
    home.cli("cancel", job_id)
    eventually(lambda: not home.client.nodes(), "the launch's end", timeout_s=15)
    assert cloud.launched() == []


def test_narrower_ssh_cidrs_hold_at_once(cloud, make_home):
    def config(cidr):
        return {"pools": {"cloud": {**CLOUD["pools"]["cloud"], "ssh_cidrs": [cidr]}}}

    def admitted():
        groups = cloud.client().describe_security_groups()["SecurityGroups"]
        return [x["CidrIp"] for group in groups for rule in group["IpPermissions"] for x in rule["IpRanges"]]

    home = rent(cloud, make_home, config("203.0.113.0/24"))
    home.configure(config("203.0.113.7/32"))
    eventually(lambda: admitted() == ["203.0.113.7/32"], "the new rule", timeout_s=10)


def test_an_interrupted_down_has_cancelled_the_jobs_already(cloud, make_home, monkeypatch):
    home = rent(cloud, make_home)
    stop_controller(home)
    monkeypatch.setattr(teardown.Teardown, "sweep", raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        teardown.tear_down(Home(home.path), None, (), DownProgress())
    assert home.json("show", "1")["state"] == "cancelled"


def test_down_ends_the_machines_although_the_state_trips_a_bug(cloud, make_home, monkeypatch):
    home = rent(cloud, make_home)
    stop_controller(home)
    monkeypatch.setattr(recovery, "restore", raising(KeyError("node-1")))
    assert len(teardown.tear_down(Home(home.path), None, (), DownProgress()).terminated) == 1
    assert cloud.instances() == []


def test_a_job_whose_start_trips_a_bug_fails_instead_of_running_for_ever(home, monkeypatch):
    async def run():
        running = asyncio.create_task(controller.run())
        request = JobRequest(JobSpec(("true",)))
        try:
            (job_id,) = (await controller.service.submit(Caller("ada"), [request], "")).ids
            return await controller.service.wait(job_id, 30)
        finally:
            await controller.down()
            await running

    monkeypatch.setattr(node_links.StartMessages, "make", raising(ValueError("a bug")))
    controller = Controller.open(Home(home.path))
    try:
        view = dataclasses.asdict(asyncio.run(run()))
    finally:
        controller.close()
    assert (view["state"], view["exit_code"]) == ("failed", 125)


def test_down_forgets_a_cleared_site_that_has_left_the_config(cloud, make_home):
    home = rent(cloud, make_home)
    stop_controller(home)
    home.configure({"pools": {"here": {"provider": "local"}}})
    assert len(teardown.tear_down(Home(home.path), None, (), DownProgress()).terminated) == 1
    cloud.fail("DescribeInstances", "AuthFailure", times=1000, status=401)
    assert teardown.tear_down(Home(home.path), None, (), DownProgress()).unconfirmed == []
