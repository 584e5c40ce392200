"""Makes a node ready for jobs, each time that its agent starts."""

from __future__ import annotations

from dataclasses import dataclass

from tidemill.agent.attempts.base_environment import base_environment
from tidemill.agent.context import NodeContext
from tidemill.agent.system import pool_setup
from tidemill.agent.system.gpus import find_gpus
from tidemill.agent.system.kept_mounts import check_mounts
from tidemill.agent.system.login import needs_new_login


@dataclass(frozen=True)
class Readiness:
    failure: str = ""  # why the node is of no use
    problem: str = ""  # why it should get no new jobs, though what it keeps can be collected
    needs_new_login: bool = False  # the agent should exit, so that the link starts it anew


async def get_ready(context: NodeContext) -> Readiness:
    if needs_new_login(context):  # after user_data
        return Readiness(needs_new_login=True)
    context.base_env = await base_environment(context)
    problem = ""
    if await pool_setup.is_due(context):
        is_repeat = pool_setup.has_run(context)
        failure = await pool_setup.run_pool_setup(context)
        if failure and not is_repeat:
            return Readiness(failure=failure)
        if failure:
            problem = f"a restart undid part of the pool's setup, so it was run again, and {failure}"
        elif needs_new_login(context):
            return Readiness(needs_new_login=True)
        context.base_env = await base_environment(context)
    context.cutoff.env = context.base_env
    context.gpus = await find_gpus(context)
    return Readiness(problem=problem or check_mounts(context))
