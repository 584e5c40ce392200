import json
import subprocess
import sys

import pytest

from tidemill.model import errors
from tidemill.schema import views, wire

NOT_UTF_8 = b"caf\xe9 \xff\xfe".decode("utf-8", "surrogateescape")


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
