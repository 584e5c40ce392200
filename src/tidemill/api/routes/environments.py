"""The pools' defaults for jobs' environments."""

from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from tidemill.api.calls import Call, Routes
from tidemill.api.replies import reply
from tidemill.api.tokens import USER
from tidemill.model.spec import DEFAULT_QUEUE, JobSpec
from tidemill.schema.views import PoolEnvironments

Name = Annotated[str, Query(max_length=200)]

routes = Routes("environments")


@routes.add("GET /environments", USER, gives=PoolEnvironments)
async def show_pool_environments(
    call: Call,
    queue: Name = DEFAULT_QUEUE,
    pool: Name = "",
    market: Name = "",
    instance_type: Name = "",
    hold: Name = "",
    in_place: bool = False,
) -> Response:
    """For the pools that a job with these options could run on: each one's default, and its platforms."""
    spec = JobSpec(
        (), queue=queue, pool=pool, market=market, instance_type=instance_type, hold=hold, in_place=in_place
    )
    return reply(await call.service.pool_environments(call.caller, spec))
