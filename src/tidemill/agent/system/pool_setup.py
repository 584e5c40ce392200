"""A pool's setup, which runs on a node before any job, and again if a restart has undone some of it."""

from __future__ import annotations

import contextlib
import json
import os

from tidemill.agent.attempts.setups import mark_done, script_command
from tidemill.agent.context import NodeContext
from tidemill.agent.layout import short_hash
from tidemill.agent.system import python_tools, system_packages
from tidemill.agent.system.transient_state import boot_id, transient_state

SHOWN_OUTPUT_BYTES = 4000


def has_run(context: NodeContext) -> bool:
    with contextlib.suppress(FileNotFoundError), open(context.layout.setup_done) as file:
        return file.read() == short_hash(context.settings.setup)
    return False


def _earlier_effects(context: NodeContext) -> set[str]:
    """The transient state that the setup made, if it last ran in an earlier boot."""
    with contextlib.suppress(FileNotFoundError, ValueError), open(context.layout.setup_effects) as file:
        boot, effects = json.load(file)
        if boot != boot_id():
            return set(effects)
    return set()


async def is_due(context: NodeContext) -> bool:
    """Not after every restart, as many a setup cannot be run twice, or takes long."""
    if not context.settings.setup:
        return False
    if not has_run(context):
        return True
    effects = _earlier_effects(context)
    return bool(effects) and not effects <= await transient_state(context)


async def run_pool_setup(context: NodeContext) -> str:
    """Empty if it succeeded, else what went wrong. Servers that it starts are left running."""
    script = context.settings.setup
    await context.own_tree.end(grace_s=0.0)  # an earlier daemon's may still be running
    if context.is_disposable:
        await system_packages.wait_for_package_manager(context)
        await python_tools.install_for_setup(context, script)
    before = await transient_state(context)
    if failure := await _run(context, script):
        return failure
    after = await transient_state(context)
    effects = (after - before) | (after & _earlier_effects(context))
    mark_done(context.layout.setup_effects, json.dumps([boot_id(), sorted(effects)]))
    mark_done(context.layout.setup_done, short_hash(script))
    return ""


async def _run(context: NodeContext, script: str) -> str:
    folder = os.path.expanduser("~") if context.is_cloud else context.layout.directory
    with open(context.layout.setup_log, "a+b") as log:
        log.truncate(0)
        child = context.own_tree.spawn(
            script_command(script), env=context.base_env, cwd=folder, stdout=log, stderr=log
        )
        exit_code = await child.wait()
        log.seek(max(os.fstat(log.fileno()).st_size - SHOWN_OUTPUT_BYTES, 0))
        output = log.read(SHOWN_OUTPUT_BYTES).decode(errors="replace").strip()
    if not exit_code:
        return ""
    return f"the pool's setup exited with code {exit_code}" + (f":\n{output}" if output else "")
