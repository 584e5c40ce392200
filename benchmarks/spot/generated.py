"""Made-up spot markets and jobs, on which the spot policy's constants are chosen."""

import math
from random import Random
from typing import NamedTuple

HOUR_S = 3600.0
ON_DEMAND_USD = 3.06
REGIONS = ("us-east-1", "us-east-2", "us-west-2", "eu-west-1")
PRICE_STEP_S = 6 * HOUR_S


class Case(NamedTuple):
    """One resumable job, in a market of its own."""

    rows: list[tuple[float, str, float | None]]  # at_s, zone and price
    submit_s: float
    duration_s: float
    deadline_s: float
    checkpoint_gib: float
    boot_s: float
    restart_s: float


def case(seed):
    random = Random(seed)
    duration_s = round(_log_uniform(random, 4, 60) * HOUR_S)
    deadline_s = round(duration_s * random.uniform(1.2, 2.5))
    submit_s = 48 * HOUR_S
    rows = market(random, submit_s + deadline_s)
    gib, boot_s = random.choice((1, 10, 50, 200)), random.choice((60, 180, 600))
    return Case(rows, submit_s, duration_s, deadline_s, gib, boot_s, random.choice((0, 60, 300)))


def market(random, length_s):
    """Zones go in and out on their own, and now and then with their whole region."""
    rows = []
    for region in REGIONS[: random.randint(1, len(REGIONS))]:
        region_usd = ON_DEMAND_USD * random.uniform(0.25, 0.5)
        shortages = _outages(random, length_s, _log_uniform(random, 6, 100), _log_uniform(random, 0.3, 4))
        for letter in "abc"[: random.randint(1, 3)]:
            own = _outages(random, length_s, _log_uniform(random, 0.5, 24), _log_uniform(random, 0.2, 3))
            usd = region_usd * random.lognormvariate(0, 0.08)
            rows += _zone_rows(random, region + letter, usd, own + shortages, length_s)
    return sorted(rows, key=lambda row: row[:2])


def _outages(random, length_s, median_up_h, median_down_h):
    """Both kinds of spell have long tails, and how long differs from zone to zone."""
    spread, at_s, found = random.uniform(0.8, 1.8), 0, []
    while at_s < length_s:
        start_s = at_s + math.ceil(median_up_h * HOUR_S * random.lognormvariate(0, spread))
        at_s = start_s + math.ceil(median_down_h * HOUR_S * random.lognormvariate(0, spread))
        found.append((start_s, at_s))
    return found


def _zone_rows(random, zone, usd, outages, length_s):
    repricings = set(range(0, int(length_s), int(PRICE_STEP_S)))
    rows = []
    for at_s in sorted(repricings.union(*outages)):
        if at_s in repricings:
            usd = min(usd * random.lognormvariate(0, 0.02), ON_DEMAND_USD)
        price = None if any(start_s <= at_s < end_s for start_s, end_s in outages) else round(usd, 4)
        if at_s < length_s and (not rows or price != rows[-1][2]):
            rows.append((at_s, zone, price))
    return rows


def _log_uniform(random, least, most):
    return math.exp(random.uniform(math.log(least), math.log(most)))
