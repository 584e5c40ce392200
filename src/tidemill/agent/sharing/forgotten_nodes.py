"""Ends the nodes that this home made on this host after the backup from which it was restored.

A cloud lists such machines, but a host is listed only from the home's own records.
"""

from __future__ import annotations

import asyncio
import os
import sys
from pathlib import Path

from tidemill.agent.context import NodeContext
from tidemill.agent.layout import Layout, read_note
from tidemill.common.filesystem import remove_tree

STOP_TIMEOUT_S = 90.0


async def end_forgotten_nodes(context: NodeContext) -> str:
    """Returns why it could not. Each node's folder lies beside the others of its home and its host."""
    settings, own = context.settings, Path(context.layout.directory)
    for folder in own.parent.iterdir() if settings.is_shared and settings.epoch else ():
        layout = Layout(str(folder))
        is_known = folder == own or folder.name in settings.known_nodes
        # One that has never run a job may be so new that it has not heard the epoch.
        if (
            is_known
            or not os.path.exists(layout.journal)
            or int(read_note(layout.epoch) or 0) >= settings.epoch
        ):
            continue
        for archive in sorted(folder.glob("agent-*.pyz"), key=os.path.getmtime)[-1:]:
            command = [sys.executable, "-I", "-S", str(archive), "stop", str(folder)]
            if problem := await context.spawner.run(command, timeout_s=STOP_TIMEOUT_S):
                return f"the node in {folder}, from after the backup, could not be ended: {problem}"
        await asyncio.to_thread(remove_tree, folder)
    return ""
