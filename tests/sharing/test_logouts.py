"""A host with systemd whose logind ends a user's processes at logout."""

import pytest

from tests.support import eventually

STRICT = """
printf '[Login]\\nKillUserProcesses=yes\\nUserStopDelaySec=0\\n' >/etc/systemd/logind.conf
systemctl restart systemd-logind
"""
# Many training scripts save and exit with 0 at a SIGTERM.
JOB = "trap 'exit 0' TERM; echo $TIDEMILL_ATTEMPT >/tmp/attempt; sleep 600 & wait"
LOGINS = "ls /run/systemd/sessions | grep -c ."


@pytest.mark.timeout(400)
def test_a_job_outlives_a_logout_and_runs_again_after_a_reboot(booted_lab, home):
    (host,) = booted_lab.boot("box")
    host.run(STRICT)
    home.configure({"pools": {"lab": booted_lab.ssh.pool("box", environment="none")}})

    def until_attempt(number):
        eventually(
            lambda: host.run("cat /tmp/attempt", check=False) == f"{number}\n", "the job", timeout_s=90
        )

    def log_out():
        home.cli("controller", "stop")
        eventually(lambda: host.run(LOGINS, check=False) == "0\n", "the session to be closed")

    # With no polkit, only root may let a user linger.
    assert "loginctl enable-linger ada" in home.cli("doctor", code=None).stdout
    job = home.submit("--", "sh", "-c", JOB)
    until_attempt(1)
    assert "loginctl enable-linger ada" in home.cli("status").stdout
    log_out()
    eventually(lambda: not host.run("pgrep -u ada", check=False), "logind to end the job")

    host.run("apt-get -qq update && apt-get -qq install --no-install-recommends polkitd", timeout_s=120)
    assert "linger" not in home.cli("doctor", code=None).stdout
    assert not host.run("ls /var/lib/systemd/linger", check=False), "doctor must change nothing"
    home.cli("status")
    until_attempt(2)
    assert "linger" not in home.cli("status").stdout
    sleeper = host.run("pgrep -u ada -x sleep")
    log_out()
    assert host.run("sleep 1; pgrep -u ada -x sleep") == sleeper
    assert home.until(job, "running").attempts == 2

    host.run("systemctl reboot", check=False)
    until_attempt(3)
    host.run("kill $(pgrep -u ada -x sleep)")
    history = home.until(job, "succeeded").history
    assert [each.outcome for each in history] == ["lost", "lost", "exited"]
