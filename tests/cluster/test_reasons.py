"""A script acts on a server's codes and never on its words, and gets on with a server that has no codes."""

import codecs
import contextlib

import pytest

from tests.cluster.test_cloud import configure
from tests.support import eventually
from tests.support.servers import TEAM_CONFIG, TeamServer
from tests.upgrades.releases import FIRST, unpack_release
from tidemill import Client
from tidemill.cluster import LaunchError, launcher, make_run
from tidemill.schema import wire

LATER_KEYS = ("options", "cpus_stated", "umask")  # of a job, which the first release refuses


@pytest.fixture(autouse=True)
def reworded(monkeypatch):
    def hold(client, name, real=Client.hold):
        view = real(client, name)
        view.job.reason = view.job.reason and codecs.encode(view.job.reason, "rot13")
        return view

    monkeypatch.setattr(Client, "hold", hold)


def stop_slowly_and_make_again(client, run):
    job = run.make_job("w")
    job.run_async("sh -c 'trap \"\" TERM HUP; touch begun; sleep 300'")
    eventually(lambda: job.tasks[0].file_exists("begun"), "the command")
    job.stop(wait=False)
    again = run.make_job("w")
    assert states(client, run)[0] == "cancelled", "it attached to the job that is being stopped"
    again.run("test -e begun")


def states(client, run):
    return [each.state for each in client.jobs(name=f"w.{run.name}")]


def test_a_job_that_is_being_stopped_is_waited_for_and_is_released_once(shared_home, runs):
    run = runs(shared_home, grace=2)
    stop_slowly_and_make_again(shared_home.client, run)
    assert states(shared_home.client, run) == ["cancelled", "running"]
    run.terminate()
    runs(shared_home, run.name).terminate()
    assert states(shared_home.client, run) == ["cancelled", "cancelled"]


def test_a_refused_launch_is_given_up_before_the_ready_timeout(cloud, home, runs, monkeypatch):
    configure(home, cloud)
    monkeypatch.setattr(launcher, "REFUSAL_TIMEOUT_S", 0.1)
    cloud.sell_out("c6a.large")
    run = runs(home, instance_type="c6a.large", availability_zone="us-east-1a", ready_timeout=60)
    with pytest.raises(LaunchError, match=codecs.encode("sold out", "rot13")) as refusal:
        run.make_job("w")
    assert "ready_timeout" not in str(refusal.value)


def test_a_released_server_is_waited_for_and_its_words_are_passed_on(make_home, tmp_path, monkeypatch):
    def without_later_keys(request, real=wire.request_to_json):
        body = real(request)
        return {**body, "spec": {k: v for k, v in body["spec"].items() if k not in LATER_KEYS}}

    monkeypatch.setattr(wire, "request_to_json", without_later_keys)
    home = make_home(TEAM_CONFIG, env=unpack_release(FIRST, tmp_path))
    with contextlib.closing(TeamServer(home)) as server:
        client = Client(url=server.url, token=server.tokens["ada"])
        with make_run("old", client=client, grace=2, cpus=3) as run:
            stop_slowly_and_make_again(client, run)
            assert states(client, run) == ["cancelled", "running"]
            with pytest.raises(LaunchError, match=codecs.encode("to come free", "rot13")):
                run.make_job("second", launch_timeout=0.3)
            assert client.job("second.old").info().reason_code is None
        assert client.jobs(state=["queued", "running"]) == []
