"""What the scheduler knows of a job's inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class InputSize(NamedTuple):
    id: str
    disk_bytes: int


@dataclass(frozen=True, slots=True)
class InputSummary:
    """The controller makes it at submit."""

    record: str  # the digest of a blob with each member's pinned inputs
    manifest: str  # names that blob, and every other that the inputs need
    own_bytes: int = 0  # of disk for each member, on top of its scratch space
    shared: tuple[InputSize, ...] = ()  # these count once on a node, however many jobs use them
    # For each member; or one entry for all, where they are alike or too many to tell apart.
    by_member: tuple[tuple[InputSize, ...], ...] = ((),)

    def of_member(self, index: int) -> tuple[InputSize, ...]:
        return self.by_member[index if len(self.by_member) > 1 else 0]
