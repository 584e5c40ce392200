"""The config's `storage`, with nodes that count as rented."""

import contextlib
import json
import os
import shutil
import socket
import sqlite3
import ssl

import psutil

from tests.buckets.helpers import MIB, assert_no_signature_was_kept, digest, is_in_home, noise, noise_command
from tests.support import eventually
from tests.support.servers import make_certificate
from tests.support.tcp_proxy import UP, http_reply
from tidemill.common.filesystem import remove_tree
from tidemill.config.home import Home
from tidemill.controller.home.identity import read_home_id


def folder_of(home):
    return f"shared/tidemill-{read_home_id(Home(home.path))}/"


def stored(s3, home):
    return {key.rpartition("/")[2] for key in s3.keys(folder_of(home))}


def lose_a_machine(home):
    """At once, as a spot machine that gets no notice."""
    machine = next(path for path in home.path.glob("lab/*/*") if path.is_dir())
    for process in home.processes():
        with contextlib.suppress(psutil.Error):
            if str(machine) in f"{process.cwd()} {process.cmdline()}":
                process.kill()
    remove_tree(machine)


def policy_of(home):
    policy = json.loads(home.cli("iam-policy").stdout)
    return {
        **policy,
        "Statement": [each for each in policy["Statement"] if each["Action"][0].startswith("s3:")],
    }


def test_files_go_through_the_bucket_under_the_printed_policy(s3, storage_home):
    proxy = s3.proxy()
    home = storage_home({"AWS_ENDPOINT_URL_S3": proxy.url})
    home.env |= s3.user(policy_of(home))
    data, model, frozen = noise(9 * MIB, 1), noise(9 * MIB, 2), noise(MIB, 3)
    home.write("data.bin", data)
    home.write("small.txt", "small")
    home.write(
        "train.sh",
        f"""
        set -e
        env | grep -c AWS_SECRET || true
        sha256sum <data.bin
        if [ $TIDEMILL_ATTEMPT = 1 ]; then
            cd $TIDEMILL_CHECKPOINT; {noise_command("frozen", len(frozen), 3)}; echo 1 >step; exit 1
        fi
        sha256sum <$TIDEMILL_CHECKPOINT/frozen
        echo 2 >$TIDEMILL_CHECKPOINT/step
        {noise_command("model.pt", len(model), 2)}
        """,
    )
    proxy.cut_after(4 * MIB, UP)
    ran = home.cli("run", "--retries", 1, "--", "sh", "train.sh")
    assert ran.stdout.split() == ["0", digest(data), "-", "0", digest(data), "-", digest(frozen), "-"]
    assert (home.work / "model.pt").read_bytes() == model
    assert stored(s3, home) >= {digest(each) for each in (data, model, frozen, b"small", b"1\n")}
    assert not any(is_in_home(home, each) for each in (data, model, frozen))
    assert len([path for method, path in proxy.requests if method == "PUT" and digest(frozen) in path]) == 1
    assert_no_signature_was_kept(home, ran.stderr)

    # Nothing is sent twice, but what has gone from the bucket is sent again.
    s3.delete(folder_of(home) + digest(b"small"))
    before = proxy.bytes[UP]
    home.cli("run", "--", "true")
    assert proxy.bytes[UP] - before < MIB and digest(b"small") in stored(s3, home)

    outside = home.path.parent / "outside.bin"
    outside.write_bytes(noise(2 * MIB, 4))
    assert home.cli("run", "--input", f"in={outside}", "sha256sum <in").stdout[:64] == digest(
        noise(2 * MIB, 4)
    )
    assert digest(noise(2 * MIB, 4)) in stored(s3, home) and not is_in_home(home, noise(2 * MIB, 4))

    os.unlink(home.work / "model.pt")
    later = home.cli("run", "--pool", "here", "--after", 1, "sha256sum <model.pt; echo here >local.txt")
    assert later.stdout.split()[0] == digest(model) and digest(b"here\n") not in stored(s3, home)

    home.cli("down", "--yes")
    for flags, name, content in (
        ([], "model.pt", model),
        (["--source"], "data.bin", data),
        (["--checkpoint"], "frozen", frozen),
    ):
        home.cli("fetch", 1, *flags, "--to", "got")
        assert (home.work / "got" / name).read_bytes() == content
    assert "0 errors" in home.cli("doctor").stdout and s3.uploads() == []


def test_the_controller_passes_on_a_snapshot_and_stands_in_for_a_storage_that_fails(s3, storage_home):
    proxy = s3.proxy()
    home = storage_home({"AWS_ENDPOINT_URL_S3": proxy.url}, queues={"default": ["rented", "here"]})
    data = noise(9 * MIB)
    home.write("data.bin", data)
    assert home.cli("run", "sha256sum <data.bin").stdout.split()[0] == digest(data)
    assert is_in_home(home, data) and stored(s3, home) == {digest(data)}
    assert any(method == "GET" and digest(data) + "?X-Amz" in path for method, path in proxy.requests)

    proxy.on_request = lambda *_: http_reply(403, b"<Error><Code>AccessDenied</Code></Error>")
    home.write("new.txt", "new")
    assert home.cli("run", "cat new.txt").stdout == "new"
    assert "the storage failed" in home.cli("status").stdout + home.cli("status").stderr
    refused = home.cli("submit", "--pool", "rented", "true", code=2)
    assert "`storage` cannot be used" in refused.stderr and "AccessDenied" in refused.stderr


def test_a_machine_that_is_lost_while_it_uploads_costs_only_the_time_since_its_checkpoint(s3, storage_home):
    proxy = s3.proxy()
    home = storage_home({"AWS_ENDPOINT_URL_S3": proxy.url})
    gate = home.path / "gate"
    command = f"""
        if [ -e $TIDEMILL_CHECKPOINT/step ]; then
            cat $TIDEMILL_CHECKPOINT/step; {noise_command("model.pt", 20 * MIB, 2)}; exit
        fi
        echo 7 >$TIDEMILL_CHECKPOINT/step
        until [ -e {gate} ]; do sleep 0.02; done; {noise_command("model.pt", 20 * MIB, 1)}
    """
    job = home.client.job(
        home.submit("--resumable", "--checkpoint-every", "0.2s", "--output-to", s3.url("out"), command)
    )
    eventually(lambda: home.cli("fetch", job.id, "--checkpoint", "--to", "live", code=None).returncode == 0)
    assert (home.work / "live/step").read_text() == "7\n"
    assert stored(s3, home) == {digest(b"7\n")} and not is_in_home(home, b"7\n")

    proxy.cut_after(10 * MIB, UP, stay_down=True)
    gate.touch()
    eventually(lambda: proxy.is_down)
    lose_a_machine(home)
    proxy.is_down = False

    assert (job.wait(60).state, job.attempts) == ("succeeded", 2)
    assert job.logs().startswith("7\ntidemill: the attempt that saved this checkpoint was lost")
    assert (s3.keys("out/"), s3.get("out/model.pt") == noise(20 * MIB, 2)) == (["out/model.pt"], True)
    assert s3.uploads() == ["out/model.pt"]

    # The parts cost money, and after `down` no controller is there to prune them.
    proxy.on_request = lambda *_: http_reply(403, b"<Error><Code>AccessDenied</Code></Error>")
    assert "may still hold unfinished uploads" in home.cli("down", "--yes").stderr
    proxy.on_request = None
    assert (home.json("down", "--yes")["warnings"], s3.uploads()) == ([], [])


def test_a_gang_that_runs_again_for_a_lost_machine_publishes_nothing_meanwhile(s3, storage_home):
    home = storage_home()
    command = "touch $TIDEMILL_ATTEMPT; echo up; [ $TIDEMILL_ATTEMPT = 2 ] || sleep 300"
    job = home.client.job(home.submit("--nodes", 2, "--output-to", s3.url("out"), command))
    eventually(lambda: "up" in job.logs(rank=0) and "up" in job.logs(rank=1))
    lose_a_machine(home)
    assert (job.wait(60).state, s3.keys("out/")) == ("succeeded", ["out/2", "out/rank-1/2"])


def test_retention_deletes_only_what_this_home_put_there(s3, storage_home):
    proxy = s3.proxy()
    home, other = storage_home({"AWS_ENDPOINT_URL_S3": proxy.url}, retention="1s"), storage_home()
    for each in (home, other):
        each.write("data.txt", "the same in both")
        each.cli("run", "echo result >result.txt")
    home.cli("run", "--output-to", s3.url("shared/kept"), "echo published >p.txt")
    own, stray = folder_of(home), digest(b"stray")
    foreign = [
        "shared/notes.txt",
        f"shared/{stray}",
        f"{own}notes.txt",
        f"{own}below/{stray}",
        f"x/{own}{stray}",
    ]
    for key in (*foreign, own + stray):
        s3.put(key, "stray")
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key=f"{own}someone-elses")

    home.write("live.txt", "of a job that still runs")
    home.submit("sleep 300")
    eventually(lambda: digest(b"of a job that still runs") in stored(s3, home))
    home.write("large.bin", noise(9 * MIB))
    proxy.cut_after(4 * MIB, UP, stay_down=True)
    submitting = home.start("submit", "true")
    eventually(lambda: proxy.is_down)
    submitting.kill()
    proxy.is_down = False
    assert own + digest(noise(9 * MIB)) in s3.uploads()

    # A copy has the rows of the original, but the objects are not its own.
    other.cli("down", "--yes")
    copy = storage_home(retention="1s")
    shutil.copytree(
        other.path, copy.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("config.yaml", "*.sock")
    )
    copy.cli("status")

    live = [own + digest(each) for each in (b"the same in both", b"of a job that still runs", b"result\n")]
    others = [folder_of(other) + digest(each) for each in (b"the same in both", b"result\n")]
    expected = sorted([*foreign, *others, *live, "shared/kept/p.txt"])

    def prune_later(home):
        """A controller prunes soon after its start, and then seldom."""
        home.kill_controller()
        with contextlib.closing(sqlite3.connect(home.path / "state.db")) as store, store:
            for table in ("objects", "manifests_in_buckets", "uploads"):
                store.execute(f"UPDATE {table} SET keep_until = keep_until - 2 * 86400")
        home.cli("jobs")

    def rows(home):
        with contextlib.closing(sqlite3.connect(home.path / "state.db")) as store:
            return {url.split("/", 3)[3] for (url,) in store.execute("SELECT url FROM objects")}

    prune_later(copy)
    prune_later(home)
    eventually(lambda: own + stray in rows(home) or not s3.keys(own + stray))
    prune_later(home)
    eventually(lambda: not rows(copy))
    eventually(
        lambda: (s3.keys(), s3.uploads()) == (expected, [f"{own}someone-elses"]),
        lambda: (set(s3.keys()) ^ set(expected), s3.uploads()),
    )
    assert "Pruned the files of 1 old jobs" in copy.log()


def test_nodes_trust_the_authority_that_the_controller_trusts(s3, storage_home, tmp_path):
    pem = make_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    proxy = s3.proxy(context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True))
    (tmp_path / "aws").write_text(
        f"[default]\nendpoint_url = {proxy.url.replace('http', 'https')}\nca_bundle = {pem}\n"
    )
    home = storage_home(
        {"AWS_ENDPOINT_URL_S3": None, "AWS_ENDPOINT_URL": None, "AWS_CONFIG_FILE": tmp_path / "aws"}
    )
    home.write("in.txt", "text")
    home.cli("run", "--output-to", s3.url("out"), "cp in.txt out.txt")
    assert s3.get("out/out.txt") == b"text" and "storage failed" not in home.log()
    (kept,) = home.path.rglob("authorities-*.pem")
    assert "PRIVATE KEY" not in kept.read_text()


def test_a_job_that_gave_way_publishes_once_and_with_its_earlier_outputs(s3, storage_home):
    home = storage_home()
    home.configure(
        {**home.settings, "pools": {"rented": {**home.settings["pools"]["rented"], "hosts": ["ada"]}}}
    )
    first = (
        "trap 'echo 7 >$TIDEMILL_CHECKPOINT/step; exit' TERM; echo 1 >rows; echo 0 >part; echo up; sleep 60"
    )
    script = f"cat $TIDEMILL_CHECKPOINT/step >>rows && exit; {first}"
    job = home.submit("--preemptible", "--output-to", s3.url("runs"), script)
    eventually(lambda: "up" in home.client.job(job).logs(), "the job's first line")
    gate = home.path.parent / "gate"
    urgent = home.submit("--priority", 1, "--cpus", 2, f"until [ -e {gate} ]; do sleep 0.05; done")
    home.until(urgent, "running")
    assert not s3.keys("runs/") and stored(s3, home) >= {digest(b"7\n"), digest(b"0\n")}
    gate.touch()
    home.until(job, "succeeded")
    assert {key: s3.get(key) for key in s3.keys("runs/")} == {"runs/part": b"0\n", "runs/rows": b"1\n7\n"}
