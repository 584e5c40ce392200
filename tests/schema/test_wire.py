import dataclasses
import json
import subprocess
import sys

import pytest

from tidemill.model import errors
from tidemill.model.resources import Resources
from tidemill.model.spec import JobRequest, JobSpec
from tidemill.schema import views, wire

NOT_UTF_8 = b"caf\xe9 \xff\xfe".decode("utf-8", "surrogateescape")


def across(request):
    return wire.body_from_json(JobRequest, wire.loads(wire.dumps(wire.request_to_json(request))))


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
    values.update(umask=0o027, git_dirty=True)
    request = JobRequest(JobSpec(**values), (("1", NOT_UTF_8),), {"KEY": NOT_UTF_8})
    assert across(request) == request


def test_defaults_are_left_out_so_that_an_older_server_accepts_them():
    request = JobRequest(JobSpec(("true",)))
    assert set(wire.request_to_json(request)["spec"]) == {"command", "need", "env"}
    assert across(request) == request


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "lacks 'command'"),
        ({"command": "true"}, "command must be a list"),
        ({"command": [1]}, "must be a string"),
        ({"command": [], "colour": 1}, "unknown key 'colour'"),
        ({"command": [], "retries": True}, "retries must be a whole number"),
        ({"command": [], "retries": 1 << 63}, "64 bits"),
        ({"command": [], "timeout_s": float("nan")}, "finite"),
        ({"command": [], "grace_s": 10**400}, "finite"),
        ({"command": [], "need": [1, 2]}, "need must be an object"),
        ({"command": [], "env": {"K": None}}, "env must be a string"),
    ],
)
def test_a_malformed_request_is_refused_by_name(spec, message):
    with pytest.raises(errors.InputError, match=message):
        wire.body_from_json(JobRequest, {"spec": spec})


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe\xfd", b"[" * 100_000])
def test_what_is_not_json_is_an_input_error(body):
    with pytest.raises(errors.InputError, match="not valid JSON"):
        wire.loads(body)


def test_views_nest_and_ignore_keys_of_a_newer_server():
    budget = views.BudgetView(None, 5.0, None, "drain", 0.0, 0.0)
    pools = [views.PoolView("here", "local", 0, 1, None)]
    status = views.StatusView("1", "home", 7, {"queued": 1}, {}, 0.0, budget, pools, [])
    data = json.loads(wire.dumps([status]))
    data[0]["novelty"] = data[0]["pools"][0]["novelty"] = 1
    assert wire.view_from_json(list[views.StatusView], data) == [status]


def test_a_reply_of_the_wrong_shape_is_not_blamed_on_the_user():
    with pytest.raises(errors.TidemillError, match="versions match") as caught:
        wire.view_from_json(views.Receipt, {"ids": []})
    assert not isinstance(caught.value, errors.InputError)


@pytest.mark.parametrize("cls", [cls for cls in vars(errors).values() if isinstance(cls, type)])
def test_each_error_arrives_as_itself(cls):
    status, body = wire.error_to_json(cls(NOT_UTF_8))
    error = wire.error_from_response(status, wire.dumps(body))
    assert (type(error), str(error)) == (cls, NOT_UTF_8)


def test_a_proxy_that_lost_the_server_is_worth_retrying():
    assert type(wire.error_from_response(502, b"<h1>Bad Gateway</h1>")) is errors.UnavailableError
    assert type(wire.error_from_response(418, b"[]")) is errors.TidemillError


def test_it_imports_no_library():
    script = (
        "import sys, tidemill.schema.wire; assert not {'pydantic', 'fastapi', 'asyncio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
