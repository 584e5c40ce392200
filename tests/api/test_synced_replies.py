"""No part of a reply leaves before the state that it tells of is synced."""

import asyncio
import json
from unittest.mock import Mock

import pytest
from fastapi import FastAPI
from starlette.responses import StreamingResponse

from tidemill.api.middleware import Middleware
from tidemill.model.errors import StoreError

APP = FastAPI()
APP.get("/whole")(lambda: "succeeded")
APP.get("/stream")(lambda: StreamingResponse(iter([b"running", b"succeeded"])))


def get(path, sync_state, seen):
    async def receive():
        await asyncio.Event().wait()

    async def send(message):
        seen.append(message.get("status") or message["body"])

    scope = {"type": "http", "method": "GET", "path": path, "raw_path": path.encode(), "query_string": b""}
    app = Middleware(Mock(), 1, sync_state, "ada").wrap(APP, trusted=True)
    asyncio.run(app({**scope, "headers": []}, receive, send))


def test_each_part_of_a_reply_follows_a_sync():
    seen = []
    get("/stream", lambda: seen.append("sync"), seen)
    assert seen == ["sync", 200, "sync", b"running", "sync", b"succeeded", "sync", b""]


@pytest.mark.parametrize("path", ["/whole", "/stream"])
def test_a_sync_that_fails_is_the_reply(path):
    seen = []
    get(path, Mock(side_effect=StoreError("The disk is broken.")), seen)
    assert (seen[0], len(seen)) == (503, 2)
    assert "The disk is broken." in json.dumps(json.loads(seen[1]))


def test_a_stream_ends_where_a_sync_fails():
    seen = []
    get("/stream", Mock(side_effect=[None, None, StoreError("The disk is broken.")]), seen)
    assert seen == [200, b"running"]
