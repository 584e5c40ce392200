"""Jobs on two hosts with no root, one of them behind the other."""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

from tests.support import eventually
from tests.support.package_index import PackageIndex, make_wheel
from tests.support.projects import use_index
from tidemill.cluster import make_run
from tidemill.protocol import recipes

MEET = """
import os, socket, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["TIDEMILL_RANK"] == "0":
    print(socket.gethostname(), socket.create_server(address).accept()[0].recv(99).decode())
else:
    while (line := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    line.sendall(socket.gethostname().encode())
"""


def test_a_job_runs_as_the_login_and_its_files_travel_both_ways(shared_home):
    content = os.urandom(12 << 20)  # several windows of a connection
    shared_home.write("in.bin", content)
    script = "id -un; sha256sum <in.bin; cat in.bin in.bin >out.bin; sudo -n true 2>/dev/null || exit 3"
    result = shared_home.cli("run", "--", "sh", "-c", script, code=3)
    assert result.stdout.split() == ["ada", hashlib.sha256(content).hexdigest(), "-"]
    shared_home.cli("fetch", shared_home.client.jobs()[0].id, "--to", "back")
    assert (shared_home.work / "back/out.bin").read_bytes() == content * 2


def test_a_login_without_root_cannot_harm_the_cache_of_inputs(shared_home):
    shared_home.write("../data/sub/a", "kept")
    script = "cat in/sub/a; echo bad > in/sub/a || { chmod -R u+w in && echo bad > in/sub/a; }"
    for _ in range(2):
        result = shared_home.cli("run", "--cpus", "4", "--input", "in=../data", "--", script)
        assert (result.stdout, "Permission denied" in result.stderr) == ("kept", True)
        assert "fetched again" not in result.stderr
    assert list(shared_home.work.iterdir()) == []


def test_packages_are_resolved_for_the_hosts_own_processor_and_the_job_keeps_to_it(
    shared_home, tmp_path, monkeypatch
):
    with PackageIndex() as index:
        index.add(make_wheel(tmp_path, "tiny", "1.5"))
        use_index(index.index_url, tmp_path, monkeypatch)
        shared_home.write("requirements.txt", "tiny")
        job = shared_home.client.submit("python -c 'import tiny'", environment="auto").wait(60)
    assert job.state == "succeeded", job.info()
    with contextlib.closing(sqlite3.connect(f"file:{shared_home.path}/state.db?mode=ro", uri=True)) as store:
        (stored,) = store.execute("SELECT spec FROM submissions WHERE number = ?", [job.id]).fetchone()
    spec = json.loads(stored)
    assert list(json.loads(spec["environment_plan"])) == [recipes.this_platform()]
    assert len(spec["archs"]) == 1


def test_a_job_gets_only_the_gpus_that_the_entry_lists(shared_home):
    script = "echo $(hostname) $CUDA_VISIBLE_DEVICES"
    assert shared_home.cli("run", "--gpus", "A100:2", "--", "sh", "-c", script).stdout == "big 2,3\n"
    assert "at most 2 GPUs" in shared_home.cli("run", "--gpus", "3", "true", code=None).stderr
    assert "only A100" in shared_home.cli("run", "--gpus", "T4", "true", code=None).stderr


def test_the_ranks_of_a_gang_get_a_host_each_and_reach_one_another(shared_home, two_hosts):
    shared_home.write("meet.py", MEET)
    job = shared_home.client.submit(["python", "meet.py"], nodes=2).wait(60)
    assert sorted(job.logs("stdout", rank=0).split()) == ["big", "small"], job.info()
    refusal = shared_home.cli("run", "--nodes", "2", "--cpus", "3", "true", code=2).stderr
    assert "only 1 of its hosts could take a rank" in refusal


def test_a_sweep_fills_both_hosts_and_the_next_job_gets_its_outputs(shared_home):
    client = shared_home.client
    sweep = client.submit("hostname >where; sleep 0.5", array=6, name="sweep")
    after = client.submit("cat sweep.*/where", after=[sweep.id]).wait(60)
    assert set(after.logs().split()) == {"big", "small"}, after.info()
    assert len(after.logs().split()) == 6


def test_ssh_and_forward_need_neither_forwarding_nor_a_second_session(shared_home, two_hosts):
    shared_home.write("page.txt", "served")
    server = "python -u -m http.server --bind 127.0.0.1 0"
    job = shared_home.client.submit(server, gpus=1)
    port = eventually(lambda: re.search(r"port (\d+)", job.logs()))[1]
    logins = two_hosts.hosts["big"].logins()
    assert shared_home.cli("ssh", job.id, "--", "hostname; cat page.txt").stdout == "big\nserved"
    assert shared_home.cli("ssh", "small", "--", "hostname; pwd").stdout == "small\n/home/ada\n"
    url = shared_home.start("forward", job.id, f"0:{port}").stdout.readline().strip()
    with ThreadPoolExecutor(12) as threads:
        pages = threads.map(lambda _: urlopen(f"{url}/page.txt").read(), range(24))
    assert set(pages) == {b"served"}
    assert two_hosts.hosts["big"].logins() == logins


def test_each_task_of_a_hold_comes_back_to_its_host_and_leaves_room_for_jobs(shared_home, two_hosts):
    def places():
        job = run.make_job("w", num_tasks=2, cpus=1)
        job.wait_until_ready()
        return job, [task.run_and_capture_output("hostname; cat note || true").split() for task in job.tasks]

    run = make_run("held", client=shared_home.client)
    job, first = places()
    for rank, task in enumerate(job.tasks):
        task.run(f"echo task-{rank} >note")
    assert shared_home.cli("run", "--cpus", "3", "hostname").stdout == "big\n"
    job.stop()
    # Rank 0 would otherwise go to the busier host.
    busy = shared_home.client.submit("sleep 60", **({"gpus": 1} if first[1][0] == "big" else {}))
    shared_home.until(busy.id, "running")
    job, second = places()
    assert second == [[first[0][0], "task-0"], [first[1][0], "task-1"]]
    job.terminate()
    run.detach()
    assert [list(host.home.rglob("note")) for host in two_hosts.hosts.values()] == [[], []]
