"""Slips that a newcomer makes, and what they are told."""

import json

import pytest
from click.testing import CliRunner

from tests.docs.pages import ROOT
from tidemill.cli import tidemill
from tidemill.cli.controller_variables import describe_mismatch
from tidemill.config.home import Home
from tidemill.config.loader import parse_config
from tidemill.core.jobs.attempts import reason_for
from tidemill.model.jobs import Ending, Outcome


def invoke(*arguments):
    return CliRunner().invoke(tidemill, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ls"], "Did you mean 'jobs'"),
        (["help"], "Did you mean '--help'"),
        (["submit", "jobs.yaml"], "submit -f"),
        (["run", "jobs.yaml"], "submit -f"),
        (["init", "ec2", "--region", "us-east1"], "error: --region: expected a region"),
    ],
)
def test_a_slip_gets_its_cure(home, arguments, words):
    home.write("jobs.yaml", "jobs: [{command: 'true'}]")
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr
    assert not home.path.exists()


def test_import_and_schema_take_json():
    imported = invoke("import", "clearml", "--json", ROOT / "examples/clearml/aws_autoscaler.yaml")
    assert "training" in parse_config(json.loads(imported.stdout)["yaml"]).queues
    assert "jobs" in json.loads(invoke("schema", "jobs", "--json").stdout)["properties"]


def test_a_mistyped_home_id_is_not_passed_over_in_silence(cloud, home):
    result = invoke("down", "--yes", "--home-id", "0123456789ab", "--region", "us-east-1")
    assert result.exit_code == 0
    assert "no machine has the home id 0123456789ab" in result.stderr


def test_doctor_notices_keys_that_were_exported_after_the_controller_started(home, monkeypatch):
    pid = home.client.status().pid
    assert describe_mismatch(Home.from_env(), ["AWS_ACCESS_KEY_ID"]) is None
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "exported-later")
    home.configure({"pools": {"cloud": {"provider": "ec2", "region": "us-east-1", "profile": "absent"}}})
    finding = json.loads(invoke("doctor", "--json").stdout)["findings"][0]
    assert (finding["check"], finding["status"]) == ("controller", "warning")
    assert "AWS_ACCESS_KEY_ID" in finding["message"]
    assert f"`kill {pid}`" in finding["message"]
    assert "exported-later" not in finding["message"]


@pytest.mark.parametrize(
    ("outcome", "exit_code", "detail", "reason"),
    [
        (Outcome.INTERRUPTED, 143, "its spot machine was reclaimed", "its spot machine was reclaimed"),
        (Outcome.TIMED_OUT, 143, "it ran for longer than 1s", "it ran for longer than 1s"),
        (Outcome.SETUP_FAILED, 1, "no pip", "its setup failed: no pip"),
        (Outcome.EXITED, 127, "", "it exited with code 127, which means that a command was not found"),
    ],
)
def test_a_reason_is_given_once_and_in_plain_words(outcome, exit_code, detail, reason):
    assert str(reason_for(Ending(outcome, exit_code, 0.0, detail))) == reason


def test_run_tells_of_an_output_pattern_that_missed_and_of_a_broken_config(home):
    assert home.cli("run", "--output", "*.pt", "--", "touch", "model.pt").stderr == ""
    assert (
        "no file that --output matches" in home.cli("run", "--output", "*.pth", "--", "touch", "a.pt").stderr
    )
    home.configure("pools: {here: {provider: locl}}")
    assert "Did you mean 'local'" in home.cli("run", "--", "true").stderr


def test_a_misnamed_config_is_not_passed_over(home):
    home.configure("budget: {hourly_usd: 1}")
    (home.path / "config.yaml").rename(home.path / "config.yml")
    result = invoke("doctor")
    assert result.exit_code == 2
    assert "Rename it to config.yaml" in result.stderr


def test_submit_says_what_a_new_config_cannot_rent(cloud, home):
    cloud.sell_only("c6a.large", "p4d.24xlarge", "t3.micro")
    invoke("init", "ec2", "--region", "us-east-1")
    assert "raise budget.hourly_usd" in invoke("submit", "--gpus", 8, "--", "true").stderr
    affordable = invoke("submit", "--", "true")
    assert (affordable.exit_code, "budget" in affordable.stderr) == (0, False)
    assert "burstable" in invoke("submit", "--instance-type", "t3.micro", "--", "true").stderr
