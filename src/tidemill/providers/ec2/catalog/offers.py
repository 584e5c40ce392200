"""Turns instance types and a pool's settings into offers."""

from __future__ import annotations

from collections.abc import Sequence

from tidemill.config.settings import Config
from tidemill.model.errors import InputError
from tidemill.model.offers import ON_DEMAND, SPOT, Offer
from tidemill.model.resources import GIB, MILLI, USABLE_MEMORY_FRACTION, Resources
from tidemill.providers.ec2.catalog.instance_types import InstanceType, select_types
from tidemill.providers.ec2.catalog.price_files import BUILT_IN_SOURCE, built_in_prices, read_prices
from tidemill.providers.ec2.catalog.quotas import quota_group
from tidemill.providers.ec2.settings import Disk, Ec2Pool

PUBLIC_ADDRESS_HOURLY_USD = 0.005
HOURS_A_MONTH = 730
# What the system takes of the root disk, where the image's own size is not known.
SYSTEM_DISK_GIB = 8
# The file system's own records take the rest of an instance store.
USABLE_STORE_FRACTION = 0.97

# us-east-1's list prices, a month. Other regions differ by cents.
_GIB_USD = {"gp3": 0.08, "gp2": 0.10, "io1": 0.125, "io2": 0.125, "standard": 0.05}
_GP3_FREE_IOPS, _GP3_IOPS_USD, _IO_IOPS_USD = 3000, 0.005, 0.065
_GP3_FREE_MIBPS, _GP3_MIBPS_USD = 125, 0.04


def offline_offers(config: Config, pool: Ec2Pool) -> list[Offer]:
    """A pool's offers without asking AWS: in both markets where priced, in its first region, in no zone."""
    known = read_prices(config.prices) if config.prices else built_in_prices()
    kinds = select_types(pool, known, str(config.prices or BUILT_IN_SOURCE))
    offers = [
        make_offer(pool, kind, market, hourly_usd)
        for kind in kinds
        for market, hourly_usd in ((ON_DEMAND, kind.on_demand_usd), (SPOT, kind.spot_usd))
        if hourly_usd
    ]
    return within_max_price(pool, offers)


def make_offer(
    pool: Ec2Pool,
    kind: InstanceType,
    market: str,
    hourly_usd: float,
    zone: str = "",
    subnet: str = "",
    image_gib: int = SYSTEM_DISK_GIB,
) -> Offer:
    disk_gib = root_disk_gib(pool, image_gib)
    if pool.instance_store and kind.store_bytes:
        scratch_bytes = int(kind.store_bytes * USABLE_STORE_FRACTION)
    else:
        scratch_bytes = (disk_gib - image_gib) * GIB
    capacity = Resources(
        millicpus=round(kind.vcpus * MILLI),
        memory_bytes=int(kind.memory_bytes * USABLE_MEMORY_FRACTION),
        milligpus=kind.gpus * MILLI,
        scratch_bytes=scratch_bytes,
        gpu_model=kind.gpu_model,
        gpu_memory_bytes=kind.gpu_memory_bytes,
    )
    return Offer(
        instance_type=kind.name,
        market=market,
        capacity=capacity,
        hourly_usd=hourly_usd,
        zone=zone,
        subnet=subnet,
        arch=kind.arch,
        region=pool.region or "",
        quota_group=quota_group(kind.name),
        disk_hourly_usd=_disk_monthly_usd(pool.disk or Disk(), disk_gib) / HOURS_A_MONTH,
        address_hourly_usd=PUBLIC_ADDRESS_HOURLY_USD if pool.public_ip else 0.0,
    )


def root_disk_gib(pool: Ec2Pool, image_gib: int) -> int:
    return max((pool.disk or Disk()).size_gib, image_gib)


def within_max_price(pool: Ec2Pool, offers: Sequence[Offer]) -> list[Offer]:
    """Drops what is too expensive, and refuses to leave the pool with nothing."""
    if not offers:
        raise InputError(
            f"pool {pool.name}: none of its instance types has a price. "
            "Change instance_types, or list them in a prices file."
        )
    kept = [offer for offer in offers if pool.max_price is None or offer.hourly_usd <= pool.max_price]
    if not kept:
        cheapest = min(offers, key=lambda offer: offer.hourly_usd)
        raise InputError(
            f"pool {pool.name}: max_price is ${pool.max_price:g} an hour, but its cheapest machine "
            f"({cheapest.instance_type}, {cheapest.market}) costs ${cheapest.hourly_usd:g}. Raise max_price."
        )
    return kept


def _disk_monthly_usd(disk: Disk, size_gib: int) -> float:
    usd = size_gib * _GIB_USD.get(disk.type, _GIB_USD["gp3"])
    if disk.type == "gp3":
        usd += max((disk.iops or 0) - _GP3_FREE_IOPS, 0) * _GP3_IOPS_USD
        usd += max((disk.throughput or 0) - _GP3_FREE_MIBPS, 0) * _GP3_MIBPS_USD
    elif disk.type.startswith("io"):
        usd += (disk.iops or 0) * _IO_IOPS_USD
    return usd
