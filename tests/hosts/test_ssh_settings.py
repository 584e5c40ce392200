"""The user's own ssh config applies, as do the login's shell and scripts."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import eventually, require
from tidemill.links.openssh import remote_script
from tidemill.model.logins import SshLogin

NOISE = "echo 'Welcome to the lab'; printf 'no newline \\377'; echo 'quota: 93%' >&2"


@pytest.fixture
def sockets():
    """A folder whose path is short enough for them."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_banners_other_shells_and_settings_for_people_do_not_disturb_a_job(lab, home):
    tcsh = shutil.which("tcsh")
    require(tcsh, "needs tcsh")
    noisy = lab.add_host(
        "noisy",
        sshd="Banner /etc/banner",
        RequestTTY="force",
        RemoteCommand="tmux new -A",
        LocalForward="1 localhost:8888",
        ExitOnForwardFailure="yes",
        LogLevel="DEBUG3",
    )
    noisy.write("/etc/banner", "Permission denied (publickey) to all who may not enter\n")
    (noisy.home / ".bashrc").write_text(f"{NOISE}; export PYTHONHOME=/opt/some-other-python\n")
    (noisy.home / ".bash_profile").write_text(f"{NOISE}; export FROM_LOGIN=bash\n")
    csh = lab.add_host("csh", shell="/bin/tcsh")
    csh.write("/usr/bin/tcsh", Path(tcsh).read_bytes(), 0o755)
    (csh.home / ".cshrc").write_text("echo Welcome; set noclobber\n")
    (csh.home / ".login").write_text("setenv FROM_LOGIN tcsh\n")
    home.configure(lab.config(directory="my files/it's `here`!"))

    job = home.client.submit("echo $FROM_LOGIN; echo kept >out-$FROM_LOGIN", nodes=2).wait(60)
    assert sorted(job.logs(rank=rank) for rank in (0, 1)) == ["bash\n", "tcsh\n"], job.info()
    assert len(list((csh.home / "my files/it's `here`!").rglob("agent.lock"))) == 1
    assert home.json("doctor")["ok"]


def test_a_python_that_is_not_on_the_path_is_found_or_named(lab, home):
    move = "mkdir -p {0}; mv /usr/bin/python3.11 {0}/python3; rm /usr/bin/python3"
    lab.add_host("conda", at_boot=move.format("/home/ada/miniconda3/bin"))
    named = lab.add_host("named", at_boot=move.format("/opt/python"))
    pools = {"a": lab.pool("conda"), "b": lab.pool(named, python="/opt/python/python3")}
    home.configure({"pools": pools})
    for pool, folder in (("a", "/home/ada/miniconda3/bin"), ("b", "/opt/python")):
        result = home.cli("run", "--pool", pool, "--environment", "none", "readlink -f $(command -v python)")
        assert result.stdout == f"{folder}/python3\n"


@pytest.mark.parametrize("checking", ["ask", "no"])
def test_a_changed_host_key_is_refused_whatever_the_config_allows(lab, home, checking):
    host = lab.add_host("box", StrictHostKeyChecking=checking)
    home.configure(lab.config())
    home.cli("run", "true")
    host.change_host_key()
    job = home.client.submit("true")
    eventually(lambda: "host key of" in (job.info().reason or ""), lambda: job.info())
    assert "has changed, so Tidemill refuses it" in home.cli("doctor", code=1).stdout
    assert (job.state, host.logins()) == ("queued", 0)


def test_the_agent_of_the_latest_command_is_used(lab, home, sockets):
    lab.add_host("box", IdentityFile=os.devnull, IdentityAgent="SSH_AUTH_SOCK")
    home.configure(lab.config())
    assert "ssh-add" in home.cli("run", "true", code=2, env={"SSH_AUTH_SOCK": None}).stderr
    env = {"SSH_AUTH_SOCK": str(sockets / "agent")}
    with running("ssh-agent", "-D", "-a", sockets / "agent"):
        eventually((sockets / "agent").exists)
        subprocess.run(["ssh-add", "-q", lab.ssh.key], env={**os.environ, **env}, check=True)
        home.cli("run", "true", env=env)


def test_a_shared_connection_serves_where_no_new_login_would_and_is_left_open(lab, home, sockets):
    host = lab.add_host("box", ControlMaster="auto", ControlPath=sockets / "%n")
    with running(*lab.ssh.command("box", "-N")) as master:
        eventually((sockets / "box").exists)
        host.write("/etc/ssh/keys", "")  # as when each login takes a code
        home.configure(lab.config())
        home.cli("run", "true")
        home.cli("down", "--yes")
        assert (host.logins(), master.poll()) == (1, None)


def test_it_becomes_the_master_only_of_a_connection_that_outlives_it(lab, home, sockets):
    shared = {"ControlMaster": "auto", "ControlPath": sockets / "%n"}
    lab.add_host("brief", **shared)
    lasting = lab.add_host("lasting", ControlPersist="60", ProxyJump="brief", **shared)
    home.configure(lab.config("lasting"))
    home.cli("run", "true")
    home.cli("down", "--yes")
    subprocess.run(lab.ssh.command("lasting", "true"), check=True, stdin=subprocess.DEVNULL)
    assert lasting.logins() == 1
    lab.add_host("alone", **shared)
    home.configure(lab.config("alone"))
    home.cli("run", "true")
    assert not (sockets / "alone").exists()


def test_nothing_asks_for_a_password_not_even_for_a_jump_host(lab, home, tmp_path):
    asker = tmp_path / "askpass"
    asker.write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\n")
    asker.chmod(0o755)
    lab.add_host("gate", sshd="PasswordAuthentication yes", IdentityFile=os.devnull)
    lab.add_host("box", ProxyJump="gate")
    home.configure(lab.config("box"))
    env = {"SSH_ASKPASS": asker, "SSH_ASKPASS_REQUIRE": "force", "DISPLAY": ":0"}
    assert "cannot type a password" in home.cli("doctor", code=1, env=env).stdout
    assert not (tmp_path / "asked").exists()


def test_a_shared_connection_that_has_lost_its_network_is_passed_over(lab, sockets, monkeypatch):
    host = lab.add_host("box", ControlMaster="auto", ControlPath=sockets / "%n")
    monkeypatch.setattr(remote_script, "LOGIN_TIMEOUT_S", 3)
    with running(*lab.ssh.command("box", "-N")):
        eventually((sockets / "box").exists)
        host.stall_connections()
        login = SshLogin("box", config_file=str(lab.ssh.config))
        assert remote_script.run_script(login, 'reply name "$(hostname)"', 30) == ("name", "box")


def test_a_running_job_is_reached_by_an_ssh_config_that_has_moved(lab, home, tmp_path):
    host = lab.add_host("box")
    old = shutil.copy(lab.ssh.config, tmp_path / "old")
    home.configure(lab.config(ssh_config=str(old)))
    job = home.client.submit("echo begun; until [ -e ~/go ]; do sleep 0.05; done")
    eventually(job.logs)
    home.configure(lab.config())
    old.unlink()
    host.drop_connections()
    (host.home / "go").touch()
    assert (job.wait(30).state, job.info().attempts) == ("succeeded", 1)
