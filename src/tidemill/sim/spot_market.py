"""A recorded spot market: each zone's price for each type over time, and when it had no machine."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tidemill.inputs.names import shown
from tidemill.inputs.tables import Column, parse_table
from tidemill.inputs.text import FilePath, read_text
from tidemill.model.errors import InputError
from tidemill.model.offers import Offer
from tidemill.sim.jobs import MAX_SUBMIT_S

MAX_HOURLY_USD = 10_000.0
_ZONE = re.compile(r"[a-z]+(-[a-z]+)+-[0-9]+[a-z-][a-z0-9-]*")
_COLUMNS = (
    Column("at_s", numeric=True, minimum=0, maximum=MAX_SUBMIT_S, blank_ok=False),
    Column("zone", blank_ok=False),
    Column("instance_type", blank_ok=False),
    Column("spot_usd", numeric=True, minimum=0, maximum=MAX_HOURLY_USD),
)


@dataclass
class Prices:
    """Of one type in one zone. Before the first change, and at a price of None, there is no machine."""

    times_s: list[float] = field(default_factory=list)
    hourly_usd: list[float | None] = field(default_factory=list)

    def at(self, now: float) -> float | None:
        index = bisect.bisect_right(self.times_s, now)
        return self.hourly_usd[index - 1] if index else None

    def quoted(self, now: float) -> float | None:
        """The last price so far. EC2 names one whether or not it has a machine."""
        earlier = range(bisect.bisect_right(self.times_s, now) - 1, -1, -1)
        return next((usd for index in earlier if (usd := self.hourly_usd[index])), None)

    def lasts_until(self, now: float, max_price: float | None) -> float:
        """When a machine that is launched now would be reclaimed, which is `now` if it would be refused."""
        first = bisect.bisect_right(self.times_s, now) - 1
        for index in range(first, len(self.times_s)):
            usd = self.hourly_usd[index] if index >= 0 else None
            if usd is None or usd > (max_price or math.inf):
                return now if index == first else self.times_s[index]
        return math.inf

    def mean_usd(self, start_s: float, end_s: float) -> float:
        """For a machine that ran from the one to the other."""
        inner = self.times_s[
            bisect.bisect_right(self.times_s, start_s) : bisect.bisect_left(self.times_s, end_s)
        ]
        if not inner:
            return self.quoted(start_s) or 0.0
        spans = itertools.pairwise([start_s, *inner, end_s])
        return sum((self.quoted(since) or 0.0) * (until - since) for since, until in spans) / (
            end_s - start_s
        )


@dataclass(frozen=True)
class SpotMarket:
    source: str
    prices: dict[tuple[str, str], Prices]  # by zone and type

    @classmethod
    def of(cls, source: str, rows: Sequence[tuple[float, str, str, float | None]]) -> SpotMarket:
        prices: dict[tuple[str, str], Prices] = {}
        for at_s, zone, instance_type, usd in sorted(rows, key=lambda row: row[:3]):
            series = prices.setdefault((zone, instance_type), Prices())
            series.times_s.append(at_s)
            series.hourly_usd.append(usd)
        return cls(source, prices)

    @property
    def begins_s(self) -> float:
        return min(series.times_s[0] for series in self.prices.values())

    def prices_of(self, offer: Offer) -> Prices:
        return self.prices.get((offer.zone, offer.instance_type)) or Prices()


def read_spot_market(path: FilePath) -> SpotMarket:
    """The rows may be in any order."""
    table = parse_table(read_text(path), path, _COLUMNS)
    rows: dict[tuple[float, str, str], float | None] = {}
    for index, (at_s, zone, instance_type, usd) in enumerate(table.rows):
        if not _ZONE.fullmatch(zone.lower()):
            raise table.error(
                index, f"zone: {shown(zone)} is not a zone's name. Give one such as us-east-1a."
            )
        if usd == 0:
            raise table.error(index, "spot_usd: no machine is free. Leave it blank if none could be had.")
        if rows.setdefault((at_s, zone.lower(), instance_type.lower()), usd) != usd:
            message = (
                f"an earlier row gives {instance_type} in {zone} another price at that time. Remove one."
            )
            raise table.error(index, message)
    if not rows:
        raise InputError(f"{path} has no rows. Give at least one price.")
    return SpotMarket.of(str(path), [(*key, usd) for key, usd in rows.items()])
