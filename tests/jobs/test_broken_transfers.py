"""Files between a laptop and a team server, over a link that breaks."""

import contextlib
import os
import threading
from itertools import chain
from pathlib import Path

import pytest

from tests.support import eventually
from tests.support.servers import TEAM_CONFIG, TeamServer
from tests.support.tcp_proxy import DOWN, UP, TcpProxy

MIB = 1 << 20
SIZE_BYTES = 24 * MIB


class Team:
    def __init__(self, server, proxy, laptop):
        self.server, self.proxy, self.laptop = server, proxy, laptop

    def stalled(self, direction, *arguments, resent_bytes=0):
        """Starts a command, and returns it once half of the file has passed and no more does."""
        reached, self.go_on = threading.Event(), threading.Event()
        self.proxy.after(SIZE_BYTES // 2, direction, lambda _: (reached.set(), self.go_on.wait(60), b"")[2])
        command = self.laptop.start(*arguments)
        assert reached.wait(60)
        least_bytes = SIZE_BYTES // 2 - 2 * MIB - resent_bytes
        eventually(lambda: any(path.stat().st_size > least_bytes for path in self.partials()))
        return command

    def cut(self):
        self.proxy.cut()
        self.go_on.set()

    def partials(self):
        homes = self.server.home.path, self.server.home.path.parent / "laptop", self.laptop.work
        paths = [Path(at, name) for home in homes for at, *names in os.walk(home) for name in chain(*names)]
        return [path for path in paths if path.name.startswith(("partial-", ".tidemill-"))]

    def times_sent(self, direction):
        return self.proxy.bytes[direction] / SIZE_BYTES


@pytest.fixture
def team(make_home):
    with (
        contextlib.closing(TeamServer(make_home(TEAM_CONFIG))) as server,
        contextlib.closing(TcpProxy(("127.0.0.1", server.port))) as proxy,
    ):
        yield Team(server, proxy, make_home(env={**server.env("ada"), "TIDEMILL_URL": proxy.url}))


def test_a_run_goes_on_after_each_cut_and_shows_its_rate(team):
    data = os.urandom(SIZE_BYTES)
    (team.laptop.work / "in").write_bytes(data)
    for direction in (UP, DOWN):
        for part in (4, 16, 20):
            team.proxy.cut_after(part * MIB, direction)
    # What is still in the sockets' buffers at a cut is sent again.
    run = team.stalled(UP, "run", "cat in in | tail -c +2 | head -c 24M > out", resent_bytes=4 * MIB)
    line = run.stderr.readline()
    assert (
        line.startswith("tidemill: uploading the snapshot: ") and "of 24 MiB at " in line and "iB/s" in line
    )
    team.server.process.kill()
    team.server.process.wait()
    team.cut()
    team.server.start(team.server.port)
    assert run.wait(60) == 0, run.stderr.read()
    assert (team.laptop.work / "out").read_bytes() == data[1:] + data[:1]
    assert team.times_sent(UP) < 1.4 and team.times_sent(DOWN) < 1.4
    assert team.partials() == []


def test_the_next_command_goes_on_where_a_killed_one_was(team, tmp_path):
    data = os.urandom(SIZE_BYTES)
    (team.laptop.work / "in").write_bytes(data)
    team.stalled(UP, "submit", "cp in out").kill()
    team.cut()
    job = team.laptop.cli("submit", "cp in out").stdout.strip()
    team.laptop.cli("wait", job)
    team.stalled(DOWN, "fetch", job).kill()
    team.cut()
    assert os.listdir(team.laptop.work) == ["in"]
    team.laptop.cli("fetch", job)
    assert (team.laptop.work / "out").read_bytes() == data
    assert team.times_sent(UP) < 1.15 and team.times_sent(DOWN) < 1.15

    # What is damaged on the way, or while it waits for the rest, comes again.
    team.stalled(DOWN, "fetch", job, "--to", tmp_path / "again").kill()
    team.cut()
    with open(team.partials()[0], "r+b") as file:
        file.write(bytes(100))
    team.laptop.cli("fetch", job, "--to", tmp_path / "again")
    assert (tmp_path / "again/out").read_bytes() == data
    assert team.partials() == []
