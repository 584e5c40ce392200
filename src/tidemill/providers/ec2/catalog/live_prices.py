"""What a region sells, where, at what price, and how much of it."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import astuple, fields
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any

from tidemill.model.machines import Fault
from tidemill.model.offers import ON_DEMAND
from tidemill.model.resources import MIB, gpu_memory_as_sold
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.cache import DiskCache, MemoryCache
from tidemill.providers.ec2.aws.session import ATTEMPTS_WITH_RETRIES, Aws, Json
from tidemill.providers.ec2.catalog.instance_types import ARM64, X86_64, InstanceType, gpu_model_name
from tidemill.providers.ec2.catalog.price_files import BUILT_IN_SOURCE, GB, built_in_prices
from tidemill.providers.ec2.catalog.quotas import quota_code

LIST_MAX_AGE_S = 24 * 3600
SPOT_MAX_AGE_S = 15 * 60
# For this long, a list that could not be read is not asked for again.
FALLBACK_MAX_AGE_S = 15 * 60
MAX_NAMED_TYPES = 100
# Part of each cache file's name. Raise it when what is stored changes.
CACHE_FORMAT = 1

_PRODUCT = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}
log = logging.getLogger(__name__)


class PriceLists:
    def __init__(self, aws: Aws, folder: Path) -> None:
        self._aws = aws
        self._pages = partial(aws.pages, attempts=ATTEMPTS_WITH_RETRIES)
        # Zone names differ between accounts.
        scope = f"{CACHE_FORMAT} {aws.site.key} {os.environ.get('AWS_ENDPOINT_URL', '')}"
        self._disk = DiskCache(folder, scope)
        self._cache = MemoryCache()
        self.fallback_reason = ""  # why the built-in table is in use, if it is

    def types(self) -> list[InstanceType]:
        """Without prices."""
        # Rows that another version cached may lack a column.
        detail = " ".join([self._aws.region, *(field.name for field in fields(InstanceType))])
        rows = self._disk.get("types", LIST_MAX_AGE_S, self._fetch_types, detail)
        return [InstanceType(*row) for row in rows]

    def zones_by_type(self) -> dict[str, list[str]]:
        return self._disk.get("zones", LIST_MAX_AGE_S, self._fetch_zones, self._aws.region)

    def on_demand_usd(self) -> dict[str, float]:
        return self._cache.get("on-demand", FALLBACK_MAX_AGE_S, self._on_demand_or_built_in)

    def spot_usd(self, names: Sequence[str]) -> dict[str, dict[str, float]] | None:
        """By type, then zone. None where AWS does not say."""
        named = sorted(names) if len(names) <= MAX_NAMED_TYPES else []
        detail = " ".join([self._aws.region, *named])
        try:
            return self._disk.get("spot", SPOT_MAX_AGE_S, lambda: self._fetch_spot(named), detail)
        except ProviderError as error:
            log.warning("Estimating spot prices from %s: %s", BUILT_IN_SOURCE, error)
            return None

    def quota_vcpus(self, group: str, market: str) -> int:
        code = quota_code(group, market)
        if code is None:
            return 0
        reply = self._aws.call(
            "service-quotas:GetServiceQuota",
            attempts=ATTEMPTS_WITH_RETRIES,
            ServiceCode="ec2",
            QuotaCode=code,
        )
        return int(reply["Quota"]["Value"])

    def on_demand_quotas(self, groups: Collection[str]) -> dict[str, int]:
        """In vCPUs, by group. Empty where AWS does not say."""
        detail = " ".join([self._aws.region, *sorted(groups)])

        def fetch() -> dict[str, int]:
            return {group: self.quota_vcpus(group, ON_DEMAND) for group in sorted(groups)}

        def fetch_or_none() -> dict[str, int]:
            try:
                return self._disk.get("quotas", LIST_MAX_AGE_S, fetch, detail)
            except ProviderError as error:
                log.warning("Deadlines cannot allow for the vCPU quotas: %s", error)
                return {}

        return self._cache.get(("quotas", detail), FALLBACK_MAX_AGE_S, fetch_or_none)

    def _on_demand_or_built_in(self) -> dict[str, float]:
        try:
            prices = self._disk.get("on-demand", LIST_MAX_AGE_S, self._fetch_on_demand, self._aws.region)
        except ProviderError as error:
            log.warning("Taking prices from %s: %s", BUILT_IN_SOURCE, error)
            self.fallback_reason = str(error)
            return {kind.name: kind.on_demand_usd for kind in built_in_prices() if kind.on_demand_usd}
        self.fallback_reason = ""
        return prices

    def _fetch_types(self) -> list[tuple[Any, ...]]:
        found = self._pages("DescribeInstanceTypes", MaxResults=100)
        return [astuple(kind) for kind in map(read_type, found) if kind]

    def _fetch_zones(self) -> dict[str, list[str]]:
        zones: dict[str, list[str]] = {}
        for offering in self._pages(
            "DescribeInstanceTypeOfferings", LocationType="availability-zone", MaxResults=1000
        ):
            zones.setdefault(offering["InstanceType"], []).append(offering["Location"])
        return zones

    def _fetch_on_demand(self) -> dict[str, float]:
        fields = {**_PRODUCT, "regionCode": self._aws.region}
        filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in fields.items()]
        items = self._pages("pricing:GetProducts", ServiceCode="AmazonEC2", Filters=filters, MaxResults=100)
        prices = {name: usd for item in items for name, usd in _read_product(item)}
        if not prices:
            raise ProviderError(Fault.UNKNOWN, f"the Pricing API lists nothing for {self._aws.region}.")
        return prices

    def _fetch_spot(self, names: list[str]) -> dict[str, dict[str, float]]:
        history = self._pages(
            "DescribeSpotPriceHistory",
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.now(timezone.utc),
            MaxResults=1000,
            **({"InstanceTypes": names} if names else {}),
        )
        prices: dict[str, dict[str, float]] = {}
        for row in sorted(history, key=lambda row: row["Timestamp"]):
            prices.setdefault(row["InstanceType"], {})[row["AvailabilityZone"]] = float(row["SpotPrice"])
        return prices


def read_type(described: Json) -> InstanceType | None:
    """None for a type that runs no ordinary Linux image."""
    arches = described["ProcessorInfo"]["SupportedArchitectures"]
    arch = next((arch for arch in (X86_64, ARM64) if arch in arches), None)
    if arch is None or "hvm" not in described.get("SupportedVirtualizationTypes", ["hvm"]):
        return None
    gpus = [gpu for gpu in described.get("GpuInfo", {}).get("Gpus", ()) if gpu.get("Count")]
    gpu_memory_mib = min((gpu.get("MemoryInfo", {}).get("SizeInMiB", 0) for gpu in gpus), default=0)
    return InstanceType(
        name=described["InstanceType"],
        arch=arch,
        vcpus=described["VCpuInfo"]["DefaultVCpus"],
        memory_bytes=described["MemoryInfo"]["SizeInMiB"] * MIB,
        gpus=sum(gpu["Count"] for gpu in gpus),
        gpu_model=gpu_model_name(gpus[0]["Name"]) if gpus else "",
        gpu_memory_bytes=gpu_memory_as_sold(gpu_memory_mib * MIB),
        store_bytes=described.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0) * GB,
    )


def _read_product(item: str) -> list[tuple[str, float]]:
    try:
        product = json.loads(item)
        name = product["product"]["attributes"]["instanceType"]
        rates = [
            float(dimension["pricePerUnit"]["USD"])
            for term in product["terms"]["OnDemand"].values()
            for dimension in term["priceDimensions"].values()
        ]
    except (KeyError, ValueError):
        return []
    return [(name, usd) for usd in rates if usd > 0]
