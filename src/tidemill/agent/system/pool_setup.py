"""A pool's setup, which runs on a node before any job, and again if a restart has undone some of it."""

from __future__ import annotations

from tidemill.agent.attempts.setups import script_command
from tidemill.agent.context import NodeContext
from tidemill.agent.layout import read_note, short_hash
from tidemill.agent.system import python_tools, system_packages
from tidemill.agent.system.spawning import read_tail
from tidemill.agent.system.transient_state import note_for_later_boots, noted_in_earlier_boot, transient_state
from tidemill.common.filesystem import write_atomically

SHOWN_OUTPUT_BYTES = 4000


def has_run(context: NodeContext) -> bool:
    return read_note(context.layout.setup_done) == short_hash(context.settings.setup)


async def is_due(context: NodeContext) -> bool:
    """Not after every restart, as many a setup cannot be run twice, or takes long."""
    if not context.settings.setup:
        return False
    if not has_run(context):
        return True
    effects = noted_in_earlier_boot(context.layout.setup_effects)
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
    effects = (after - before) | (after & noted_in_earlier_boot(context.layout.setup_effects))
    note_for_later_boots(context.layout.setup_effects, effects)
    write_atomically(context.layout.setup_done, short_hash(script))
    return ""


async def _run(context: NodeContext, script: str) -> str:
    with open(context.layout.setup_log, "a+b") as log:
        log.truncate(0)
        child = context.own_tree.spawn(
            script_command(script), env=context.base_env, cwd=context.own_folder, stdout=log, stderr=log
        )
        if not (exit_code := await child.wait()):
            return ""
        output = read_tail(log, SHOWN_OUTPUT_BYTES)
    return f"the pool's setup exited with code {exit_code}" + (f":\n{output}" if output else "")
