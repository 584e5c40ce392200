import json

import jsonschema
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from tidemill.cli.commands.schemas import schema
from tidemill.config.jobs.jobs_file import read_jobs_file
from tidemill.config.loader import parse_config
from tidemill.model.errors import InputError

JOBS = """\
jobs:
  - name: 007
    command: [echo, no, on, 1.10, null, "{lr}"]
    each: grid.csv
    max-parallel: 2
    workdir: src
    after_any: no
    env: {DEBUG: off, VERSION: 1.10, EMPTY: }
  - {name: no, command: ./two words | wc, gpus: "A10G:4", memory: 8GiB, timeout: 1h}
  - {command: [./two words], after: [007, earlier-job], after_any: true}
"""
CONFIG = """\
pools:
  here: {provider: local, cpus: 4, memory: 8GiB}
  cloud: {provider: ec2, region: us-east-1, disk: {size: 200GiB}, efs: true, zones: us-east-1a, tags: {a: 1}}
queues: {default: [here, cloud]}
budget: {hourly_usd: 20, on_exceed: drain, per_user: 5}
"""


@pytest.fixture
def read(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "grid.csv").write_text("lr\n1e-3\n")

    def read(text, encoding="utf-8"):
        (tmp_path / "jobs.yaml").write_text(text, encoding)
        return read_jobs_file(tmp_path / "jobs.yaml")

    return read


def test_text_stays_text_and_paths_start_at_the_file(read, tmp_path):
    first, second, third = read(JOBS)
    assert (first.spec.name, first.spec.after_any) == ("007", ("no",))
    assert first.spec.command == ("echo", "no", "on", "1.10", "null", "{lr}")
    assert first.spec.env == {"DEBUG": "off", "VERSION": "1.10", "EMPTY": ""}
    assert (first.rows, first.workdir) == ((("1e-3",),), tmp_path / "src")
    assert (second.spec.shell, third.spec.shell) == (True, False)
    assert third.spec.after_any == ("007", "earlier-job")
    assert read(JOBS.replace("\n", "\r\n"), "utf-16") == [first, second, third]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "'jobs' is missing"),
        ("jobs: []", "at least one job"),
        ("jobs:\n- echo", r"line 2: jobs\[0\]: expected a mapping"),
        ("jobs:\n- command: a\n- name: b", r"line 3: jobs\[1\]: 'command' is missing"),
        ("jobs:\n- command: a\n  cpu: 2", "line 3: .*Did you mean 'cpus'"),
        ("jobs:\n- command: a\n  Max-Parallel: 2", "line 3: .*Add `array`"),
        ("jobs:\n- command:\n  - a\n  - {lr}", r"line 4: jobs\[0\].command\[1\]: .*quote"),
        (
            "jobs:\n- {name: a, command: x, after: b}\n- {name: b, command: x, after_any: a}",
            "cycle: a -> b -> a",
        ),
        (
            "jobs:\n- {name: a, command: x}\n- {name: a, command: x}\n- {command: x, after: a}",
            "line 4: .*several",
        ),
        ("jobs:\n" + "- {command: x, array: 200000}\n" * 2, "line 3: .*limit of 250,000"),
    ],
)
def test_a_bad_file_is_refused_with_the_line(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("file", "good", "mistakes"),
    [
        (
            "jobs",
            JOBS.replace("null", "x"),
            [("timeout", "timout"), ("8GiB", "lots"), ("command: ./", "name2: ./")],
        ),
        ("config", CONFIG, [("cpus", "region"), ("drain", "halt"), ("20,", "-1,"), ("provider: ec2, ", "")]),
    ],
    ids=["jobs", "config"],
)
def test_the_schema_agrees_with_the_checks(read, file, good, mistakes):
    validator = jsonschema.Draft202012Validator(json.loads(CliRunner().invoke(schema, [file]).stdout))
    validator.check_schema(validator.schema)
    check = read if file == "jobs" else parse_config
    check(good)
    validator.validate(YAML(typ="safe").load(good))
    for bad in (good.replace(*mistake) for mistake in mistakes):
        assert not validator.is_valid(YAML(typ="safe").load(bad))
        with pytest.raises(InputError):
            check(bad)
