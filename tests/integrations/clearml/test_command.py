"""Dry runs, mistakes, and two copies of the autoscaler."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.integrations.clearml.rig import autoscaler_file
from tidemill.cli import tidemill
from tidemill.integrations.clearml.worker_groups import PoolOptions, worker_groups_of
from tidemill.integrations.importers.clearml_file import read_clearml_file

EXAMPLE = Path(__file__).parents[3] / "examples/clearml/aws_autoscaler.yaml"


def invoke(rig, file, *options, env):
    arguments = [*map(str, rig.arguments(file)), *options]
    return CliRunner().invoke(tidemill, arguments, env={"HOME": str(rig.user_home), **env})


def test_a_dry_run_prices_the_backlog_and_changes_nothing(rig, clearml, home):
    clearml.enqueue("training", count=4)
    result = invoke(rig, EXAMPLE, "--dry-run", env=clearml.env)

    rows = [line.split() for line in result.stdout.splitlines()]
    assert rows[2] == ["training", "gpu", "g5.xlarge", "on-demand", "$1.01", "1", "0", "1"]
    assert "4 tasks waiting: it would start 3 workers." in result.stdout
    assert "It would create the queue reports." in result.stdout
    assert list(clearml.queues) == ["training"]
    assert os.listdir(home.path) == ["config.yaml"]


def test_a_dry_run_of_a_published_file_needs_no_server(rig):
    if "TIDEMILL_TEST_DATA" not in os.environ:
        pytest.skip("TIDEMILL_TEST_DATA is not set")
    result = invoke(
        rig, Path(os.environ["TIDEMILL_TEST_DATA"], "configs/clearml-example.yaml"), "--dry-run", env={}
    )
    assert result.stdout.count("g5.12xlarge") == 5
    assert "The waiting tasks are unknown" in result.output


@pytest.mark.parametrize(
    ("options", "conf", "env", "message"),
    [
        ([], "", {"CLEARML_API_SECRET_KEY": "wrong"}, "refuses the credentials"),
        ([], "agent {", {}, "extra_clearml_conf"),
        (["--dry-run", "--pool=her"], "", {}, "'here'"),
        (["--dry-run", "--cpus=many"], "", {}, "--cpus"),
    ],
)
def test_a_mistake_exits_2_before_anything_starts(rig, clearml, home, options, conf, env, message):
    result = invoke(rig, autoscaler_file({"q": [["small", 1]]}, conf=conf), *options, env=clearml.env | env)
    assert result.exit_code == 2
    assert message in result.output
    assert not home.path.joinpath("state.db").exists()


def test_any_names_give_distinct_jobs_and_pools(rig):
    queues = {"a:b": [["c", 1]], "a": [["b:c", 1], ["b c", 1], ["none", 0]], "q" * 300: [["c", 1]]}
    file = read_clearml_file(rig.arguments(autoscaler_file(queues))[-1])
    groups = worker_groups_of(file, PoolOptions(), {})
    names = {group.spec.name for group in groups}
    assert len(names) == len({group.pool for group in groups}) == 4


def test_two_copies_on_one_team_server_start_each_worker_once(rig, clearml, make_home):
    from tests.support.servers import TeamServer

    config = {"pools": {"here": {"provider": "local", "cpus": 4, "memory": "8GiB", "allow_remote": True}}}
    team = TeamServer(make_home(config))
    try:
        file = autoscaler_file({"q": [["small", 9]]}, script="exec sleep 60")  # so that no agent starts
        for _ in range(2):
            rig.start_locally(file, env={**team.env("ada"), "TIDEMILL_HOME": make_home().path})
        clearml.enqueue("q", count=3)
        rig.until(lambda: len(rig.events("starting")) == 6, "both copies to see three workers")
        assert len(team.home.client.jobs()) == 3
    finally:
        team.close()
