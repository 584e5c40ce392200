"""The config's `storage`, with nodes that count as rented."""

import json
import os
import shutil
import socket
import ssl
import time

from tests.buckets.helpers import MIB, assert_no_signature_was_kept, digest, is_in_home, noise, noise_command
from tests.support import eventually
from tests.support.servers import make_certificate
from tests.support.tcp_proxy import UP, http_reply
from tidemill.config.home import Home
from tidemill.controller.home.identity import read_home_id


def folder_of(home):
    return f"shared/tidemill-{read_home_id(Home(home.path))}/"


def stored(s3, home):
    return {key.rpartition("/")[2] for key in s3.keys(folder_of(home))}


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
    data, model, frozen = noise(20 * MIB, 1), noise(10 * MIB, 2), noise(3 * MIB, 3)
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
    proxy.cut_after(12 * MIB, UP)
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
    home.write("large.bin", noise(20 * MIB))
    proxy.cut_after(4 * MIB, UP, stay_down=True)
    submitting = home.start("submit", "true")
    eventually(lambda: proxy.is_down)
    submitting.kill()
    proxy.is_down = False
    assert own + digest(noise(20 * MIB)) in s3.uploads()

    # A copy has the rows of the original, but the objects are not its own.
    other.cli("down", "--yes")
    copy = storage_home(retention="1s")
    shutil.copytree(
        other.path, copy.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("config.yaml", "*.sock")
    )
    copy.cli("status")
    copy.cli("run", "--no-workdir", "--pool", "here", "true")

    live = [own + digest(each) for each in (b"the same in both", b"of a job that still runs", b"result\n")]
    others = [folder_of(other) + digest(each) for each in (b"the same in both", b"result\n")]
    expected = sorted([*foreign, *others, *live, "shared/kept/p.txt"])

    def is_pruned():
        """A controller prunes soon after its start, and then seldom."""
        home.kill_controller()
        home.cli("jobs")
        time.sleep(3)
        return (s3.keys(), s3.uploads()) == (expected, [f"{own}someone-elses"])

    eventually(is_pruned, lambda: (set(s3.keys()) ^ set(expected), s3.uploads()), timeout_s=60, interval_s=0)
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
