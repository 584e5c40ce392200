"""`--output-to`, from a local pool to MinIO."""

import contextlib
import json

import pytest

from tests.buckets.helpers import (
    MIB,
    assert_no_signature_was_kept,
    files_in,
    is_in_home,
    noise,
    noise_command,
)
from tests.support import eventually
from tests.support.homes import LOCAL_CONFIG
from tests.support.servers import TEAM_CONFIG, TeamServer
from tests.support.tcp_proxy import DOWN, UP, TcpProxy, http_reply
from tidemill.model.errors import InputError

ODD_NAMES = ["a b/c+d.txt", "résumé/日本語", "100%25 sure?#&=", "..dots", "empty"]


@pytest.fixture(scope="module")
def proxy(minio):
    with contextlib.closing(TcpProxy((minio.host, minio.port))) as proxy:
        yield proxy


@pytest.fixture
def local(s3, proxy, shared_home, monkeypatch):
    """Its controller is slow to start, so it serves them all."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.url)
    proxy.requests.clear()
    proxy.on_request, proxy.is_down = None, False
    return shared_home


def is_put(method, path):
    return method == "PUT" and "X-Amz-Signature" in path


def test_outputs_arrive_under_their_paths_and_come_back_by_fetch_and_in_later_jobs(s3, home):
    large = noise(9 * MIB)
    home.configure(LOCAL_CONFIG)
    home.write("names.json", json.dumps(ODD_NAMES))
    home.write(
        "make.py",
        """
        import json, os, pathlib
        assert not [name for name in os.environ if name.startswith("AWS_SECRET")]
        for name in map(pathlib.Path, json.load(open("names.json"))):
            name.parent.mkdir(exist_ok=True)
            name.write_text("" if name.name == "empty" else str(name))
        os.symlink("large.bin", "best.bin")
        pathlib.Path("report.html").write_text("<p>")
        """,
    )
    command = f"env -u AWS_SECRET_ACCESS_KEY python3 make.py && {noise_command('large.bin', len(large))}"
    ran = home.cli("run", "--output-to", s3.url("runs/{job}"), command)

    written = sorted([*ODD_NAMES, "large.bin", "report.html"])
    assert s3.keys() == [f"runs/1/{name}" for name in written] and not s3.uploads()
    assert s3.get("runs/1/large.bin") == large and s3.get("runs/1/a b/c+d.txt") == b"a b/c+d.txt"
    assert s3.client.head_object(Bucket=s3.bucket, Key="runs/1/report.html")["ContentType"] == "text/html"
    assert s3.url("runs/1/") in ran.stderr and "best.bin" in ran.stderr
    assert not is_in_home(home, large) and not (home.work / "large.bin").exists()

    home.cli("down", "--yes")
    home.cli("fetch", 1, "--to", home.path.parent / "got")
    assert files_in(home.path.parent / "got") == sorted([*written, "best.bin"])
    assert (home.path.parent / "got/best.bin").read_bytes() == large
    assert home.cli("run", "--after", 1, "wc -c <best.bin; cat ..dots").stdout == f"{len(large)}\n..dots"
    assert_no_signature_was_kept(home, ran.stderr, home.cli("show", "--json", 1).stdout)

    s3.delete("runs/1/..dots")
    home.cli("down", "--yes")
    assert "has been deleted" in home.cli("run", "--after", 1, "true", code=125).stderr


def test_a_fetch_brings_all_that_the_bucket_still_has_and_names_the_rest(s3, local):
    mine = local.write("got/b", "mine")
    large = "; ".join(noise_command(name, MIB, seed) for name, seed in (("l1", 1), ("l2", 1), ("m", 2)))
    command = f"for x in a b c z; do echo $x >$x; done; echo twin | tee t1 t2; echo u | tee u1 u2; {large}"
    job = local.client.submit(command, workdir=False, output_to=s3.url()).wait()
    local.write("got/z", "newer than the job")
    s3.put("a", "A\n")
    for key in ("b", "m", "l1", "t1", "u2"):
        s3.delete(key)

    said = local.cli("fetch", job.id, "--to", "got", code=1).stderr
    assert f"{s3.url('a')} has changed" in said and "3 files could not be fetched: a, b, m." in said
    assert files_in(mine.parent) == ["b", "c", "l1", "l2", "t1", "t2", "u1", "u2", "z", f"z.job-{job.id}"]
    assert (mine.read_text(), "kept z" in said) == ("mine", True)
    assert (mine.parent / "l1").read_bytes() == noise(MIB, 1)


def test_an_object_that_is_there_is_kept_and_members_and_ranks_get_folders(s3, local):
    prefix, client = s3.url("out"), local.client
    tag = f"job-{int(client.submit('true').id) + 1}"
    s3.put("out/model.pt", "mine")
    s3.put(f"out/model.{tag}.pt", "mine too")
    s3.put("out/large.pt", "mine")
    job = client.submit(f"echo new >model.pt; {noise_command('large.pt', 9 * MIB)}", output_to=prefix).wait()
    assert job.state == "succeeded" and f"large.{tag}.pt" in job.info().history[0].detail
    assert [
        s3.get(f"out/{name}") for name in ("model.pt", f"model.{tag}.pt", f"model.{tag}-2.pt", "large.pt")
    ] == [*(b"mine", b"mine too", b"new\n", b"mine")]
    assert sorted(job.fetch(local.work / "got").written) == ["large.pt", "model.pt"]
    assert (local.work / "got/large.pt").read_bytes() == s3.get(f"out/large.{tag}.pt") == noise(9 * MIB)

    command = "echo $TIDEMILL_INDEX $TIDEMILL_RANK >r"
    sweep = client.submit(command, name="sweep", array=2, nodes=2, workdir=False, output_to=s3.url("{job}/"))
    folder = f"{sweep.wait().id}/"
    assert {key.removeprefix(folder): s3.get(key) for key in s3.keys(folder)} == {
        "sweep.0/r": b"0 0\n",
        "sweep.0/rank-1/r": b"0 1\n",
        "sweep.1/r": b"1 0\n",
        "sweep.1/rank-1/r": b"1 1\n",
    }

    racing = [
        client.submit("echo $TIDEMILL_JOB_ID >r", workdir=False, output_to=s3.url("race")) for _ in range(4)
    ]
    assert [each.wait().state for each in racing] == ["succeeded"] * 4
    assert sorted(s3.get(key) for key in s3.keys("race/")) == [f"{each.id}\n".encode() for each in racing]


def test_only_the_last_attempt_is_left_under_the_plain_name(s3, local):
    command = "echo $TIDEMILL_ATTEMPT >n; touch only-$TIDEMILL_ATTEMPT; [ $TIDEMILL_ATTEMPT = 3 ]"
    job = local.client.submit(command, retries=1, output_to=s3.url()).wait()
    assert (job.state, s3.keys(), s3.get("n")) == ("failed", ["n", "only-2"], b"2\n")
    job.retry()
    assert (job.wait().state, s3.keys(), s3.get("n")) == ("succeeded", ["n", "only-2", "only-3"], b"3\n")

    job = local.client.submit("echo 1 >good; echo 2 >'bad\nname'", output_to=s3.url("odd")).wait()
    assert (job.state, s3.keys("odd/")) == ("failed", ["odd/good"]) and "control character" in job.reason
    assert sorted(job.fetch(local.work / "got").written) == ["bad\nname", "good"]


def test_a_bad_prefix_is_refused_at_submit(s3, home, monkeypatch):
    home.configure(LOCAL_CONFIG)
    allowed = {"Effect": "Allow", "Action": ["s3:ListBucket", "s3:GetObject"], "Resource": "arn:aws:s3:::*"}
    for name, value in s3.user({"Version": "2012-10-17", "Statement": [allowed]}).items():
        monkeypatch.setenv(name, value)
    for options, cause in [
        ({"output_to": s3.url("out")}, "AccessDenied"),
        ({"output_to": s3.url("out"), "dry_run": True}, "AccessDenied"),
        ({"output_to": "s3://no-such-bucket/out"}, "no such bucket"),
        ({"output_to": "results/"}, "s3://bucket/prefix"),
        ({"output_to": s3.url("a/../b")}, r"`\.\.`"),
        ({"output_to": s3.url("a//b")}, "two slashes"),
        ({"output_to": s3.url("{name}")}, "only {job}"),
        ({"output_to": "s3://lab-{job}/out"}, "bucket's name"),
        ({"output_to": s3.url("out"), "in_place": True}, "no outputs"),
    ]:
        with pytest.raises(InputError, match=cause):
            home.client.submit("true", **options)
    assert list(home.client.jobs()) == []


def test_an_upload_goes_on_after_an_outage_a_crash_damage_and_expiry(s3, proxy, local):
    large = noise(64 * MIB)
    expired = proxy.expire_signatures()
    proxy.damage_after(4 * MIB, UP)
    proxy.cut_after(56 * MIB, UP, stay_down=True)
    job = local.client.submit(noise_command("large.bin", len(large)), output_to=s3.url("out"))
    eventually(
        lambda: proxy.is_down and "cannot upload the outputs" in (job.reason or ""), lambda: job.reason
    )
    assert (job.state, s3.keys(), s3.uploads()) == ("running", [], ["out/large.bin"])
    reason = job.reason

    local.kill_controller()
    sent_bytes, proxy.is_down = proxy.bytes[UP], False
    assert (job.wait().state, job.attempts) == ("succeeded", 1)
    assert s3.get("out/large.bin") == large and s3.uploads() == [] and expired
    assert proxy.bytes[UP] - sent_bytes <= 41 * MIB
    assert_no_signature_was_kept(local, reason)

    # A fetch goes on within a command, and from one to the next.
    expired = proxy.expire_signatures()
    proxy.cut_after(2 * MIB, DOWN)
    proxy.cut_after(52 * MIB, DOWN, stay_down=True)
    fetching = local.start("fetch", job.id, "--to", "got")
    eventually(lambda: proxy.is_down)
    fetching.kill()
    fetching.wait()
    assert files_in(local.work / "got") == []
    proxy.is_down, before = False, proxy.bytes[DOWN]
    local.cli("fetch", job.id, "--to", "got")
    assert (local.work / "got/large.bin").read_bytes() == large and expired
    assert proxy.bytes[DOWN] - before < 56 * MIB

    proxy.damage_after(MIB, DOWN)
    local.cli("fetch", job.id, "--to", "again")
    assert (local.work / "again/large.bin").read_bytes() == large


def test_outputs_that_the_store_never_confirms_are_no_success_and_are_not_lost(s3, proxy, local):
    denied = http_reply(403, b"<Error><Code>AccessDenied</Code></Error>")
    proxy.on_request = lambda method, path: denied if is_put(method, path) and "kept" not in path else None
    job = local.client.submit("echo 1 >denied; echo 2 >kept", output_to=s3.url("out"))
    eventually(lambda: "AccessDenied" in (job.reason or ""), lambda: job.reason)
    assert job.state == "running"
    job.cancel()
    assert job.wait(timeout=20).state == "cancelled"
    assert "not all of its outputs reached" in job.info().history[0].detail
    assert job.info().history[0].outcome == "error"
    assert sorted(job.fetch(local.work / "got").written) == ["denied", "kept"]


def test_a_store_without_conditions_or_crc32_works(s3, proxy, local):
    lacking = http_reply(501, b"<Error><Code>NotImplemented</Code></Error>")
    creations = []

    def refuse(method, path):
        creations.extend([path] if path.endswith("large.bin?uploads") else [])
        is_first_creation = creations == [path]
        return lacking if "if-none-match" in path or is_first_creation else None

    proxy.on_request = refuse
    proxy.damage_after(MIB, UP)
    job = local.client.submit(
        f"echo 1 >small; {noise_command('large.bin', 9 * MIB)}", output_to=s3.url()
    ).wait()
    assert (job.state, s3.get("small"), s3.get("large.bin")) == ("succeeded", b"1\n", noise(9 * MIB))
    assert not any("crc32" in path for _, path in proxy.requests)


def test_a_servers_users_reach_only_the_listed_buckets(s3, home):
    home.configure(f"{TEAM_CONFIG}buckets: [{s3.url('team')}]\n")
    server = TeamServer(home)
    for prefix in (s3.url(), s3.url("team-private"), s3.url("team{job}"), "s3://another/team"):
        refused = server.http("ada").post("/jobs", json={"command": "true", "output_to": prefix})
        assert refused.status_code == 403 and "buckets" in refused.text
    job = server.finish("echo hello >greeting", output_to=s3.url("team/{job}"))
    assert (job["state"], s3.keys()) == ("succeeded", ["team/1/greeting"])

    no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None, "AWS_ENDPOINT_URL_S3": None}
    home.cli("fetch", 1, env={**server.env("vi"), **no_keys})
    assert (home.work / "greeting").read_text() == "hello\n"
    assert server.http("vi").get("/jobs/1/file", params={"path": "greeting"}).text == "hello\n"
    s3.put("private", "secret")
    for method, key in (("GET", "private"), ("GET", "team/1/greeting"), ("PUT", "team/1/greeting")):
        request = {"requests": [{"method": method, "url": s3.url(key)}]}
        assert server.http("ada").post("/bucket/signatures", json=request).status_code == 403
    s3.delete("team/1/greeting")
    assert server.http("vi").get("/jobs/1/file", params={"path": "greeting"}).status_code == 404
    server.close()


def test_a_job_that_gives_way_sends_nothing_until_it_has_ended(s3, local):
    script = "touch p$TIDEMILL_ATTEMPT; rm tmp || { touch tmp $TIDEMILL_CHECKPOINT/x; echo ready; sleep 60; }"
    job = local.client.submit(script, preemptible=True, output_to=s3.url("runs"))
    eventually(lambda: "ready" in job.logs(), "the job's first line")
    assert local.client.submit("true", cpus=4, priority=1).wait(60).state == "succeeded"
    assert job.wait(60).state == "succeeded"
    assert s3.keys() == ["runs/p1", "runs/p2"]
