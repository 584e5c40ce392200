import base64
import hashlib
import itertools
import os
import random
import threading
import zlib
from dataclasses import replace
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

from tests.support.web import Reply, WebServer, etag_of
from tidemill.files import downloads, partial_download
from tidemill.files.downloads import (
    ChangedError,
    Download,
    DownloadError,
    StoppedError,
    UnreachableError,
    download,
)

DATA = random.Random(1).randbytes(100_000)
PARTS = [(0, 30_000), (30_000, 90_000), (90_000, 100_000)]
PART_MD5S = b"".join(hashlib.md5(DATA[start:end]).digest() for start, end in PARTS)
PARTS_ETAG = f'"{hashlib.md5(PART_MD5S).hexdigest()}-3"'


class Rig:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.progress = []
        self.signatures = itertools.count()
        server.files["key"] = DATA
        folder.mkdir()

    def sign(self, requests):
        queries = [urlencode({**each.query, "secret": next(self.signatures)}) for each in requests]
        names = [each.url.rpartition("/")[2] for each in requests]
        return [self.server.url(f"{name}?{query}") for name, query in zip(names, queries, strict=True)]

    def item(self, name="key"):
        data = self.server.files[name]
        return Download(f"s3://bucket/{name}", str(self.folder / name), len(data), etag_of(data))

    def run(self, items, stop=None):
        variables = {"SSL_CERT_FILE": str(self.server.certificate or "")}
        download(items, self.sign, self.progress.append, stop, variables)

    def fetch(self, **changes):
        self.run([replace(self.item(), **changes)])
        assert (os.listdir(self.folder), sum(self.progress)) == (["key"], len(DATA))
        return (self.folder / "key").read_bytes()

    def refusal(self, kind, **changes):
        with pytest.raises(kind) as caught:
            self.run([replace(self.item(), **changes)])
        assert os.listdir(self.folder) == []
        assert "secret" not in str(caught.value)
        return str(caught.value)


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(partial_download, "RANGE_BYTES", 16_000)
    monkeypatch.setattr(downloads, "FIRST_RETRY_S", 0.001)
    monkeypatch.setattr(downloads, "RENEWAL_PAUSE_S", 0.001)


@pytest.fixture
def rig(tmp_path):
    with WebServer() as server:
        yield Rig(server, tmp_path / "files")


@pytest.fixture
def tls_rig(tmp_path):
    with WebServer(tmp_path) as server:
        yield Rig(server, tmp_path / "files")


def serve_parts(request, reply, *, with_checksums=False):
    reply.headers["ETag"] = PARTS_ETAG
    for number in parse_qs(urlsplit(request.path).query).get("partNumber", ()):
        start, end = PARTS[int(number) - 1]
        reply.status, reply.body = 206, DATA[start:end]
        reply.headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(DATA)}"
        if with_checksums:
            crc = zlib.crc32(reply.body).to_bytes(4, "big")
            reply.headers["x-amz-checksum-crc32"] = base64.b64encode(crc).decode()


KINDS = {
    "plain": (lambda request, reply: None, {}),
    "by digest": (lambda request, reply: None, {"etag": "", "sha256": hashlib.sha256(DATA).hexdigest()}),
    "in one range": (lambda request, reply: None, {"has_ranges": False}),
    "in parts": (serve_parts, {"etag": PARTS_ETAG}),
    "in parts with checksums": (lambda *both: serve_parts(*both, with_checksums=True), {"etag": PARTS_ETAG}),
}


def test_many_files_arrive_with_each_byte_sent_once(rig):
    rig.server.files.update({f"small-{size}": DATA[:size] for size in range(300)})
    rig.run(map(rig.item, rig.server.files))
    assert {path.name: path.read_bytes() for path in rig.folder.iterdir()} == rig.server.files
    assert rig.server.sent_bytes == sum(rig.progress) == sum(map(len, rig.server.files.values()))


@pytest.mark.parametrize("kind", KINDS)
def test_a_broken_connection_goes_on_where_it_stopped(rig, kind):
    serve, changes = KINDS[kind]
    rig.server.alter = lambda request, reply: serve(request, reply) or replace(reply, cut_after=7_000)
    assert rig.fetch(**changes) == DATA
    assert rig.server.sent_bytes == len(DATA)


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_bytes_are_fetched_again_and_never_kept(rig, kind):
    serve, changes = KINDS[kind]

    def damage(request, reply):
        serve(request, reply)
        if next(damaged, False):
            reply.body = bytes([reply.body[0] ^ 1]) + reply.body[1:]

    rig.server.alter, damaged = damage, itertools.repeat(True)
    assert "does not match its checksum" in rig.refusal(DownloadError, **changes)
    damaged = iter([True])
    assert rig.fetch(**changes) == DATA


def test_a_server_without_ranges_is_read_again_from_the_start(rig):
    cuts = iter([10_000, 60_000, 20_000])
    rig.server.has_ranges = False
    rig.server.alter = lambda request, reply: replace(reply, cut_after=next(cuts, None))
    assert rig.fetch(has_ranges=False) == DATA


@pytest.mark.parametrize("refusal", [None, Reply(501), Reply(400)])
def test_a_store_that_serves_no_parts_is_read_in_ranges(rig, refusal):
    def without_parts(request, reply):
        reply.headers["ETag"] = PARTS_ETAG
        return refusal if "partNumber" in request.path else None

    rig.server.alter = without_parts
    assert rig.fetch(etag=PARTS_ETAG) == DATA


def test_an_etag_that_only_looks_like_an_md5_is_no_obstacle(tls_rig):
    headers = {"ETag": etag_of(b"other")}
    tls_rig.server.alter = lambda request, reply: reply.headers.update(headers)
    assert tls_rig.fetch(etag=headers["ETag"]) == DATA
    assert tls_rig.server.sent_bytes == 2 * len(DATA)
    headers["x-amz-server-side-encryption"] = "aws:kms"
    tls_rig.progress.clear()
    assert tls_rig.fetch(etag=headers["ETag"]) == DATA
    assert tls_rig.server.sent_bytes == 3 * len(DATA)


def test_expired_signatures_are_renewed_and_a_busy_store_is_asked_again(rig):
    busy = iter([Reply(503, body=b"<Code>SlowDown</Code>"), Reply(500)])

    def expire(request, reply):
        is_old = int(request.path.rpartition("=")[2]) < 7
        return Reply(403, body=b"<Code>AccessDenied</Code>") if is_old else next(busy, reply)

    rig.server.alter = expire
    assert rig.fetch() == DATA


@pytest.mark.parametrize(
    ("alter", "kind", "words"),
    [
        (lambda request, reply: Reply(404), ChangedError, "s3://bucket/key has been deleted"),
        (lambda request, reply: reply.headers.update(ETag='"new"'), ChangedError, "has changed"),
        (lambda request, reply: Reply(200, {"ETag": etag_of(DATA)}, b"short"), ChangedError, "has changed"),
        (lambda request, reply: Reply(503), UnreachableError, "503"),
        (lambda request, reply: replace(reply, cut_after=0), UnreachableError, "closed early"),
        (lambda request, reply: Reply(302, {"Location": request.path}), DownloadError, "redirects more"),
        (
            lambda request, reply: Reply(403, body=b"<Code>AccessDenied</Code>" + request.path.encode()),
            DownloadError,
            "403 AccessDenied",
        ),
    ],
)
def test_a_failure_names_its_cause_and_leaves_nothing(rig, monkeypatch, alter, kind, words):
    monkeypatch.setattr(downloads, "GIVE_UP_S", 0.05)
    monkeypatch.setattr(downloads, "GIVE_UP_AT_FIRST_S", 0.05)
    rig.server.alter = alter
    assert words in rig.refusal(kind)


def test_tls_is_neither_skipped_nor_left(tls_rig):
    tls_rig.server.alter = lambda request, reply: Reply(302, {"Location": "http://127.0.0.1:1/key"})
    assert "not https" in tls_rig.refusal(DownloadError)
    with pytest.raises(DownloadError, match="certificate is not trusted"):
        download([tls_rig.item()], tls_rig.sign, variables={})


def test_a_proxy_is_used_unless_the_host_is_excepted(rig):
    proxy = rig.server.url("").replace("//", "//me:word@")
    logins = set()
    rig.server.alter = lambda request, reply: logins.add(request.headers["Proxy-Authorization"])
    download([rig.item()], rig.sign, variables={"HTTP_PROXY": proxy})
    assert logins == {"Basic bWU6d29yZA=="}
    assert all(path.startswith("http://") for path, _ in rig.server.requests)
    download([rig.item()], rig.sign, variables={"HTTP_PROXY": proxy, "no_proxy": "127.0.0.1"})
    assert None in logins


def test_a_stop_ends_a_download_that_waits_for_the_server(rig):
    stop, over = threading.Event(), threading.Event()

    def stall(request, reply):
        if request.headers["Range"].endswith("99999"):
            stop.set()
            over.wait(60)

    rig.server.alter = stall
    with pytest.raises(StoppedError):
        rig.run([rig.item()], stop)
    over.set()
    assert os.listdir(rig.folder) == []
