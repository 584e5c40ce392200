"""Runs a core: step, commit, and only then perform the effects. The controller and `sim` both extend it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tidemill.core.effects import Effect
from tidemill.core.events import Event
from tidemill.core.step import Core, Step


class Driver(ABC):
    def __init__(self, core: Core) -> None:
        self.core = core
        self.inbox: list[Event] = []  # for the next step

    def step(
        self, now: float, happened: Sequence[Event] = (), commit: Callable[[Step], None] = lambda _: None
    ) -> Step:
        inbox, self.inbox = self.inbox, []
        try:
            step = self.core.step([*inbox, *happened], now)
            commit(step)
        except Exception as error:
            self.recover(error)
            raise
        self.on_committed(step)
        for effect in step.effects:
            self.perform(effect)
        return step

    @abstractmethod
    def perform(self, effect: Effect) -> None:
        """A `match` that ends in `assert_never`, so that mypy names any effect that has no case."""

    def on_committed(self, step: Step) -> None:  # noqa: B027
        """Called before the step's effects are performed."""

    def recover(self, error: Exception) -> None:  # noqa: B027
        """The core is ahead of what was committed, so a driver that goes on must replace it."""
