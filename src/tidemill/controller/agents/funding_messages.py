"""What one node is told of the budget."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tidemill.core.effects import Fund
from tidemill.model.nodes import NodeRecord
from tidemill.protocol.forecasts import Allowance, Cost, SpendForecast
from tidemill.protocol.messages import Funding


def funding_message(fund: Fund, node: NodeRecord, nodes: Mapping[str, NodeRecord], now: float) -> Funding:
    fleet_for_s = None if fund.fleet_until is None else fund.fleet_until - now
    users_for_s = {user: until - now for user, until in fund.users_until.items()}
    allowances = [
        Allowance(each.who, each.left_usd, each.cap_usd, each.renewed_at - now, each.period_s)
        for each in fund.allowances
    ]
    costs = [
        Cost(
            each.who,
            each.hourly_usd,
            None if each.until == math.inf else each.until - now,
            _address_from(node, nodes.get(each.node_id)),
        )
        for each in fund.costs
    ]
    return Funding(
        fleet_for_s, users_for_s, SpendForecast(now - fund.made_at, allowances, costs) if costs else None
    )


def _address_from(node: NodeRecord, other: NodeRecord | None) -> str:
    """In another network, the same private address would be a stranger's."""
    if other is None or other is node or other.site != node.site:
        return ""
    is_near = other.config_hash == node.config_hash or "" != other.offer.subnet == node.offer.subnet
    return other.private_address if is_near else ""
