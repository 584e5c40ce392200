"""What a change makes of a spec: the same as a submit with those options."""

import dataclasses
import json
from datetime import timedelta

import pytest

from tidemill import InputError
from tidemill.config.jobs.changes import differences, read_change
from tidemill.config.jobs.parsing import parse_options


def spec_with(options):
    return parse_options("true", {"no_workdir": True, **options}).spec


@pytest.mark.parametrize(
    ("first", "change", "unset", "as_if"),
    [
        ({}, {"cpus": "4"}, [], {"cpus": 4}),
        ({"memory": "3GiB"}, {"cpus": 4}, [], {"cpus": 4, "memory": "3GiB"}),
        ({"cpus": 4}, {"gpu": "L4:2"}, [], {"cpus": 4, "gpus": "L4:2"}),
        ({"gpus": 1, "gpu_memory": "24GiB"}, {"gpus": 0}, [], {"gpus": 0}),
        ({"gpus": 1, "gpu_memory": "24GiB"}, {}, ["gpus"], {}),
        ({}, {"gpu-memory": "24GiB"}, [], {"gpu_memory": "24GiB"}),
        ({"cpus": 2, "memory": "9GiB"}, {}, ["memory"], {"cpus": 2}),
        (
            {"cpus": 2, "timeout": "1h", "pool": "a"},
            {"queue": "b"},
            ["cpus", "timeout", "pool"],
            {"queue": "b"},
        ),
        ({"resumable": True, "grace": 5}, {}, ["grace"], {"resumable": True}),
        ({"exclusive": True}, {"exclusive": False, "nodes": 3}, [], {"exclusive": False, "nodes": 3}),
    ],
)
def test_it_gives_what_a_submit_would(first, change, unset, as_if):
    changed, expected = read_change(change, unset).applied_to(spec_with(first)), spec_with(as_if)
    assert changed == expected
    assert json.loads(changed.options) == json.loads(expected.options)


@pytest.mark.parametrize("has_record", [True, False], ids=["typed", "from a client that kept no record"])
@pytest.mark.parametrize(
    ("name", "given", "shown"),
    [
        *((name, 12.0, "12s") for name in ("timeout", "queue_timeout", "grace", "keep_on_failure")),
        ("max_gpu_idle", 600, "10m"),
        ("timeout", timedelta(days=1, hours=1), "25h"),
        *((name, 3 << 30, "3 GiB") for name in ("memory", "scratch", "gpu_memory")),
        ("gpus", 2, 2),
        ("gpus", "L4:2", "L4:2"),
        ("cpus", 2.0, 2),
        ("nodes", 2, 2),
        ("retries", 2, 2),
    ],
)
def test_a_former_value_is_shown_with_its_unit_and_no_needless_fraction(name, given, shown, has_record):
    before = spec_with({"gpus": 1, name: given})
    before = before if has_record else dataclasses.replace(before, options="")
    former = differences(before, read_change({}, [name]).applied_to(before))[0][name]
    assert (former, type(former)) == (shown, type(shown))


def test_the_differences_are_as_they_were_typed():
    before = spec_with({"memory": "2GiB", "priority": 1})
    after = read_change({"memory": "8GiB", "timeout": "2h"}).applied_to(before)
    assert differences(before, after) == (
        {"memory": "2GiB", "timeout": None},
        {"memory": "8GiB", "timeout": "2h"},
    )


@pytest.mark.parametrize(
    ("change", "unset", "words"),
    [
        ({"image": "x"}, [], "'image' is not among"),
        ({"env_file": "/etc/hostname"}, [], "'env_file' is not among"),
        ({"dry_run": True}, [], "'dry_run' is not among"),
        ({}, ["nothing"], "'nothing' is not among"),
        ({"memry": "1GiB"}, [], "--memry: unknown option.*memory"),
        ({"timeout": "soon"}, [], "--timeout"),
        ({"timeout": "1h"}, ["timeout"], "both given and unset"),
    ],
)
def test_a_bad_change_names_its_cause(change, unset, words):
    with pytest.raises(InputError, match=words):
        read_change(change, unset)
