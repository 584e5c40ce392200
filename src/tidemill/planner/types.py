"""What the planner is asked, and what it answers. It deals in one-node jobs of one pool."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tidemill.model.offers import Offer, QuotaKey
from tidemill.model.resources import FreeResources, Resources


class Demand(NamedTuple):
    """Waiting jobs of one shape. In a list, earlier demands rank higher; a shape may come twice."""

    need: Resources
    jobs: int


class Host(Protocol):
    """A node that could take jobs. The planner reads it and never changes it."""

    @property
    def offer(self) -> Offer: ...

    @property
    def room(self) -> FreeResources: ...

    @property
    def is_booting(self) -> bool: ...

    @property
    def idle_since(self) -> float | None: ...

    @property
    def allocations(self) -> Sequence[tuple[Resources, float]]:
        """The need of each job that is on it or reserved for it, and since when."""


class Fill(NamedTuple):
    """Jobs for a node that exists. Fills are taken in order with `FreeResources.take`, and must fit so."""

    host_index: int
    demand_index: int
    jobs: int


class Purchase(NamedTuple):
    """One new node. Its contents, (demand index, jobs), are taken in order with `FreeResources.take`."""

    offer: Offer
    contents: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Headroom:
    """What may still be bought."""

    nodes: int
    hourly_usd: float = float("inf")  # against Offer.total_hourly_usd
    # A quota that is absent has no known limit.
    millicpus: Mapping[QuotaKey, int] = field(default_factory=dict)
