"""Real commands and OpenSSH, on hosts that two people use."""

import json

from tests.support import eventually
from tests.testhosts.light import OTHER_USER, SIZE

L4 = ("NVIDIA L4", 24576)
WAITS = "echo $TIDEMILL_ATTEMPT $CUDA_VISIBLE_DEVICES; until [ -e /tmp/go ]; do sleep 0.1; done"


def first_line(home, job):
    return eventually(lambda: home.cli("logs", job).stdout, "its first line").splitlines()[0]


def until_reason(home, job, words):
    def reason():
        return home.client.job(job).info().reason

    return eventually(lambda: words in reason() and reason(), reason, timeout_s=60)


def test_two_people_and_a_stranger_share_one_hosts_gpus(lab, make_home):
    host = lab.add_host("box", gpus=[L4, L4], at_boot="mkdir -m 1777 -p /scratch /etc/gpus.json.use")
    ada, bo = (
        make_home(lab.config({"host": f"{user}@box", **SIZE}, directory="/scratch"))
        for user in ("ada", OTHER_USER)
    )
    use = json.dumps({"gpu": 0, "mib": 400, "name": "/usr/bin/python3"})
    script = f"sleep 600 >/dev/null 2>&1 & echo '{use}' >/etc/gpus.json.use/$!; echo $!"
    stranger = host.run(script, user=OTHER_USER).strip()
    first = ada.submit("--gpus", 1, "--", "sh", "-c", WAITS)
    assert first_line(ada, first) == "1 1"
    second = bo.submit("--gpus", 1, "--", "sh", "-c", WAITS)
    reason = until_reason(bo, second, "another Tidemill's job has it")
    assert f"is busy: another process uses it (python3, pid {stranger}, of bo)" in reason
    host.run(f"kill {stranger}")
    bo.until(second, "running", timeout_s=70)
    assert first_line(bo, second) == "1 0"

    report = ada.json("down", "--yes")
    assert report == {"cancelled_jobs": 1, "terminated": [], "unconfirmed": [], "warnings": []}
    eventually(lambda: not host.processes("ada"), lambda: host.processes("ada"))
    assert host.run("stat -c '%U %a' /scratch/*") == "bo 700\n"
    host.run("touch /tmp/go")
    assert bo.until(second, "succeeded").attempts == 1


def test_hosts_with_one_home_folder_reboot_and_go_down_apart(lab, make_home):
    first = lab.add_host("one")
    second = lab.add_host("two", home_of=first)
    home = make_home(lab.config())
    gang = home.submit("--nodes", 2, "--", "sh", "-c", "echo $TIDEMILL_ATTEMPT >/tmp/attempt; exec sleep 600")

    def until_attempt(number):
        for host in (first, second):
            eventually(
                lambda host=host: host.run("cat /tmp/attempt", check=False) == f"{number}\n", "its rank"
            )

    until_attempt(1)
    assert "two answers" in home.cli("nodes", "forget", "two", code=None).stderr
    second.reboot()
    until_attempt(2)
    assert [sum(each.name() == "sleep" for each in host.processes()) for host in (first, second)] == [1, 1]

    second.power_off()
    until_reason(home, gang, "it may still be running there")
    said = home.cli("down", "--yes", code=1).stderr
    assert "two: it cannot be reached" in said and "may still be running there" in said and "one:" not in said
    assert first.is_on and not first.processes()
    assert [path.name for path in first.home.glob(".tidemill-agents/*/*")] == ["two"]
    assert home.client.job(gang).info().state == "running"
    home.cli("nodes", "forget", "two")
    home.until(gang, "cancelled")
    home.cli("down", "--yes")
