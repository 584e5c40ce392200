"""A pool's setup, which runs on a node before any job."""

from __future__ import annotations

import os

from tidemill.agent.context import Context
from tidemill.agent.layout import short_hash
from tidemill.agent.setups import mark_done, script_command

SHOWN_OUTPUT_BYTES = 4000


def is_pool_setup_due(context: Context) -> bool:
    try:
        with open(context.layout.setup_done) as file:
            done = file.read()
    except FileNotFoundError:
        done = ""
    return bool(context.settings.setup) and done != short_hash(context.settings.setup)


async def run_pool_setup(context: Context) -> str:
    """Empty if it succeeded, else what went wrong. Servers that it starts are left running."""
    script = context.settings.setup
    folder = os.path.expanduser("~") if context.is_cloud else context.layout.directory
    await context.own_tree.end(grace_s=0.0)  # an earlier daemon's may still be running
    with open(context.layout.setup_log, "a+b") as log:
        log.truncate(0)
        child = context.own_tree.spawn(
            script_command(script), env=context.base_env, cwd=folder, stdout=log, stderr=log
        )
        exit_code = await child.wait()
        log.seek(max(os.fstat(log.fileno()).st_size - SHOWN_OUTPUT_BYTES, 0))
        output = log.read(SHOWN_OUTPUT_BYTES).decode(errors="replace").strip()
    if exit_code:
        return f"the pool's setup exited with code {exit_code}" + (f":\n{output}" if output else "")
    mark_done(context.layout.setup_done, short_hash(script))
    return ""
