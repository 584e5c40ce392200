"""Each thing that can be wrong with a host gets one clear message, and the other hosts go on working."""

import contextlib
import os
import re
import socket

import pytest

from tests.support import eventually
from tests.support.homes import TempHome
from tests.testhosts.client import make_key
from tests.testhosts.fixtures import new_lab
from tests.testhosts.light import SIZE

OLD_PYTHON = '#!/bin/sh\n[ "$1" = -V ] && echo Python 3.6.9 && exit\nexit 1\n'
NO_PYTHON = "rm /usr/bin/python3*"
# By host: the cause, and then the cure.
MESSAGES = {
    "unknown": r"the host name .* is unknown.*Check its spelling",
    "off": r"it cannot be reached \(.*Connection refused\)\. Check that it is on",
    "behind-off": r"it cannot be reached \(.*Connection refused\)",
    "silent": r"it cannot be reached \(.*timed out",
    "wrong-key": r"the key was refused for ada@.*install your key",
    "password": r"the login as ada@.* was refused.*cannot type a password.*ControlMaster",
    "new": r"its host key, .* is not in known_hosts yet\. Run `ssh -F \S+ new` once",
    "no-python": r"it has no Python 3\.9 or later\. Install one",
    "old-python": r"it has no Python 3\.9 or later \(only Python 3\.6\.9\)\. Install one",
    "full": r"it cannot write in /home/ada/.tidemill-agents: No space left on device\. Free some space",
    "read-only": r"it cannot write in /home/ada/.tidemill-agents: Read-only file system\. Set the pool",
    "no-login": r"its login ended .*\(This account is currently not available\)\. Check that",
    "few-gpus": r"its `gpus` asks for GPU 3, and nvidia-smi finds 1, numbered from 0\. Mend",
    "no-driver": r"its `gpus` cannot be found, as nvidia-smi fails \(Driver/library version mismatch\)",
}


@pytest.fixture(scope="module")
def bad_lab(tmp_path_factory):
    with new_lab(tmp_path_factory) as lab, socket.create_server(("127.0.0.1", 0)) as silent:
        other_key = tmp_path_factory.mktemp("key") / "key"
        make_key(other_key)
        lab.add_host("good")
        # A name with an empty label is refused without asking any server.
        lab.ssh.configure("unknown", HostName="no..such")
        lab.add_host("off").power_off()
        lab.add_host("behind-off", ProxyJump="off")
        lab.ssh.configure("silent", HostName="127.0.0.1", Port=silent.getsockname()[1], ConnectTimeout=1)
        lab.add_host("wrong-key", IdentityFile=other_key)
        lab.add_host("password", IdentityFile=other_key, sshd="PasswordAuthentication yes")
        lab.add_host("new", HostKeyAlias="never-seen")
        lab.add_host("no-python", at_boot=NO_PYTHON)
        lab.add_host("old-python", at_boot=NO_PYTHON).write("/usr/bin/python3", OLD_PYTHON, 0o755)
        lab.add_host("full", at_boot="mount -t tmpfs -o size=4k tmpfs /home/ada; echo >/home/ada/filler")
        lab.add_host("read-only", at_boot="mount -t tmpfs -o ro tmpfs /home/ada")
        lab.add_host("no-login", shell="/usr/sbin/nologin")
        lab.add_host("few-gpus", gpus=[("Tesla T4", 15360)])
        broken = "#!/bin/sh\necho Driver/library version mismatch; exit 18\n"
        lab.add_host("no-driver").write("/usr/bin/nvidia-smi", broken, 0o755)
        yield lab


@pytest.fixture(scope="module")
def module_home(bad_lab, tmp_path_factory):
    gpus = {"few-gpus": [0, 3], "no-driver": 1}
    hosts = [{"host": name, **SIZE, "gpus": gpus.get(name)} for name in [*MESSAGES, "good"]]
    with contextlib.closing(TempHome(tmp_path_factory.mktemp("h"), bad_lab.config(*hosts))) as home:
        yield home


def test_doctor_names_each_cause_and_cure_once_and_makes_nothing(shared_home, bad_lab):
    report = shared_home.json("doctor", code=1)
    errors = [(each["check"], each["message"]) for each in report["findings"] if each["status"] == "error"]
    assert [host for host, _ in errors] == list(MESSAGES)
    for host, message in errors:
        assert re.match(MESSAGES[host], message), host
        assert message.isprintable()
    assert [each["check"] for each in report["findings"] if each["status"] == "ok"] == ["good"]
    assert not list(bad_lab.hosts["good"].home.iterdir())


def test_the_good_host_takes_every_job_and_the_rest_are_named(shared_home):
    client = shared_home.client
    sweep = client.submit("hostname", array=6).wait(60)
    assert sweep.state == "succeeded"
    assert {client.job(f"{sweep.id}.{member}").logs() for member in range(6)} == {"good\n"}
    refusal = shared_home.cli("run", "--nodes", "2", "true", code=2).stderr
    assert "only 1 of its hosts" in refusal
    assert "host off: it cannot be reached" in refusal
    (pool,) = client.status().pools
    assert re.match(f"host unknown: {MESSAGES['unknown']}.*; 9 more cannot be used", pool.problem)
    events = [event["text"] for event in client.connection.get("/events")]
    assert [sum(f"host {host}:" in text for text in events) for host in MESSAGES] == [1] * len(MESSAGES)


def test_a_job_is_refused_while_no_host_works_and_taken_as_soon_as_one_is_mended(lab, home):
    host = lab.add_host("box")
    host.write("/etc/ssh/keys", "")
    home.configure(lab.config())
    assert "host box: the key was refused" in home.cli("run", "true", code=2).stderr
    host.write("/etc/ssh/keys", lab.ssh.public_key)
    home.cli("run", "true")


def test_a_slow_first_login_holds_up_only_the_jobs_that_need_its_host(lab, home):
    slow, refusing = lab.add_host("slow"), lab.add_host("refusing")
    (slow.home / ".bashrc").write_text("until [ -e ~/go ]; do sleep 0.05; done\n")
    refusing.write("/etc/ssh/keys", "")
    home.configure(lab.config(slow, refusing, lab.add_host("quick")))
    home.cli("status")
    gang = home.start("run", "--nodes", "2", "hostname")
    assert home.cli("run", "hostname").stdout == "quick\n"
    assert (gang.poll(), refusing.run("cat /var/log/sshd.log").count("authenticating user")) == (None, 1)
    (slow.home / "go").touch()
    assert gang.wait(60) == 0


def test_launch_tries_each_host_that_passed_the_checks_and_leaves_nothing(lab, home):
    hosts = lab.add_host("good"), lab.add_host("unlicensed")
    lab.add_host("off").power_off()
    setup = '[ "$(hostname)" = good ] || { echo no licence; exit 1; }'
    home.configure(lab.config(setup=setup, ssh_config=os.path.relpath(lab.ssh.config, home.path)))
    good, bad = (x for x in home.json("doctor", "--launch", code=1)["findings"] if x["check"] == "launch")
    assert (good["status"], bad["status"]) == ("ok", "error")
    assert good["message"].startswith("good ran a job")
    assert re.match("(?s)unlicensed: .*no licence", bad["message"])
    assert [(host.processes(), list(host.home.rglob("tidemill-*"))) for host in hosts] == [([], [])] * 2


def test_a_setup_that_fails_on_one_host_costs_no_job_and_on_all_is_the_reason_to_wait(lab, home):
    lab.add_host("bad"), lab.add_host("good")
    home.configure(lab.config(setup='[ "$(hostname)" = good ] || { echo no licence; exit 1; }'))
    assert home.client.submit("true", array=8).wait(60).state == "succeeded"
    problem = eventually(lambda: home.client.status().pools[0].problem)
    assert re.match("(?s)host bad: .*no licence", problem)
    home.configure(lab.config(setup="echo no licence at all; exit 1"))
    eventually(lambda: all(node.state != "ready" for node in home.client.nodes()))
    job = home.client.submit("true")
    eventually(lambda: "no licence at all" in (job.info().reason or ""), lambda: job.info())
