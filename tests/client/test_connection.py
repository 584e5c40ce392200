"""The client against a scripted server, which breaks off where a test wants it to."""

import contextlib
import hashlib
import socket
import threading

import pytest

from tidemill.client import blobs
from tidemill.client.connection import Connection, LinkError
from tidemill.client.following import read_log
from tidemill.model.errors import InputError, NotFoundError, StoreError, TidemillError

CHUNKED = b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"


def reply(body, status=200, length=None):
    head = f"HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length or len(body)}\r\n\r\n"
    return head.encode() + body


def refusal(kind, status):
    return reply(b'{"error": {"kind": "%s", "message": "because"}}' % kind.encode(), status)


@pytest.fixture
def scripted():
    """Answers one connection with each reply, and gives a Connection and the list of requests."""
    listener, requests = socket.create_server(("127.0.0.1", 0)), []

    def serve(replies):
        for answer in replies:
            with contextlib.suppress(OSError), listener.accept()[0] as peer:
                requests.append(peer.recv(65536).decode())
                peer.sendall(answer)

    def start(*replies):
        threading.Thread(target=serve, args=(replies,), daemon=True).start()
        return Connection(url=f"http://127.0.0.1:{listener.getsockname()[1]}/under/", token="t0k\n"), requests

    with listener:
        yield start


def test_a_lost_reply_is_asked_for_again_with_the_same_key(scripted):
    connection, requests = scripted(reply(b"1"), b"", refusal("too-fast", 429), reply(b"2"))
    assert [connection.post("/submissions"), connection.post("/submissions")] == [1, 2]
    assert requests[0] != requests[1] == requests[2] == requests[3]
    assert requests[0].startswith("POST /under/api/v1/submissions ")
    assert "Authorization: Bearer t0k\r\n" in requests[0]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (refusal("not-found", 404), NotFoundError),
        (refusal("store", 503), StoreError),
        (reply(b"<html>"), TidemillError),
    ],
)
def test_a_refusal_is_raised_at_once(scripted, answer, error):
    connection, requests = scripted(answer, reply(b"1"))
    with pytest.raises(error):
        connection.get("/status")
    assert len(requests) == 1


def test_a_broken_log_resumes_at_its_offset(scripted):
    connection, requests = scripted(CHUNKED + b"2\r\nab\r\n9\r\ncd", CHUNKED + b"1\r\ne\r\n0\r\n\r\n")
    assert b"".join(read_log(connection, "a/b", "stdout", attempt=1, rank=0, follow=True)) == b"abcde"
    assert "/jobs/a%2Fb/logs/stdout?attempt=1&rank=0&offset=4&follow=true " in requests[1]


def test_a_broken_download_gives_each_byte_once(scripted):
    connection, _ = scripted(reply(b"abc", length=6), reply(b"{}"), reply(b"abcdef"))
    assert b"".join(blobs.stream(connection, hashlib.sha256(b"abcdef").hexdigest())) == b"abcdef"


def test_a_server_that_was_never_there_fails_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(LinkError, match=r"refused.*TIDEMILL_URL"):
            Connection(url=f"http://127.0.0.1:{unused.getsockname()[1]}").get("/status")


@pytest.mark.parametrize(
    "url", ["localhost:80", "ftp://localhost:1", "http://", "http://localhost:x", "http://a:b@localhost"]
)
def test_a_malformed_url_is_named(url):
    with pytest.raises(InputError, match="TIDEMILL_URL"):
        Connection(url=url)
