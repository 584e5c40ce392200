"""Inputs from MinIO, from a web server and from the submitter's folder, on a local pool."""

import contextlib
import hashlib
import json
import os
import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support import eventually
from tests.support.homes import TempHome
from tests.support.minio import Bucket
from tests.support.tcp_proxy import DOWN, TcpProxy, http_reply
from tests.support.web import Reply, WebServer
from tidemill.model.errors import InputError

MIB = 1 << 20
CONFIG = "pools:\n  here: {provider: local, cpus: 4, memory: 8GiB, scratch: 100MiB, max_nodes: 1}\n"
DATA = random.Random(2).randbytes(11 * MIB)
SUM = hashlib.sha256(DATA).hexdigest()


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with WebServer(tmp_path_factory.mktemp("web")) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(minio):
    with contextlib.closing(TcpProxy((minio.host, minio.port))) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def module_home(tmp_path_factory, minio, proxy, web):
    env = {**minio.env, "AWS_ENDPOINT_URL_S3": proxy.url, "SSL_CERT_FILE": web.certificate}
    with contextlib.closing(TempHome(tmp_path_factory.mktemp("h"), CONFIG, env=env)) as home:
        home.cli("run", "--", "true")
        yield home
        assert "Signature" not in home.log()
        assert "Traceback" not in home.log()


@pytest.fixture
def home(shared_home, proxy, web):
    proxy.requests.clear()
    proxy.on_request = None
    web.alter, web.has_ranges = lambda request, reply: None, True
    return shared_home


@pytest.fixture
def bucket(minio):
    return Bucket(minio)


def printed(home, command, **options):
    job = home.client.submit(command, **options)
    job.wait(timeout=60)
    assert job.info().state == "succeeded", job.info().reason
    return job.logs()


def refusal(home, *inputs, **options):
    before = len(list(home.client.jobs()))
    with pytest.raises(InputError) as caught:
        home.client.submit("true", input=inputs, **options)
    assert len(list(home.client.jobs())) == before
    return str(caught.value)


@contextlib.contextmanager
def held_back(home):
    """Jobs that are submitted with these options start only after the block."""
    gate = home.work.parent / f"gate-{os.urandom(4).hex()}"
    yield {"after": home.client.submit(f"until [ -e {gate} ]; do sleep 0.02; done").id}
    gate.touch()


def ending(job):
    job.wait(timeout=60)
    return job.info().state, job.info().reason or job.logs()


def downloads(proxy):
    return [path for method, path in proxy.requests if method == "GET" and "X-Amz-Signature" in path]


def put_in_parts(bucket, key, **checksum):
    where = {"Bucket": bucket.bucket, "Key": key}
    where["UploadId"] = bucket.client.create_multipart_upload(**where, **checksum)["UploadId"]
    parts = []
    for number, body in enumerate([DATA[: 6 * MIB], DATA[6 * MIB :]], 1):
        reply = bucket.client.upload_part(**where, PartNumber=number, Body=body, **checksum)
        names = ["ETag", *(f"Checksum{name}" for name in checksum.values())]
        parts.append({"PartNumber": number, **{name: reply[name] for name in names}})
    bucket.client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})


def test_an_object_and_a_prefix_are_fetched_once_and_are_no_outputs(home, bucket, proxy):
    names = ["a b+c.txt", "ü/%41?#&.txt", "x..y", "deep/er/file", "deep.txt", "empty"]
    for name in names:
        bucket.put(f"set/{name}", "" if name == "empty" else name)
    bucket.put("set/")
    bucket.put("set/folder/")
    bucket.put("set-private/no", "no")
    bucket.put("big", DATA)
    inputs = ["--input", f"in/set={bucket.url('set')}", "--input", f"big.bin={bucket.url('big')}"]
    script = """import pathlib
files = (path for path in pathlib.Path("in/set").rglob("*") if path.is_file())
print(sorted((str(path.relative_to("in/set")), path.read_text()) for path in files))"""

    result = home.cli("run", *inputs, "--", "python", "-c", script)
    assert result.stdout == f"{sorted((name, '' if name == 'empty' else name) for name in names)}\n"
    home.cli("run", *inputs, "--array", "4", "--", "test -d in/set/folder && sha256sum big.bin > sum")
    assert sorted(path.name for path in home.work.rglob("*") if path.is_file()) == ["sum"] * 4
    assert {path.read_text().split()[0] for path in home.work.rglob("sum")} == {SUM}
    assert len(downloads(proxy)) == len(names) + 1

    shown = home.json("show", max(int(job.id) for job in home.client.jobs(fold=True)))
    assert [(x["path"], x["source"], x["files"]) for x in shown["inputs"]] == [
        ("in/set", bucket.url("set/"), len(names)),
        ("big.bin", bucket.url("big"), 1),
    ]
    bucket.put("big", "new")
    assert printed(home, "cat big.bin", input=f"big.bin={bucket.url('big')}") == "new"


def test_of_a_prefix_that_has_changed_only_the_difference_is_fetched(home, bucket, proxy):
    def read():
        proxy.requests.clear()
        lines = printed(home, "cd data; grep -r . | sort", input=f"data={bucket.url()}").split()
        return lines, sorted(path.partition("?")[0].split("/", 2)[2] for path in downloads(proxy))

    for key in ("a", "b", "c/d", "e", "f"):
        bucket.put(key, "old")
    read()
    bucket.delete("a")
    for key in ("b", "c/added"):
        bucket.put(key, "new")
    assert read() == (["b:new", "c/added:new", "c/d:old", "e:old", "f:old"], ["b", "c/added"])

    for path in home.path.glob("local/*/inputs/*/content/e"):
        path.chmod(0o644)
        path.write_text("bad")
    bucket.delete("c/added")
    assert read() == (["b:new", "c/d:old", "e:old", "f:old"], ["b", "c/d", "e", "f"])


def test_a_prefix_of_more_than_a_thousand_keys_is_read_whole(home, bucket):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: bucket.put(f"{number}", f"{number}\n"), range(1050)))
    lines = printed(home, "cat data/*", input=f"data=s3://{bucket.bucket}").split()
    assert sorted(map(int, lines)) == list(range(1050))


def test_each_member_and_each_rank_gets_its_own_source(home, bucket, web):
    bucket.put("shards/a b", "from s3")
    web.files["c"] = b"from the web"
    home.write("local.txt", "from here")
    sources = [bucket.url("shards/a b"), web.url("c?token=hush"), "local.txt"]
    array = home.client.submit("cat x", each=[{"From": source} for source in sources], input="x={from}")
    array.wait(timeout=60)
    members = [f"{array.id}.{index}" for index in range(3)]
    assert [home.client.job(member).logs() for member in members] == ["from s3", "from the web", "from here"]
    assert "hush" not in home.cli("show", "--json", members[1]).stdout
    printed(home, 'test "$(cat x)" = "from s3"', nodes=2, input=f"x={sources[0]}")


@pytest.mark.parametrize(
    "checksum", [None, {}, {"ChecksumAlgorithm": "CRC32"}], ids=["plain", "parts", "crc"]
)
def test_a_cut_a_flipped_bit_and_an_expired_signature_do_no_harm(home, bucket, proxy, checksum):
    bucket.put("big", DATA) if checksum is None else put_in_parts(bucket, "big", **checksum)
    expired = proxy.expire_signatures()
    proxy.cut_after(2 * MIB, DOWN)
    proxy.damage_after(8 * MIB, DOWN)
    before = proxy.bytes[DOWN]
    assert printed(home, "sha256sum < big", input=f"big={bucket.url('big')}").split()[0] == SUM
    assert expired
    assert 2 * len(DATA) < proxy.bytes[DOWN] - before < 2 * len(DATA) + 1.5 * MIB


@pytest.mark.parametrize("keeps_versions", [False, True])
def test_what_changes_after_the_submit_fails_the_job_unless_its_version_is_kept(home, bucket, keeps_versions):
    if keeps_versions:
        bucket.keep_versions()
    for key in ("one", "gone", "set/a", "set/b"):
        bucket.put(key, "old")
    with held_back(home) as later:
        jobs = [
            home.client.submit("cat $(find data -type f)", input=f"data={bucket.url(key)}", **later)
            for key in ("one", "gone", "set/")
        ]
        for key in ("one", "set/a", "set/added"):
            bucket.put(key, "new")
        bucket.delete("gone")
    if keeps_versions:
        assert list(map(ending, jobs)) == [
            ("succeeded", "old"),
            ("succeeded", "old"),
            ("succeeded", "oldold"),
        ]
        return
    for job, words in zip(
        jobs, ["one has changed", "gone has been deleted", "set/a has changed"], strict=True
    ):
        state, reason = ending(job)
        assert (state, f"{words} since the job was submitted" in reason, job.logs()) == ("failed", True, "")
    eventually(lambda: not list(home.path.glob("local/*/inputs/**/.tidemill-*")))


def test_what_cannot_be_fetched_or_held_is_refused_at_submit(home, bucket, web):
    bucket.put("fine", "x")
    web.files["huge"] = b"x"
    assert "there is no object at" in refusal(home, f"a={bucket.url('missing')}")
    assert "no pattern" in refusal(home, f"a={bucket.url('*.csv')}")
    assert "no such bucket" in refusal(home, "a=s3://no-such-bucket/key")
    assert "is one file" in refusal(home, f"a/={bucket.url('fine')}")
    assert "/missing" in refusal(home, f"a={bucket.url('{k}')}", each=[{"k": "fine"}, {"k": "missing"}])
    assert "404 Not Found" in refusal(home, f"a={web.url('missing')}")
    assert "No such file" in refusal(home, "a=missing")
    os.mkfifo("pipe")
    assert "neither a file nor a folder" in refusal(home, "a=pipe", no_workdir=True)

    web.alter = lambda request, reply: Reply(
        206, {"ETag": '"x"', "Content-Range": "bytes 0-0/209715200"}, b"x"
    )
    for options in ({}, {"array": 2}):
        words = refusal(home, f"a={web.url('huge')}", **options)
        assert "200 MiB scratch" in words and "Its inputs take 200 MiB" in words
        assert "at most 100 MiB" in words
    assert home.cli(
        "submit", "--dry-run", "--input", f"a={web.url('huge')}", "--", "true", code=None
    ).returncode


def test_an_object_that_can_be_seen_and_not_read_is_refused_at_submit(home, bucket, proxy):
    """S3 answers a HEAD also for one that is archived, or whose KMS key is denied."""
    bucket.put("set/_SUCCESS")
    bucket.put("set/cold", "x")
    archived = http_reply(403, b"<Error><Code>InvalidObjectState</Code></Error>")
    proxy.on_request = lambda method, path: archived if method == "GET" and path.endswith("cold") else None
    for key in ("set/cold", "set/"):
        assert "restore it first" in refusal(home, f"a={bucket.url(key)}")


def test_the_api_reads_no_file_of_the_servers(home):
    with pytest.raises(InputError, match="reads none of its own files"):
        home.client.connection.post(
            "/jobs", {"command": "cat x", "input": {"x": str(home.write("own", "x"))}}
        )


def test_a_denied_bucket_is_refused_at_submit(make_home, s3):
    s3.put("set/a", "x")
    only_lists = {"Effect": "Allow", "Action": ["s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
    home = make_home(CONFIG, env=s3.user({"Version": "2012-10-17", "Statement": [only_lists]}))
    for key in ("set/a", "set/"):
        assert (
            "AccessDenied" in home.cli("submit", "--input", f"a={s3.url(key)}", "--", "true", code=2).stderr
        )
    assert home.json("nodes") == home.json("jobs") == []


@pytest.mark.parametrize("server", ["with an ETag", "with a time", "with neither", "with no size"])
def test_a_web_address_is_pinned_and_its_secrets_stay_hidden(home, web, server):
    name = f"ü {server}"
    web.files[name], web.has_ranges = b"old" + server.encode(), server != "with no size"
    modified = {}

    def alter(request, reply):
        if not request.path.endswith("?sig=hush"):
            return Reply(403)
        if request.path.startswith("/latest"):
            return Reply(302, {"Location": f"{name}?sig=hush".encode().decode("latin-1")})
        etag = reply.headers["ETag"] if server == "with no size" else reply.headers.pop("ETag")
        second = modified.setdefault(etag, len(modified))
        if server == "with an ETag":
            reply.headers["ETag"] = etag
        elif server == "with a time":
            reply.headers["Last-Modified"] = f"Mon, 01 Jan 2001 00:00:0{second} GMT"
        return replace(reply, is_chunked=server == "with no size")

    web.alter = alter
    source = f"x={web.url('latest?sig=hush')}"
    assert printed(home, "cat x", input=source) == f"old{server}"
    web.files[name] = b"new" + server.encode()
    with held_back(home) as later:
        job = home.client.submit("cat x", input=source, **later)
        web.files[name] = b"odd" + server.encode()
    state, reason = ending(job)
    assert (state, f"{web.url('latest?...')} has changed since the job" in reason) == ("failed", True)
    assert "hush" not in json.dumps(home.json("show", job.id)) + home.log()
    assert not [path for path in home.path.rglob("*") if path.is_file() and b"sig=hush" in path.read_bytes()]


def test_a_download_shows_its_progress_and_outlives_the_job_that_began_it(home, web):
    web.files["slow"], go_on = DATA, threading.Event()

    def stall(request, reply):
        if request.headers["Range"] is None:
            return replace(reply, cut_after=MIB)
        if request.headers["Range"] != "bytes=0-0":
            go_on.wait(60)
        return None

    web.alter, web.sent_bytes = stall, 0
    first, second = (home.client.submit("sha256sum < x", input=f"x={web.url('slow')}") for _ in "12")
    for job in (first, second):
        eventually(lambda job=job: "downloading the inputs: 1 MiB of 11 MiB" in (job.info().reason or ""))
    first.cancel()
    first.wait(timeout=60)
    go_on.set()
    assert ending(second) == ("succeeded", f"{SUM}  -\n")
    assert web.sent_bytes == len(DATA) + 2


def test_local_inputs_are_sent_though_ignored_and_are_pinned(home):
    subprocess.run(["git", "init", "-q"], check=True)
    home.write(".gitignore", "data/\n")
    home.write("data/a", "old")
    home.write("tracked/run.sh", "#!/bin/sh\necho ran").chmod(0o755)
    home.write("../outside/weights", "far")
    (home.work / "data/link").symlink_to("../../outside")
    inputs = ["--input", "data=data", "--input", "tracked=./tracked", "--input", "w=../outside/weights"]
    with held_back(home) as later:
        submitted = home.cli(
            "submit", *inputs, "--after", later["after"], "--", "cat data/a data/link/* w; tracked/*"
        )
        home.write("data/a", "new")
    assert "not sent" not in submitted.stderr
    assert ending(home.client.job(submitted.stdout.strip())) == ("succeeded", "oldfarfarran\n")

    result = home.cli("run", "--input", "tracked=data", "--", "cat tracked/a; touch out")
    assert (result.stdout, "does not see your own tracked" in result.stderr) == ("new", True)
    assert (home.work / "tracked/run.sh").exists()
