"""Machines that can be had, and at what price."""

from __future__ import annotations

from dataclasses import dataclass

from tidemill.model.resources import Resources

ON_DEMAND = "on-demand"
SPOT = "spot"
SPOT_FIRST = "spot-first"  # a pool's or a job's policy; an offer is one of the other two
MARKETS = (ON_DEMAND, SPOT, SPOT_FIRST)

QuotaKey = tuple[str, str, str]  # region, market and quota group


@dataclass(frozen=True, slots=True)
class Offer:
    """One type in one market and place. A local pool has a single, free, on-demand offer."""

    instance_type: str
    market: str
    capacity: Resources  # what jobs may reserve
    hourly_usd: float  # the machine alone
    zone: str = ""
    subnet: str = ""
    arch: str = "x86_64"  # or arm64
    quota_group: str = ""  # types that count against the same vCPU quota, such as "standard" or "G and VT"
    disk_hourly_usd: float = 0.0  # billed while stopped too
    address_hourly_usd: float = 0.0
    # With `has_hosts`, an offer is one machine. Its name is also its instance type.
    host: str = ""
    host_hash: str = ""  # changes with the host's settings and hardware, so that its node is replaced
    runs_containers: bool = True
    problem: str = ""  # why it cannot be used just now; its capacity is then the last known, or none
    is_awaited: bool = False  # that problem is only that its first answer is still to come
    region: str = ""  # empty where the provider has none
    quota_vcpus: int | None = None  # as the provider states it; read only where a deadline may rely on it

    @property
    def total_hourly_usd(self) -> float:
        return self.hourly_usd + self.disk_hourly_usd + self.address_hourly_usd

    @property
    def quota_key(self) -> QuotaKey:
        return self.region, self.market, self.quota_group

    @property
    def type_and_zone(self) -> tuple[str, str]:
        """What the nodes of a gang have in common. Any of a pool's hosts go together."""
        return "" if self.host else self.instance_type, self.zone
