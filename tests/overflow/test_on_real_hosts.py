"""The commands, with real hosts before the test cloud."""

import json

from tests.support import eventually

UNTIL_TOLD = "until test -e ~/go; do sleep 0.1; done"


def states(home):
    return {node.host: node.state for node in home.client.nodes() if node.host}


def until_states(home, **wanted):
    eventually(lambda: states(home) == wanted, lambda: f"{wanted}, and not {states(home)}", timeout_s=60)


def test_hosts_are_listed_drained_added_and_removed_while_a_job_runs(home, lab):
    one, two = lab.add_host("one"), lab.add_host("two")
    home.configure(lab.config(one, "typo"))
    assert [node["host"] for node in home.json("nodes")] == ["one", "typo"]
    until_states(home, one="ready", typo="unavailable")
    listing = home.cli("nodes")
    assert listing.stdout.splitlines()[2].split()[:4] == ["-", "typo", "lab", "unavailable"]
    assert listing.stderr.startswith("tidemill: typo: ")

    running = home.client.submit(UNTIL_TOLD)
    home.until(running, "running")
    assert f"1 job still running there: {running.id}" in home.cli("nodes", "drain", "one").stdout
    assert "no node or host 'won'" in home.cli("nodes", "drain", "won", code=2).stderr
    home.kill_controller()
    until_states(home, one="draining", typo="unavailable")
    waiting = home.client.submit(["hostname"])
    assert "tidemill nodes resume one" in waiting.info().reason

    home.configure(lab.config(one, two))
    assert home.cli("wait", waiting.id) and home.cli("logs", waiting.id).stdout == "two\n"
    assert states(home) == {"one": "draining", "two": "ready"}
    home.cli("nodes", "resume", "one")
    assert states(home) == {"one": "ready", "two": "ready"}

    home.configure(lab.config(two))
    until_states(home, one="draining", two="ready")
    one.run("touch /home/ada/go")
    assert home.until(running, "succeeded").attempts == 1
    until_states(home, two="ready")
    assert one.processes() == []
    assert [attempt.host for attempt in running.info().history] == ["one"]

    home.client.drain("two")
    home.cli("down", "--yes")
    home.client.submit(["true"])
    until_states(home, two="drained")


def test_the_cloud_is_for_the_overflow_and_plans_know_the_hosts(home, lab, cloud):
    lab.add_host("box", gpus=[("Tesla T4", 15360)])
    cloud.sell_only("c6a.large", "g4dn.xlarge")

    def configure(wait):
        pools = lab.config("box", overflow_after=wait)["pools"]
        home.configure({"pools": {**pools, "cloud": {"provider": "ec2", "region": "us-east-1"}}})

    configure("1h")
    trace = home.write("jobs.csv", "submit_s,duration_s,cpus,memory_gib,gpus,nodes\n" + "0,600,1,1,1,1\n" * 2)
    first = home.cli("plan", "--trace", trace, "--json")
    assert "Connecting to box" in first.stderr
    assert [(node["host"], node["jobs"]) for node in json.loads(first.stdout)["nodes"]] == [
        ("box", [0]),
        (None, [1]),
    ]
    again = home.cli("simulate", trace, "--json")
    assert "Connecting" not in again.stderr
    assert json.loads(again.stdout)["finished_by_pool"] == {"lab": 2, "cloud": 0}

    running, waiting = (home.client.submit(UNTIL_TOLD, gpus=1) for _ in range(2))
    home.until(running, "running")
    assert "after waiting 1h00m for lab (overflow_after)" in waiting.info().reason
    assert [(node["pool"], node["jobs"]) for node in home.json("plan")["nodes"]] == [("cloud", [waiting.id])]
    assert [home.client.dry_run("true", gpus=gpus).pool for gpus in (0, 1)] == ["lab", "cloud"]
    assert cloud.launched() == []
    configure("1s")
    eventually(cloud.launched, "a launch", timeout_s=60)
    home.cli("down", "--yes")
    assert cloud.leftovers() == []
