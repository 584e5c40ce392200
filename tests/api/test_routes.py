"""The routes, as a person with curl would use them."""

import csv
import hashlib
import http.client
import io
import json
import os

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually
from tidemill.api import limits
from tidemill.schema import wire


def digest_of(content):
    return hashlib.sha256(content).hexdigest()


def test_a_job_by_curl_runs_and_its_log_is_read_from_any_offset(server):
    job = server.finish("echo $GREETING; echo oops >&2; exit 3", name="a/b c?", env={"GREETING": "hello"})
    assert (job["state"], job["exit_code"]) == ("failed", 3)
    client = server.http("vi")
    logs = [
        client.get(f"/jobs/a%2Fb%20c%3F/logs/{part}").text
        for part in ("stdout", "stdout?offset=2", "stdout?offset=-3", "stdout?offset=99", "stderr")
    ]
    assert logs == ["hello\n", "llo\n", "lo\n", "", "oops\n"]


def test_bytes_that_are_not_utf_8_survive_in_arguments_variables_and_file_names(server):
    body = rb'{"command": ["sh", "-c", "printf %s \"$0$V\" | tee \"$0\"", "\udcff"], "env": {"V": "\udce9"}}'
    client = server.http("ada")
    (job,) = client.post("/jobs", content=body).json()["ids"]
    assert client.get(f"/jobs/{job}/wait").json()["command"][-1] == "\udcff"
    assert client.get(f"/jobs/{job}/logs/stdout").content == b"\xff\xe9"
    assert client.get(f"/jobs/{job}/file?path=%FF").content == b"\xff\xe9"
    assert client.get("/jobs.csv").status_code == 200


def test_a_resent_submission_is_one_job_but_another_users_key_is_their_own(server):
    def ids(user):
        return (
            server.http(user)
            .post("/jobs", json={"command": "true"}, headers={"Idempotency-Key": "k"})
            .json()["ids"]
        )

    assert ids("ada") == ids("ada") != ids("bo")


def test_pages_cover_every_job_once(server):
    array = server.finish("true", array=7)["id"]
    ids, query = [], {"array_id": array, "limit": 3}
    while (page := server.http("vi").get("/jobs", params=query).json())["next"]:
        ids += [job["id"] for job in page["jobs"]]
        query["cursor"] = page["next"]
    assert ids + [job["id"] for job in page["jobs"]] == [f"{array}.{index}" for index in range(7)]


@pytest.mark.parametrize(
    ("line", "body", "status", "words"),
    [
        ("GET /jobs?limit=0", None, 400, "limit"),
        ("GET /jobs?state=asleep", None, 400, "queued"),
        ("GET /jobs?cursor=%FF", None, 400, "cursor"),
        ("GET /jobs/1/wait?timeout_s=nan", None, 400, "timeout_s"),
        ("GET /jobs/absent/logs/stdout", None, 404, "absent"),
        ("DELETE /jobs", None, 405, "GET, POST"),
        ("POST /jobs", "{", 400, "not valid JSON"),
        ("POST /jobs", "[]", 400, "object"),
        ("POST /jobs", '{"command": "true", "cpus": 64}', 400, "64"),
        (
            "POST /submissions",
            '{"requests": [{"spec": {"command": ["true"], "retries": -1}}]}',
            400,
            "retries",
        ),
        ("POST /cancellations", '{"jobs": ["\\udcff"]}', 404, "job"),
        ("POST /blobs/missing", '{"digests": ["../config.yaml"]}', 400, "SHA-256"),
    ],
)
def test_a_mistake_is_named(server, line, body, status, words):
    response = server.http("ada").request(*line.split(), content=body)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    for line, limit in [
        ("POST /submissions", wire.MAX_JSON_BYTES),
        (f"PUT /blobs/{'0' * 64}", limits.MAX_UPLOAD_BYTES),
    ]:
        method, path = line.split()
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=10)
        headers = {"Authorization": f"Bearer {server.tokens['ada']}", "Content-Length": str(limit + 1)}
        connection.request(method, wire.API + path, headers=headers)
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["kind"]) == (413, "too-large")
        connection.close()


def test_a_chunked_body_is_held_to_the_limit_too(server):
    response = server.http("ada").post("/jobs", content=(b" " * 65536 for _ in range(20)))
    assert (response.status_code, "1 MiB" in response.text) == (413, True)


def test_blobs_go_up_and_down_alone_and_in_batches(server):
    client = server.http("ada")
    large, *small = contents = [os.urandom(3 << 20), b"", os.urandom(10), os.urandom(700_000)]
    digests = {"digests": [digest_of(content) for content in contents]}
    framed = [wire.blob_header(digest_of(content), len(content)) + content for content in contents]
    assert client.post("/blobs/download", json=digests).status_code == 404
    assert client.put(f"/blobs/{digest_of(large)}", content=large).status_code == 204
    missing = client.post("/blobs/missing", json=digests).json()["digests"]
    assert digest_of(large) not in missing and digest_of(small[1]) in missing
    assert client.post("/blobs", content=iter(framed[1:])).status_code == 204
    assert client.get(f"/blobs/{digest_of(large)}").content == large
    assert client.post("/blobs/download", json=digests).content == b"".join(framed)


def test_a_wrong_cut_or_abandoned_upload_leaves_nothing(server):
    client, digest = server.http("ada"), digest_of(b"never whole")
    assert client.put(f"/blobs/{digest}", content=b"other").status_code == 400
    assert client.post("/blobs", content=wire.blob_header(digest, 11) + b"never").status_code == 400
    assert client.post("/blobs", content=b"x" * 500).status_code == 400
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("PUT", f"/api/v1/blobs/{digest}", b"never", {**client.headers, "content-length": "11"})
    eventually(lambda: list(server.home.path.glob("blobs/partial-*")), "the upload to begin")
    connection.close()
    eventually(lambda: not list(server.home.path.glob("blobs/partial-*")), "the part to be dropped")
    assert client.get(f"/blobs/{digest}").status_code == 404


def test_outputs_and_logs_are_downloads_that_never_render(server):
    job = server.finish(
        "echo '<script>1</script>' | tee page.html 'a\"b.svg'; ln -s page.html link", array=2, name="sweep"
    )["id"]
    client = server.http("vi")
    first = client.get(f"/jobs/{job}/files?limit=3").json()
    rest = client.get(f"/jobs/{job}/files?cursor={first['next']}").json()
    paths = [file["path"] for file in first["files"] + rest["files"]]
    assert (paths, rest["next"]) == (
        [f"sweep.{n}/{name}" for n in "01" for name in ('a"b.svg', "page.html")],
        None,
    )
    downloads = [client.get(f"/jobs/{job}/file", params={"path": path}) for path in paths]
    for response in [*downloads, client.get(f"/jobs/{job}.0/logs/stdout")]:
        assert response.text == "<script>1</script>\n"
        assert response.headers["content-type"] == "application/octet-stream"
        assert response.headers["content-disposition"].startswith("attachment; filename*=")
        assert response.headers["x-content-type-options"] == "nosniff"
        assert "sandbox" in response.headers["content-security-policy"]
    for path in ("sweep.0/link", "../config.yaml", ""):
        assert client.get(f"/jobs/{job}/file", params={"path": path}).status_code == 404


def test_the_csv_export_keeps_a_name_from_being_a_formula(server):
    job = server.finish("true", name="=1+1")["id"]
    rows = csv.DictReader(io.StringIO(server.http("vi").get("/jobs.csv", params={"name": "=1"}).text))
    found = [(row["id"], row["name"], row["state"], row["cost_is_estimate"]) for row in rows]
    assert found == [(job, "'=1+1", "succeeded", "False")]


def test_a_secret_reaches_the_job_and_no_reply_or_log(server):
    job = server.finish('test "${#KEY}" = 12', secret={"KEY": "hush-hush-42"})
    assert job["state"] == "succeeded"
    client = server.http("root-admin")
    texts = [
        client.get(path).text
        for path in (f"/jobs/{job['id']}", "/jobs", "/jobs.csv", "/events", "/status", "/tokens")
    ]
    texts.append(client.post("/jobs", json={"command": "true", "secret": {"KEY": "hush-hush-42\0"}}).text)
    for secret in ("hush-hush-42", *server.tokens.values()):
        assert secret not in "".join([*texts, server.home.log()])


def metrics(server):
    families = text_string_to_metric_families(server.http("vi", prefix="").get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_follow_the_work(server):
    before = metrics(server)
    server.finish("true")
    after = metrics(server)
    assert all(name.startswith("tidemill_") for name, *_ in after)
    for key in [("tidemill_jobs", "succeeded"), ("tidemill_job_wait_seconds_count",)]:
        assert after[key] == before[key] + 1
    assert after["tidemill_step_seconds_count",] > before["tidemill_step_seconds_count",]
    assert (after["tidemill_nodes", "ready"], after["tidemill_spend_usd", "day"]) == (1, 0)


def test_a_follower_that_leaves_is_forgotten(server):
    job = server.submit("echo up; sleep 60")
    with server.http("vi").stream("GET", f"/jobs/{job}/logs/stdout?follow=true") as log:
        lines = log.iter_lines()
        assert next(lines) == "up"
        assert metrics(server)["tidemill_http_open_requests",] == 2
    eventually(lambda: metrics(server)["tidemill_http_open_requests",] == 1, "the stream to close")
    server.http("ada").post("/cancellations", json={"jobs": [job]})
