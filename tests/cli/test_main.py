"""What needs no controller."""

import os
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import tidemill
from tidemill import cli
from tidemill.cli import job_options
from tidemill.cli.commands import submitting
from tidemill.config.jobs.option_table import JOB_OPTIONS


@pytest.mark.parametrize("name", cli.tidemill.list_commands(click.Context(cli.tidemill)))
def test_each_command_has_help(name):
    result = CliRunner().invoke(cli.tidemill, [name, "--help"])
    assert result.exit_code == 0, result.output
    assert f"Usage: tidemill {name}" in result.output


def test_version_and_help_leave_no_trace(home):
    assert home.cli("--version").stdout == f"tidemill {tidemill.__version__}\n"
    assert "tidemill run -- python train.py" in home.cli("--help").stdout
    assert not home.path.exists()


def test_run_loads_nothing_heavy():
    program = "import sys, tidemill.cli.commands.running, tidemill; tidemill.Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"asyncio", "botocore", "chardet", "numpy", "psutil", "pydantic", "ruamel"} & set(loaded)


def test_the_controller_loads_no_cloud_library_until_it_is_needed():
    program = "import sys, tidemill.api.server; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"asyncssh", "botocore"} & set(loaded)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["rnu"], "Did you mean 'run'"),
        (["run"], "missing"),
        (["run", "--gpu-count", "1", "true"], "--gpu-count"),
        (["run", "--cpus", "nan", "true"], "--cpus"),
        (["submit", "--memory", "-1G", "true"], "--memory"),
        (["submit", "--secret", "UNSET_ONE", "true"], "UNSET_ONE is not set"),
        (["submit", "--workdir", "nowhere", "true"], "no folder"),
        (["submit", "--after-any", "--", "true"], "no job to wait for"),
        (["submit", "-f", "nothing.yaml"], "nothing.yaml"),
        (["submit", "-f", "jobs.yaml", "--cpus", "2"], "--cpus belongs in the file"),
        (["wait", "--timeout", "soon", "1"], "--timeout"),
        (["down"], "--yes"),
    ],
)
def test_a_mistake_exits_2_and_starts_nothing(home, args, words):
    result = CliRunner().invoke(cli.tidemill, args)
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr
    assert not home.path.exists()


def parsed(*args):
    options = submitting.submit.make_context("submit", list(args)).params
    del options["file"], options["as_json"]
    return job_options.parse_job(options.pop("command"), options).spec


@pytest.mark.parametrize(
    ("args", "after", "after_any"),
    [
        ("--after a --after b", ("a", "b"), ()),
        ("--after a --after-any", (), ("a",)),
        ("--after-any --after a", (), ("a",)),
        ("--after a --after-any b --after-any=c", ("a",), ("b", "c")),
    ],
)
def test_after_any_is_a_flag_or_takes_a_job(args, after, after_any):
    spec = parsed(*args.split(), "--", "echo", "x")
    assert (spec.after, spec.after_any, spec.command) == (after, after_any, ("echo", "x"))


def test_options_after_the_command_are_the_commands():
    assert parsed("--cpus", "2", "prog", "--cpus", "3", "--", "-h").command == (
        "prog",
        "--cpus",
        "3",
        "--",
        "-h",
    )


def test_every_option_of_a_job_is_on_the_command_line():
    offered = {parameter.name for parameter in submitting.submit.params}
    assert {option.name for option in JOB_OPTIONS} - offered == {"hold", "idle_expiry"}


def test_a_closed_pipe_is_quiet(home):
    reader, writer = os.pipe()
    os.close(reader)
    assert home.cli("completion", "zsh", stdout=writer, code=141).stderr == ""
    os.close(writer)


def test_completion_offers_commands_and_options(home):
    def offered(line):
        env = {"_TIDEMILL_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": line.count(" ")}
        return home.cli(env=env).stdout.split()

    assert offered("tidemill su") == ["plain,submit"]
    assert offered("tidemill run --gp") == ["plain,--gpus", "plain,--gpu-memory"]
