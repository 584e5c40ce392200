"""The commands through TIDEMILL_URL, with TLS, from a home of their own."""

import contextlib

from tests.support.servers import TEAM_CONFIG, TeamServer


def test_a_run_rides_out_a_restart_of_the_server(make_home, tmp_path):
    with contextlib.closing(TeamServer(make_home(TEAM_CONFIG), tls=True)) as server:
        laptop = make_home(env=server.env("ada"))
        laptop.write("in", "data")
        run = laptop.start(
            "run", f"echo before; until test -e {tmp_path}/go; do sleep 0.05; done; tee out < in"
        )
        assert run.stdout.readline() == "before\n"
        server.process.terminate()
        server.process.wait(30)
        (tmp_path / "go").touch()
        server.start(server.port)
        assert (run.communicate(timeout=60)[0], run.returncode) == ("data", 0)
        assert (laptop.work / "out").read_text() == "data"

        assert "TIDEMILL_CA_FILE" in laptop.cli("jobs", env={"TIDEMILL_CA_FILE": None}, code=1).stderr
        assert "token" in laptop.cli("run", "true", env={"TIDEMILL_TOKEN": "wrong"}, code=125).stderr
        assert "admin" in laptop.cli("down", "--yes", code=1).stderr
        laptop.cli("down", "--yes", env=server.env("root-admin"))
        assert server.process.wait(30) == 0
