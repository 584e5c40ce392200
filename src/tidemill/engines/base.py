"""What the head and the workers need of an engine."""

from __future__ import annotations

import abc
import os
from collections.abc import Sequence

from .scaling import Load, Range
from .settings import RankSettings


class Engine(abc.ABC):
    def __init__(self, settings: RankSettings, module_folders: Sequence[str]) -> None:
        self.settings = settings
        self.module_folders = module_folders
        self.range = Range(settings.min_nodes, settings.max_nodes, settings.pace)
        self.dashboard_port = 0

    @abc.abstractmethod
    def start_head(self) -> str:
        """Returns the address that workers join."""

    @abc.abstractmethod
    def start_worker(self, address: str) -> None: ...

    @abc.abstractmethod
    def work_on_head(self) -> None:
        """Makes sure that rank 0 takes tasks too."""

    @abc.abstractmethod
    def command_variables(self) -> dict[str, str]:
        """With these, an unchanged program connects to the engine."""

    @abc.abstractmethod
    def load(self) -> Load: ...

    @abc.abstractmethod
    def drain(self, ranks: Sequence[int]) -> list[int]:
        """Returns those that have left. A rank stays while its leaving would lose a result."""

    @abc.abstractmethod
    def is_alive(self) -> bool:
        """Whether this rank's part of the engine still runs."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Kills this rank's part, also one that only half started."""

    def log_files(self) -> list[str]:
        """Where the reason for a failure may be, besides the engine's own output."""
        return []

    def path(self, name: str) -> str:
        return os.path.join(self.settings.folder, name)
