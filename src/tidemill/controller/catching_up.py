"""After a start or a sleep, a question about money waits a moment for news of the fleet."""

from __future__ import annotations

import asyncio
import time

from tidemill.controller.context import Context
from tidemill.core.money import estimates
from tidemill.core.state import LINKED, State

MAX_WAIT_S = 10.0  # from the start or the waking, so that only the first questions wait
_POLL_S = 0.05


async def until_caught_up(context: Context) -> None:
    for _ in range(round(MAX_WAIT_S / _POLL_S)):
        if time.time() > context.state.spend.woke_at + MAX_WAIT_S or not _expects_news(context.state):
            return
        await asyncio.sleep(_POLL_S)


def _expects_news(state: State) -> bool:
    """A machine that must be resumed first takes too long, and its cost is given as an estimate."""
    return state.is_blind or any(
        node.state in LINKED and not (node.is_booting or node.link_problem) and estimates.awaits_report(node)
        for node in state.nodes.values()
    )
