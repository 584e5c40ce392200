import dataclasses

import pytest
from pydantic import ValidationError

from tidemill.api.bodies import MAX_INTEGER, body_adapter, read_body
from tidemill.model import errors
from tidemill.model.inputs import InputSummary
from tidemill.model.resources import Resources
from tidemill.model.spec import JobRequest, JobSpec
from tidemill.schema import wire

NOT_UTF_8 = b"caf\xe9 \xff\xfe".decode("utf-8", "surrogateescape")


def across(request):
    return read_body(JobRequest, wire.loads(wire.dumps(wire.request_to_json(request))))


def test_every_field_of_a_request_survives_with_its_odd_bytes():
    samples = {
        str: NOT_UTF_8 + "😀",
        bool: True,
        int: 7,
        float: 1.5,
        type(None): 2.5,
        tuple: ("a", NOT_UTF_8),
    }
    values = {field.name: samples.get(type(field.default)) for field in dataclasses.fields(JobSpec)}
    values.update(
        command=("echo", NOT_UTF_8), need=Resources(500, 1 << 40, 250, 3, "A10G"), env={"K": NOT_UTF_8}
    )
    values.update(umask=0o027, git_dirty=True, input_summary=InputSummary("a", "b", 7))
    request = JobRequest(JobSpec(**values), (("1", NOT_UTF_8),), {"KEY": NOT_UTF_8})
    assert across(request) == request


def test_defaults_are_left_out_so_that_an_older_server_accepts_them():
    request = JobRequest(JobSpec(("true",)))
    assert set(wire.request_to_json(request)["spec"]) == {"command", "need", "env"}
    assert across(request) == request


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "body.spec.command: This key is missing"),
        ({"command": "true"}, "command: Input should be a valid list"),
        ({"command": [1]}, "command.0: Input should be a valid string"),
        ({"command": [], "colour": 1}, "body.spec: unknown key 'colour'. Is the server older"),
        ({"command": [], "retires": 1}, "Did you mean 'retries'"),
        ({"command": [], NOT_UTF_8: 1}, "unknown key 'caf"),
        ({"command": [], "retries": True}, "retries: Input should be a whole number"),
        ({"command": [], "retries": "1"}, "retries: Input should be a whole number"),
        ({"command": [], "retries": 1.5}, "retries: Input should be a whole number"),
        ({"command": [], "retries": 1 << 63}, f"retries: .* or equal to {MAX_INTEGER}"),
        ({"command": [], "shell": "yes"}, "shell: Input should be a valid boolean"),
        ({"command": [], "timeout_s": float("nan")}, "timeout_s: .* finite"),
        ({"command": [], "grace_s": 10**400}, "grace_s: Input should be a valid number"),
        ({"command": [], "need": [1, 2]}, "need: Input should be an object"),
        ({"command": [], "env": {"K": ["hunter2"]}}, "env.K: Input should be a valid string"),
    ],
)
def test_a_malformed_request_is_refused_by_name(spec, message):
    with pytest.raises(errors.InputError, match=message) as caught:
        read_body(JobRequest, {"spec": spec})
    assert "hunter2" not in str(caught.value)


def test_a_whole_number_may_be_written_with_a_point():
    retries = read_body(JobRequest, {"spec": {"command": [], "retries": 2.0}}).spec.retries
    assert (retries, type(retries)) == (2, int)


def test_checking_a_large_body_ends_at_its_first_errors():
    wrong = {
        "spec": {"command": [1] * 999, "env": dict.fromkeys(map(str, range(999)))},
        "rows": [[1, 1]] * 999,
    }
    with pytest.raises(ValidationError) as caught:
        body_adapter(JobRequest).validate_python(wrong)
    assert caught.value.error_count() == 3
