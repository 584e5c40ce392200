"""What is for sale: types, zones, prices, stock and quotas. Specifications are moto's; prices are made up."""

import json
import math
import re
import string
import zlib
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timezone
from fnmatch import fnmatchcase
from functools import cache

from moto.ec2.models.instance_types import INSTANCE_TYPE_OFFERINGS, INSTANCE_TYPES

from tests.testcloud.aws.listing import filtered, paged
from tests.testcloud.aws.wire import ApiError, handles, refuse_dry_run

DEFAULT_QUOTA_VCPUS = 100_000
PRICING_REGIONS = ("us-east-1", "eu-central-1", "ap-south-1")
QUOTA_CODES = {
    "L-1216C47A": ("standard", "on-demand"),
    "L-34B43A08": ("standard", "spot"),
    "L-DB2E81BA": ("g", "on-demand"),
    "L-3819A6DF": ("g", "spot"),
    "L-417A185B": ("p", "on-demand"),
    "L-7212CCBC": ("p", "spot"),
}
_GPU_USD = {"T4": 0.35, "T4g": 0.27, "L4": 0.6, "A10G": 0.8, "L40S": 1.6}


def vcpus(name):
    return INSTANCE_TYPES[name]["VCpuInfo"]["DefaultVCpus"]


def gpus(name):
    return INSTANCE_TYPES[name].get("GpuInfo", {}).get("Gpus", [])


def quota_group(name):
    letters = re.match("[a-z]+", name)[0]
    if letters in ("inf", "trn", "dl", "hpc", "mac"):
        return letters
    return "standard" if letters[0] in "acdhimrtz" else {"v": "g"}.get(letters[0], letters[0])


def _scatter(text):
    return zlib.crc32(text.encode()) % 100 / 100


def _list_price(name):
    spec = INSTANCE_TYPES[name]
    usd = 0.031 * vcpus(name) + 0.0035 * spec["MemoryInfo"]["SizeInMiB"] / 1024
    usd += 0.0001 * spec.get("InstanceStorageInfo", {}).get("TotalSizeInGB", 0)
    usd += sum(_GPU_USD.get(gpu["Name"], 3) * (gpu["Count"] or 0.5) for gpu in gpus(name))
    usd *= 0.85 if "arm64" in spec["ProcessorInfo"]["SupportedArchitectures"] else 1
    usd *= 0.5 if spec["BurstablePerformanceSupported"] else 1
    return round(usd * (1 + 0.2 * _scatter(name.partition(".")[0])), 5)


@cache
def _zones_by_type(region):
    zones = defaultdict(list)
    for offering in INSTANCE_TYPE_OFFERINGS["availability-zone"].get(region, []):
        if offering["InstanceType"] in INSTANCE_TYPES:
            zones[offering["InstanceType"]].append(offering["Location"])
    return {name: sorted(found) for name, found in zones.items()}


@dataclass
class Shortage:
    patterns: tuple[str, str, str]
    left: int


class Market:
    def __init__(self):
        self.type_patterns = ["*"]
        self.prices = {}
        self.price_factors = {"us-east-1": 1.0}
        self.spot_prices = {}  # by region, or None for all, and type
        self.quotas = {}
        self.shortages = []

    def _is_sold(self, name):
        return any(fnmatchcase(name, pattern) for pattern in self.type_patterns)

    def types(self, region):
        return [name for name in _zones_by_type(region) if self._is_sold(name)]

    def zones(self, region, name):
        return _zones_by_type(region).get(name, []) if self._is_sold(name) else []

    def price(self, name, region="us-east-1"):
        factor = self.price_factors.get(region, 1.05 + 0.2 * _scatter(region))
        return round(factor * (self.prices.get(name) or _list_price(name)), 8)

    def spot_price(self, name, zone):
        region = zone.rstrip(string.ascii_lowercase)
        fixed = self.spot_prices.get((region, name)) or self.spot_prices.get((None, name))
        return fixed or round(self.price(name, region) * (0.35 + 0.1 * _scatter(name + zone)), 5)

    def quota(self, region, group, market):
        return self.quotas.get(
            (region, group, market), self.quotas.get((None, group, market), DEFAULT_QUOTA_VCPUS)
        )

    def _shortages(self, *offer):
        return [s for s in self.shortages if all(map(fnmatchcase, offer, s.patterns))]

    def stock(self, name, zone, market):
        return min((shortage.left for shortage in self._shortages(name, zone, market)), default=math.inf)

    def take(self, name, zone, market, count):
        for shortage in self._shortages(name, zone, market):
            shortage.left -= count


FREE_PLAN_TYPES = ("t3.micro", "t3.small", "t4g.micro", "t4g.small", "c7i-flex.large", "m7i-flex.large")
_TYPE_FILTERS = {
    "free-tier-eligible": lambda spec: spec["FreeTierEligible"],
    "instance-type": lambda spec: spec["InstanceType"],
    "current-generation": lambda spec: spec["CurrentGeneration"],
    "bare-metal": lambda spec: spec["BareMetal"],
    "burstable-performance-supported": lambda spec: spec["BurstablePerformanceSupported"],
    "hypervisor": lambda spec: spec.get("Hypervisor"),
    "processor-info.supported-architecture": lambda spec: spec["ProcessorInfo"]["SupportedArchitectures"],
    "supported-root-device-type": lambda spec: spec["SupportedRootDeviceTypes"],
    "supported-usage-class": lambda spec: spec["SupportedUsageClasses"],
    "supported-virtualization-type": lambda spec: spec["SupportedVirtualizationTypes"],
}


@handles("GetAccountPlanState", "freetier")
def _get_plan(cloud, call):
    return {
        "accountId": cloud.account.id,
        "accountPlanType": cloud.account.plan,
        "accountPlanStatus": "ACTIVE",
    }


@handles("DescribeInstanceTypes")
def _describe_types(cloud, call):
    refuse_dry_run(call)
    sold = cloud.market.types(call.region)
    names = call.params.get("InstanceTypes", sold)
    if unknown := set(names) - set(sold):
        raise ApiError("InvalidInstanceType", f"These instance types do not exist: [{', '.join(unknown)}]")
    specs = [INSTANCE_TYPES[name] | {"FreeTierEligible": name in FREE_PLAN_TYPES} for name in names]
    specs = filtered(specs, call, _TYPE_FILTERS)
    page, token = paged(cloud, call, specs, key=lambda spec: spec["InstanceType"], largest=100)
    return {"InstanceTypes": page, "NextToken": token}


@handles("DescribeInstanceTypeOfferings")
def _describe_offerings(cloud, call):
    refuse_dry_run(call)
    kind = call.params.get("LocationType", "region")
    if kind not in ("region", "availability-zone"):
        return None
    rows = [
        (name, place)
        for name in cloud.market.types(call.region)
        for place in ([call.region] if kind == "region" else cloud.market.zones(call.region, name))
    ]
    rows = filtered(rows, call, {"instance-type": lambda row: row[0], "location": lambda row: row[1]})
    page, token = paged(cloud, call, rows, key=" ".join, largest=1000)
    offerings = [{"InstanceType": name, "LocationType": kind, "Location": place} for name, place in page]
    return {"InstanceTypeOfferings": offerings, "NextToken": token}


@handles("DescribeSpotPriceHistory")
def _describe_spot_prices(cloud, call):
    refuse_dry_run(call)
    market, params = cloud.market, call.params
    rows = [
        (name, zone, product)
        for name in params.get("InstanceTypes") or market.types(call.region)
        for zone in market.zones(call.region, name)
        if "spot" in INSTANCE_TYPES[name]["SupportedUsageClasses"]
        and params.get("AvailabilityZone", zone) == zone
        for product in ("Linux/UNIX", "Windows")
        if product in params.get("ProductDescriptions", [product])
    ]
    fields = {
        "instance-type": lambda row: row[0],
        "availability-zone": lambda row: row[1],
        "product-description": lambda row: row[2],
    }
    page, token = paged(cloud, call, filtered(rows, call, fields), key=" ".join, largest=1000, smallest=1)
    history = [
        {
            "InstanceType": name,
            "AvailabilityZone": zone,
            "ProductDescription": product,
            "SpotPrice": f"{market.spot_price(name, zone) * (2 if product == 'Windows' else 1):.6f}",
            "Timestamp": datetime.fromtimestamp(call.at - 3600, timezone.utc),
        }
        for name, zone, product in page
    ]
    return {"SpotPriceHistory": history, "NextToken": token or ""}


def _products(market, region):
    """Beside each real price stand others, which only a caller with the wrong filters would get."""
    for name in market.types(region):
        plain = {
            "instanceType": name,
            "regionCode": region,
            "operatingSystem": "Linux",
            "tenancy": "Shared",
            "preInstalledSw": "NA",
            "capacitystatus": "Used",
            "marketoption": "OnDemand",
        }
        usd = market.price(name, region)
        yield plain, usd
        yield plain | {"operatingSystem": "Windows"}, usd * 2
        yield plain | {"tenancy": "Dedicated"}, usd * 1.1
        yield plain | {"preInstalledSw": "SQL Web"}, usd * 1.5
        yield plain | {"capacitystatus": "AllocatedCapacityReservation"}, 0
        if name.startswith("p"):
            yield plain | {"marketoption": "CapacityBlock"}, 0


def _price_item(attributes, usd):
    dimensions = {"SKU.TERM.RATE": {"unit": "Hrs", "pricePerUnit": {"USD": f"{usd:.10f}"}}}
    terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": dimensions}}}
    return json.dumps(
        {"product": {"productFamily": "Compute Instance", "attributes": attributes}, "terms": terms}
    )


@handles("GetProducts", "pricing")
def _get_products(cloud, call):
    if call.region not in PRICING_REGIONS:
        raise ApiError("UnrecognizedClientException", f"There is no Pricing API in {call.region}")
    wanted = {one["Field"]: one["Value"] for one in call.params.get("Filters", [])}
    rows = [
        (attributes, usd)
        for attributes, usd in _products(cloud.market, wanted.get("regionCode", "us-east-1"))
        if all(attributes.get(name, value).lower() == value.lower() for name, value in wanted.items())
    ]
    page, token = paged(cloud, call, rows, key=lambda row: " ".join(row[0].values()), largest=100, smallest=1)
    reply = {"FormatVersion": "aws_v1", "PriceList": [_price_item(*row) for row in page]}
    return reply | ({"NextToken": token} if token else {})


def _quota(cloud, region, code):
    group, market = QUOTA_CODES[code]
    value = float(cloud.market.quota(region, group, market))
    return {"ServiceCode": "ec2", "QuotaCode": code, "QuotaName": f"{group} {market} vCPUs", "Value": value}


@handles("GetServiceQuota", "service-quotas")
def _get_quota(cloud, call):
    if call.params["QuotaCode"] not in QUOTA_CODES:
        raise ApiError("NoSuchResourceException", "There is no such quota.")
    return {"Quota": _quota(cloud, call.region, call.params["QuotaCode"])}


@handles("ListServiceQuotas", "service-quotas")
def _list_quotas(cloud, call):
    return {"Quotas": [_quota(cloud, call.region, code) for code in QUOTA_CODES]}
