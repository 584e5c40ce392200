"""`tidemill serve` as a process, and the commands that reach it from another machine."""

import json
import signal
import socket
import stat
import subprocess
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner

from tests.support import eventually
from tests.support.homes import LOCAL_CONFIG
from tidemill.cli.commands import server as commands
from tidemill.client.local_controller.starting import is_running
from tidemill.providers.ec2.instances import own_instance
from tidemill.schema.views import DownReport

LARGE_BYTES = 30_000_000  # more than the sockets' buffers hold


def test_it_replaces_a_stale_socket_keeps_a_second_out_and_cleans_up(home):
    home.configure(LOCAL_CONFIG)
    path = home.path / "controller.sock"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    first = home.start("serve")
    eventually(lambda: is_running(home.client.connection.home), "the socket")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert f"kill {first.pid}" in home.cli("serve", code=3).stderr
    assert home.client.status().pid == first.pid
    first.send_signal(signal.SIGINT)
    assert (first.wait(10), path.exists()) == (0, False)


def test_stopping_cuts_streams_and_leaves_jobs_running(make_server, tmp_path):
    server = make_server()
    job = server.submit(f"echo up; until test -e {tmp_path}/go; do sleep 0.1; done; echo done")
    with server.http("vi").stream("GET", f"/jobs/{job}/logs/stdout?follow=true") as log:
        lines = log.iter_lines()
        assert next(lines) == "up"
        server.process.terminate()
        with pytest.raises(httpx.TransportError):
            next(lines)
    assert server.process.wait(10) == 0
    assert "Traceback" not in server.home.log()
    (tmp_path / "go").touch()
    server.start(server.port)
    assert server.http("vi").get(f"/jobs/{job}/logs/stdout?follow=true&offset=3").text == "done\n"
    assert server.http("vi").get(f"/jobs/{job}/wait").json()["attempts"] == 1


def test_until_idle_finishes_the_queue_and_a_download_and_leaves_nothing(make_server):
    server = make_server("--until-idle")
    first = server.submit(f"head -c {LARGE_BYTES} /dev/zero > large")
    server.finish(["true"], after=[first])
    (file,) = server.http("vi").get(f"/jobs/{first}/files").json()["files"]
    with server.http("vi").stream("GET", f"/blobs/{file['digest']}") as download:
        eventually(lambda: not server.http("vi").get("/nodes").json(), "the node to be returned")
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(0.5)
        assert len(download.read()) == LARGE_BYTES
    assert server.process.wait(30) == 0
    assert "every machine is gone" in server.home.log()
    eventually(lambda: not server.home.processes(), "the agent to end")


@pytest.mark.parametrize(
    ("report", "code", "ended"),
    [(DownReport(), 0, ["i-1"]), (DownReport(unconfirmed=["i-2 is still listed"]), 1, []), (None, 0, [])],
)
def test_the_host_ends_only_once_all_else_is_confirmed_gone(home, monkeypatch, report, code, ended):
    terminated = []
    monkeypatch.setattr(own_instance, "check_can_terminate_own_instance", lambda: None)
    monkeypatch.setattr(
        own_instance,
        "terminate_own_instance",
        lambda: terminated.append("i-1") or SimpleNamespace(instance_id="i-1"),
    )
    monkeypatch.setattr(commands, "_run_controller", lambda *_: report)
    result = CliRunner().invoke(commands.serve, ["--until-idle", "--terminate-host"])
    assert (result.exit_code, terminated) == (code, ended)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--insecure"], "need --listen"),
        (["--terminate-host"], "needs --until-idle"),
        (["--until-idle", "--terminate-host"], "which EC2 instance"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(home, flags, words):
    assert words in home.cli("serve", *flags, code=2).stderr
    assert not (home.path / "state.db").exists()


def test_a_port_that_is_taken_is_explained(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = home.cli("serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}", code=2)
    assert "already in use" in result.stderr


def test_tokens_are_managed_without_starting_a_controller(home):
    secret = home.cli("token", "create", "ada", "--role", "viewer").stdout.strip()
    listing = home.cli("token", "list", "--json").stdout
    assert [(row["name"], row["role"]) for row in json.loads(listing)] == [("ada", "viewer")]
    assert secret not in listing
    home.cli("token", "revoke", "ada")
    assert "no token named" in home.cli("token", "revoke", "ada", code=2).stderr
    assert not (home.path / "state.db").exists()


def test_a_job_runs_from_another_machine_over_tls(make_server):
    server = make_server(tls=True)
    home, env = server.home, server.env("ada")
    home.write("in.txt", "tide")
    assert home.cli("run", "--", "tee out.txt < in.txt; exit 4", env=env, code=4).stdout == "tide"
    assert (home.work / "out.txt").read_text() == "tide"
    link = home.cli("dashboard", "--no-browser", env=env).stdout.strip()
    assert "secure" in server.http().get(link).headers["set-cookie"].lower().split("; ")
    assert "not trusted" in home.cli("status", env={**env, "TIDEMILL_CA_FILE": None}, code=1).stderr
    assert "admin" in home.cli("down", "--yes", env=env, code=1).stderr
    home.cli("down", "--yes", env=server.env("root-admin"))
    assert server.process.wait(10) == 0
    assert not (env["TIDEMILL_HOME"] / "state.db").exists()


def test_a_local_pool_takes_no_job_from_a_token_by_default(make_server):
    server = make_server(config=LOCAL_CONFIG)
    response = server.http("root-admin").post("/jobs", json={"command": "true"})
    assert response.is_client_error and "allow_remote" in response.text
