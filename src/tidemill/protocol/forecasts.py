"""What the time at which a budget runs out was worked out from. Times are in seconds from receipt."""

from __future__ import annotations

from dataclasses import dataclass

FLEET = ""  # in place of a user


@dataclass(frozen=True)
class Allowance:
    """One daily or monthly budget."""

    user: str
    left_usd: float  # when the forecast was made
    cap_usd: float
    renews_in_s: float
    period_s: float


@dataclass(frozen=True)
class Cost:
    user: str
    hourly_usd: float
    for_s: float | None  # None is for ever
    address: str = ""  # of a neighbour, if the cost ends when that powers off


@dataclass(frozen=True)
class SpendForecast:
    age_s: float
    allowances: list[Allowance]
    costs: list[Cost]
