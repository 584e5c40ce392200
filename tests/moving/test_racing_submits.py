"""A request that was made for a controller on this computer, which moves before it has answered."""

import pytest

from tidemill import Client
from tidemill.client import connection, moved_controller
from tidemill.client.connection import Connection, LinkError
from tidemill.client.local_controller import starting
from tidemill.config.controller_record import HOST, PlaceAddress

COMMAND = 'echo "${ONLY_HERE:-absent} $PATH"; exit 1'


@pytest.fixture
def move_at(shared_home, monkeypatch):
    """The same controller plays both parts. It counts as moved once a request to the route has broken off."""
    shared_home.client.status()
    monkeypatch.setenv("ONLY_HERE", "present")
    monkeypatch.setenv("PATH", "/only/here", prepend=":")
    monkeypatch.setattr(moved_controller, "dial", lambda home, *_: starting.dial(home, 10))
    real_open, place = Connection.open, PlaceAddress(HOST, "server", "server", python="python")

    def arrange(route, *, is_committed=False):
        def open_or_move(self, method, path, *given, **named):
            if path != route or self.place:
                return real_open(self, method, path, *given, **named)
            if is_committed:
                with real_open(self, method, path, *given, **named) as reply:
                    reply.read()
            monkeypatch.setattr(connection, "moved_to", lambda home: place)
            raise LinkError("it hung up")

        monkeypatch.setattr(Connection, "open", open_or_move)

    return arrange


def test_a_submit_leaves_this_computers_variables_behind(shared_home, move_at):
    move_at("/submissions")
    log = Client(shared_home.path).submit(COMMAND).wait(30).logs()
    assert log.startswith("absent") and "/only/here" not in log


def test_a_submit_that_moved_with_the_home_is_not_made_twice(shared_home, move_at):
    move_at("/submissions", is_committed=True)
    job = (client := Client(shared_home.path)).submit("true", name="raced").wait(30)
    assert [each.id for each in client.jobs(name="raced")] == [job.id]


def test_a_retry_leaves_them_behind_too(shared_home, move_at, monkeypatch):
    job = Client(shared_home.path).submit(COMMAND).wait(30)
    sent, real_call = [], Connection.call
    move_at("/retries")

    def call(self, method, path, body=None, **named):
        reply = real_call(self, method, path, body, **named)
        sent.extend([body] * (path == "/retries"))
        return reply

    monkeypatch.setattr(Connection, "call", call)
    assert job.retry(current_code=True) == [job.id]
    assert ["inherited" in body for body in sent] == [False]
    job.wait(30)
