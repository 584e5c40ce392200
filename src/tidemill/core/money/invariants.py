"""What must be true of the rates and of the nodes' bills after every step."""

from __future__ import annotations

import math
from collections import defaultdict

from tidemill.core.money import billing
from tidemill.core.money.records import FLEET
from tidemill.core.state import State
from tidemill.core.timers import Timer

_ROUNDING_USD = 1e-6


def check(state: State) -> None:
    spend, committed_usd = state.spend, 0.0
    rates: defaultdict[str, float] = defaultdict(float)
    for node in state.nodes.values():
        committed_usd += node.usage.hourly_usd
        for who, hourly_usd in (*node.user_rates.items(), (FLEET, billing.billed_hourly_usd(node))):
            rates[who] += hourly_usd
        if node.shared_to is None:
            shares = (billing.share(node, node.slots[slot]) for slot in billing.paying_slots(node))
            assert node.busy_share == sum(shares), f"the shares of {node.id}"
            assert node.is_connected or not node.offer.total_hourly_usd, f"{node.id} is billed as if in touch"
    assert math.isclose(spend.committed_hourly_usd, committed_usd, abs_tol=_ROUNDING_USD), "the commitment"
    for who in {*rates, *spend.rates}:
        assert math.isclose(spend.rates.get(who, 0.0), rates[who], abs_tol=_ROUNDING_USD), (
            f"the rate of {who or 'the fleet'}"
        )
    assert state.timers.is_set(Timer.LEDGER, ""), "no closing of the ledger is due"
