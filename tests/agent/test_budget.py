"""A node that is on its own counts its neighbours only while they are up."""

import asyncio
import time

import pytest

from tidemill.agent.attempts.budget import BudgetCheck
from tidemill.agent.system import peers
from tidemill.protocol.forecasts import Allowance, Cost, SpendForecast
from tidemill.protocol.framing import Decoder, encode
from tidemill.protocol.messages import Funding

HOUR_S = 3600


class KnownPeers:
    def __init__(self):
        self.off_since = {}

    def watch(self, addresses, every_s):
        pass


def hours_funded(monkeypatch, off_h, *, user="", renews_in_h=24):
    """Three nodes at $1 an hour share $6, and the other two power off after `off_h`."""
    costs = [Cost(user, 1.0, None, address) for address in ("", "a", "b")]
    forecast = SpendForecast(0.0, [Allowance(user, 6.0, 10.0, renews_in_h * HOUR_S, 24 * HOUR_S)], costs)
    sent = Funding(None, {user: 2 * HOUR_S}, forecast) if user else Funding(2 * HOUR_S, {}, forecast)
    ((funding, _),) = Decoder().feed(encode(sent))
    known = KnownPeers()
    funds = BudgetCheck(known)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 0.0)
        funds.take(funding, 900)
        for minute in range(48 * 60):
            patch.setattr(time, "time", lambda at=60 * minute + 1: at)
            known.off_since = dict.fromkeys("ab" if minute >= 60 * off_h else "", off_h * HOUR_S)
            if funds.is_spent("ada"):
                return minute / 60
    return None


@pytest.mark.parametrize(
    ("user", "off_h", "hours"), [("", 99, 2), ("", 1, 4), ("ada", 0.5, 5), ("bo", 1, None)]
)
def test_the_money_lasts_for_as_long_as_it_really_does(monkeypatch, user, off_h, hours):
    assert hours_funded(monkeypatch, off_h, user=user) == hours


def test_money_that_lasts_until_midnight_is_renewed(monkeypatch):
    assert hours_funded(monkeypatch, 1, renews_in_h=3) == 3 + 10


def test_only_a_neighbour_that_answered_once_counts_as_off_and_it_may_come_back():
    up = {"rebooting", "ending"}

    async def probe(address):
        return address in up

    async def watch():
        watched, seen = peers.PeerProbes(probe), []
        watched.watch(["rebooting", "ending", "behind a firewall"], every_s=0)
        for now_up in ({"rebooting", "ending"}, set(), {"rebooting"}):
            up.clear()
            up.update(now_up)
            for _ in range(20):
                await asyncio.sleep(0)
            seen.append(set(watched.off_since))
        return seen

    assert asyncio.run(watch()) == [set(), {"rebooting", "ending"}, {"ending"}]
