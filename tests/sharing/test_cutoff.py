"""The agent ends its attempts when it is cut off for `lost_after`, and only then."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import time

import pytest

from tests.support import eventually
from tests.support.nodes import is_running
from tidemill.common.attempt_key import AttemptKey
from tidemill.protocol import wire
from tidemill.protocol.channel import connect_to_agent
from tidemill.protocol.framing import encode
from tidemill.protocol.messages import Stop

LOST_AFTER_S = 1.6
QUICK = "from tidemill.protocol import silence; silence.GRACE_S, silence.WATCHDOG_DELAY_S = 0.5, 0.1"
# It would pass for a success, were its shell to outlive its child.
JOB = "trap 'exit 0' TERM; setsid sleep 600 & echo $!; wait; exit 0"


def start_job(host):
    key = host.start(JOB)
    return key, int(host.first_line(key))


def watchdogs(host):
    listing = subprocess.run(["pgrep", "-P", str(host.agent_pid), "-f", "watchdog"], capture_output=True)
    return [int(pid) for pid in listing.stdout.split()]


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_jobs_end_only_where_it_is_set_and_only_after_that_long(new_host):
    hosts = {
        name: new_host(name, "", QUICK, lost_after_s=LOST_AFTER_S) for name in ("cut", "heard", "lifted")
    }
    hosts["unset"] = new_host("unset", "", QUICK)
    jobs = {name: start_job(host) for name, host in hosts.items()}
    hosts["lifted"].settings = dataclasses.replace(hosts["lifted"].settings, lost_after_s=None)
    assert hosts["lifted"].connect().lost_after_s is None
    eventually(lambda: not watchdogs(hosts["lifted"]), "its watchdog to end")
    for name in ("lifted", "unset", "cut"):
        hosts[name].disconnect()
    cut_at = time.monotonic()
    eventually(lambda: not is_running(jobs["cut"][1]), "the job to end")
    assert time.monotonic() - cut_at > LOST_AFTER_S - 0.2
    time.sleep(0.7)
    assert [name for name, (_, pid) in jobs.items() if is_running(pid)] == ["heard", "lifted", "unset"]
    assert hosts["cut"].connect().lost_after_s == LOST_AFTER_S
    ended = hosts["cut"].ending(jobs["cut"][0])
    assert ended.outcome == "lost" and "lost_after" in ended.detail
    assert hosts["cut"].run("true").exit_code == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_jobs_end_though_their_agent_is_dead_or_hangs(new_host, number):
    host = new_host(alteration=QUICK, lost_after_s=LOST_AFTER_S)
    key, pid = start_job(host)
    (first,) = watchdogs(host)
    os.kill(first, signal.SIGKILL)
    eventually(lambda: set(watchdogs(host)) - {first}, "another watchdog")
    host.start("true")
    host.hear("ended")
    host.disconnect()
    os.kill(host.agent_pid, number)
    try:
        eventually(lambda: not is_running(pid), "the job to end")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(host.agent_pid, signal.SIGCONT)
    host.connect()
    assert host.ending(key).outcome == "lost"


def test_the_kernel_ends_a_job_whose_agent_and_watchdog_are_both_killed(new_host):
    host = new_host(lost_after_s=3600.0)
    pid = int(host.first_line(host.start("trap '' TERM HUP IO; sleep 600 & echo $!; wait")))
    host.disconnect()
    (watchdog,) = watchdogs(host)
    os.kill(watchdog, signal.SIGSTOP)
    os.kill(host.agent_pid, signal.SIGKILL)
    os.kill(watchdog, signal.SIGKILL)
    eventually(lambda: not is_running(pid), "the job to end", timeout_s=5)


def test_a_paused_machine_ends_its_jobs_once_its_date_is_set_and_then_takes_new_ones(new_host, tmp_path):
    jumps = f"time.time = lambda now=time.time: now() + 7200 * os.path.exists('{tmp_path}/resumed')"
    host = new_host(alteration=f"import os, time; {jumps}", lost_after_s=3600.0)
    key, _ = start_job(host)
    (tmp_path / "resumed").touch()
    assert "lost_after" in host.ending(key).detail
    assert [host.run("true").outcome for _ in range(2)] == ["lost", "exited"]


def test_a_job_that_was_given_up_is_dead_before_its_rerun_begins(new_host):
    host = new_host()
    first, second = AttemptKey("7", 1, 0), AttemptKey("7", 2, 0)
    pid = host.first_line(host.start("trap '' TERM; echo $$; exec sleep 600", key=first, grace_s=600))
    host.send(Stop(first, is_given_up=True))
    assert host.printed(f"kill -0 {pid} || echo alone", key=second) == "alone\n"


def test_a_host_that_wakes_too_late_ends_its_jobs_though_its_controller_is_there(new_host):
    host = new_host(alteration=QUICK, lost_after_s=LOST_AFTER_S)
    key, pid = start_job(host)
    with stopped(*watchdogs(host)), stopped(host.agent_pid):
        time.sleep(LOST_AFTER_S * 1.25 + 0.1)
        assert is_running(pid)
        os.kill(host.agent_pid, signal.SIGCONT)
        assert host.ending(key).outcome == "lost"


def test_a_controller_that_is_heard_and_hears_nothing_keeps_no_job_alive(new_host):
    host = new_host(alteration=QUICK, lost_after_s=LOST_AFTER_S)
    _, pid = start_job(host)
    host.disconnect()
    late_settings = dataclasses.replace(host.settings, lost_after_s=3600.0)
    with connect_to_agent(host.directory) as deaf:
        deaf.sendall(encode(wire.Open(wire.CONTROL)) + encode(late_settings))
        eventually(lambda: deaf.sendall(encode(wire.Ping())) or not is_running(pid), "the job to end")
