"""Whether there is still money for a job, as far as a node can tell by itself.

The controller names the time at which it runs out. That assumes that the fleet's other jobs go on, so it is
put off by what the machines that have powered off since would have cost.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from tidemill.agent.system.peers import PeerProbes
from tidemill.protocol.forecasts import FLEET, Allowance, SpendForecast
from tidemill.protocol.messages import Funding

HOUR_S = 3600
LEAST_PROBE_GAP_S, LONGEST_PROBE_GAP_S = 1.0, 30.0


class BudgetCheck:
    def __init__(self, peers: PeerProbes) -> None:
        self._peers = peers
        self._funding = Funding()
        self._received_at = 0.0

    def take(self, funding: Funding, lease_s: float | None) -> None:
        self._funding, self._received_at = funding, time.time()
        addresses = {cost.address for cost in funding.forecast.costs} - {""} if funding.forecast else set()
        self._peers.watch(addresses, min(max((lease_s or 0.0) / 30, LEAST_PROBE_GAP_S), LONGEST_PROBE_GAP_S))

    def is_spent(self, user: str = FLEET) -> bool:
        """The fleet's, or this user's."""
        return self._has_run_out(FLEET, self._funding.fleet_for_s) or self._has_run_out(
            user, self._funding.users_for_s.get(user)
        )

    def _has_run_out(self, user: str, for_s: float | None) -> bool:
        now_s, forecast = time.time() - self._received_at, self._funding.forecast
        if for_s is None or now_s < for_s:
            return False
        off_s = {address: at - self._received_at for address, at in self._peers.off_since.items()}
        if forecast is None or not off_s:
            return True
        return any(
            is_used_up(each, forecast, off_s, now_s) for each in forecast.allowances if each.user == user
        )


def is_used_up(
    allowance: Allowance, forecast: SpendForecast, off_s: Mapping[str, float], now_s: float
) -> bool:
    """`off_s` has the time at which each neighbour powered off, of those that have."""
    start_s, left_usd = -forecast.age_s, allowance.left_usd
    if now_s >= allowance.renews_in_s:
        start_s, left_usd = now_s - (now_s - allowance.renews_in_s) % allowance.period_s, allowance.cap_usd
    for cost in forecast.costs:
        if cost.user == allowance.user:
            end_s = min(
                now_s, off_s.get(cost.address, math.inf), math.inf if cost.for_s is None else cost.for_s
            )
            left_usd -= cost.hourly_usd * max(0.0, end_s - start_s) / HOUR_S
    return left_usd <= 0
