"""Lets the steps of a run of short local jobs share one sync of the store.

Such a step is committed at once, so it outlives the controller. Until the sync, its only trace outside the
store is a job that runs on this machine, and a power cut that erases the step ends that job too. Everything
else waits: the release of an ended attempt, any other effect, and any reply to a client.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from tidemill.controller.context import Context
from tidemill.core.effects import Effect, ReleaseAttempt, StartAttempt
from tidemill.core.step import Step

SYNC_WITHIN_S = 0.05


class GroupCommit:
    def __init__(self, context: Context, on_due: Callable[[], None]) -> None:
        self._context, self._on_due = context, on_due
        self._timer: asyncio.TimerHandle | None = None  # while a sync is owed
        self._held: list[ReleaseAttempt] = []

    def may_join(self, step: Step) -> bool:
        """Whether all that it does is give the places of ended attempts to jobs on this machine."""
        queries = self._context.queries
        ended = {slot.key for slot in step.changes.attempts if slot.ending}
        starts_any = False
        for effect in step.effects:
            if isinstance(effect, StartAttempt):
                node = queries.nodes.get(effect.slot.node_id)
                if not (node and queries.capabilities_of(node.site).is_controller_host):
                    return False
                starts_any = True
            elif not (isinstance(effect, ReleaseAttempt) and effect.key in ended and not effect.keeps):
                return False
        return starts_any and bool(ended)

    def join(self) -> None:
        """For a step that was committed without a sync."""
        self._timer = self._timer or asyncio.get_running_loop().call_later(SYNC_WITHIN_S, self._on_due)

    def holds_back(self, effect: Effect) -> bool:
        if self._timer and isinstance(effect, ReleaseAttempt):
            self._held.append(effect)
            return True
        return False

    def sync(self) -> list[ReleaseAttempt]:
        """Returns the effects that were held back. If it raises, the agents repeat those endings."""
        held = self._held
        self.drop()
        self._context.store.database.sync()
        return held

    def drop(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._held = None, []
