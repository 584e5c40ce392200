"""A new job option is one declaration and one use: shown on a copy of the package that has a toy one."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tidemill
from tests.support.homes import TempHome
from tests.support.servers import TEAM_CONFIG, TeamServer
from tests.upgrades.releases import importing_from
from tidemill.api.job_options import request_from_options
from tidemill.config.jobs.option_table import JOB_OPTIONS
from tidemill.config.jobs.syntaxes import SYNTAXES
from tidemill.model.errors import InputError

DECLARATION = '    warm_up_s: float = option("attempts", "duration", "A toy.", 30.0, (1, 3600))\n'
USE = '    env["WARM_UP"] = f"{start.warm_up_s:g}"\n'
HELP = "A toy. Default: 30s."
OUT_OF_BOUNDS = "expected a duration from 1s to 1h"
COMMAND = "echo $WARM_UP"


def insert(path, before, line):
    above, below = path.read_text().split(before)
    path.write_text(above + line + before + below)


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    """The `env` with which a command has the toy option."""
    package = shutil.copytree(Path(tidemill.__file__).parent, tmp_path_factory.mktemp("toy") / "tidemill")
    insert(package / "common/agent_options.py", "    timeout_s:", DECLARATION)
    insert(package / "agent/attempts/environment.py", "    return env\n", USE)
    return importing_from(package.parent)


@pytest.fixture(scope="module")
def server(tmp_path_factory, with_toy):
    home = TempHome(tmp_path_factory.mktemp("h"), TEAM_CONFIG, env=with_toy)
    with contextlib.closing(home), contextlib.closing(TeamServer(home)) as server:
        yield server


def seen_by_the_agent(server, job_id):
    assert server.http("ada").get(f"/jobs/{job_id}/wait").json()["state"] == "succeeded"
    return server.home.cli("logs", job_id).stdout.strip()


def test_it_is_a_flag_with_help_a_default_and_bounds(server):
    home = server.home
    assert f"--warm-up DURATION {HELP}" in " ".join(home.cli("run", "--help").stdout.split())
    assert home.cli("run", COMMAND).stdout == "30\n"
    job_id = home.submit("--warm-up", "2m", COMMAND)
    assert seen_by_the_agent(server, job_id) == "120"
    assert home.json("show", job_id)["options"] == {"warm_up": "2m"}
    assert f"--warm-up: {OUT_OF_BOUNDS}" in home.cli("submit", "--warm-up", "2h", COMMAND, code=2).stderr


def test_it_is_a_key_of_a_jobs_file_of_its_schema_and_of_a_project(server):
    home = server.home
    jobs = home.write("jobs.yaml", f"jobs: [{{command: {COMMAND}, warm-up: 3m}}]")
    assert seen_by_the_agent(server, home.submit("-f", jobs)) == "180"
    entry = json.loads(home.cli("schema", "jobs").stdout)["properties"]["jobs"]["items"]
    assert entry["properties"]["warm_up"]["description"] == HELP
    project = home.write("project/tidemill.toml", 'warm-up = "4m"').parent
    assert home.cli("run", COMMAND, cwd=project).stdout == "240\n"


def test_it_is_an_argument_in_python(server):
    script = f"import tidemill; print(tidemill.Client().submit({COMMAND!r}, warm_up=300).id)"
    home = server.home
    job_id = subprocess.check_output(
        [sys.executable, "-c", script], env=home.environ(), cwd=home.work, text=True
    )
    assert seen_by_the_agent(server, job_id.strip()) == "300"


def test_the_api_describes_it_and_holds_every_client_to_its_bounds(server):
    http = server.http("ada")
    document = http.get("/openapi.json").json()
    body = document["paths"]["/api/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    described = body["properties"]["warm_up"]
    assert (described["description"], described["minimum"], described["maximum"]) == (HELP, 1, 3600)
    assert document["components"]["schemas"]["JobSpec"]["properties"]["warm_up_s"]["type"] == "number"

    def as_spec(seconds):
        spec = {"command": [COMMAND], "shell": True, "warm_up_s": seconds}
        return http.post("/submissions", json={"requests": [{"spec": spec}]})

    assert seen_by_the_agent(server, server.submit(COMMAND, warm_up="6m")) == "360"
    assert seen_by_the_agent(server, as_spec(420).json()["ids"][0]) == "420"
    for refused in (
        as_spec(0.5),
        as_spec(3601),
        http.post("/jobs", json={"command": "true", "warm_up": "2h"}),
    ):
        assert refused.status_code == 400
        assert refused.json()["error"]["message"].startswith(f"warm_up: {OUT_OF_BOUNDS}")


def test_it_is_read_back_from_the_store_after_a_restart(server):
    blocker = server.submit("sleep 600", cpus=4)
    waiting = server.submit(COMMAND, warm_up="8m")
    server.process.kill()
    server.process.wait()
    server.start()
    assert server.http("ada").get(f"/jobs/{waiting}").json()["state"] == "queued"
    server.home.cli("cancel", blocker)
    assert seen_by_the_agent(server, waiting) == "480"


def test_a_busy_agent_that_lacks_it_gets_no_new_job_and_finishes_its_own(home, with_toy, tmp_path):
    busy = home.start("run", f"echo before; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo after")
    assert busy.stdout.readline() == "before\n"
    assert home.cli("run", "--warm-up", "2m", COMMAND, env=with_toy).stdout == "120\n"
    (tmp_path / "go").touch()
    assert (busy.communicate(timeout=60)[0], busy.returncode) == ("after\n", 0)


@pytest.mark.parametrize("name", [each.name for each in JOB_OPTIONS if SYNTAXES[each.syntax].names_files])
def test_no_option_makes_the_server_read_a_file_of_its_own(name, tmp_path):
    with pytest.raises(InputError, match=rf"{name}: (only the tidemill command|give a list)"):
        request_from_options({"command": "true", name: str(tmp_path)})
