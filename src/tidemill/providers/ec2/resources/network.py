"""Subnets, and the address from which this machine is seen."""

from __future__ import annotations

import http.client
import ipaddress
import os
import socket
import urllib.parse
import urllib.request
from dataclasses import dataclass

from tidemill.config.tls import client_context
from tidemill.model.machines import Fault
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.cache import MemoryCache
from tidemill.providers.ec2.aws.session import Aws, where

SSH_PORT = 22
ADDRESS_URL = "https://checkip.amazonaws.com"
ADDRESS_TIMEOUT_S = 5
MAX_ADDRESS_BYTES = 100
MAX_AGE_S = 3600


@dataclass(frozen=True)
class Subnet:
    id: str
    zone: str
    vpc: str


@dataclass(frozen=True)
class PublicAddress:
    cidr: str
    through_proxy: bool


class Network:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws
        self._cache = MemoryCache()

    def subnets(self, ids: tuple[str, ...], zones: tuple[str, ...]) -> list[Subnet]:
        """Those named, in that order, or else the default VPC's; only in `zones`, if any are given."""
        found = self._cache.get(ids, MAX_AGE_S, lambda: self._describe(ids))
        known = sorted({subnet.zone for subnet in found})
        unknown = [zone for zone in zones if zone not in known]
        if unknown and (not ids or len(unknown) == len(zones)):
            raise ProviderError(
                Fault.INVALID,
                f"there is no subnet to use in {', '.join(unknown)}; there are some in {', '.join(known)}. "
                "Change zones or subnets.",
            )
        return [subnet for subnet in found if not zones or subnet.zone in zones]

    def private_sources(self, vpc: str) -> list[str]:
        """Who counts as the controller, for nodes without public addresses.

        Inside the VPC, that is this machine's own address. From outside, it may arrive under its own private
        address, or under one of the VPC's, as through a client VPN.
        """
        blocks = self._cache.get(vpc, MAX_AGE_S, lambda: self._vpc_blocks(vpc))
        own = _source_address(blocks[0])
        if own is None:
            return blocks
        is_inside = any(own in ipaddress.ip_network(block) for block in blocks)
        return [f"{own}/32"] if is_inside else [f"{own}/32", *blocks]

    def _vpc_blocks(self, vpc: str) -> list[str]:
        (found,) = self._aws.call("DescribeVpcs", VpcIds=[vpc])["Vpcs"]
        others = [block["CidrBlock"] for block in found.get("CidrBlockAssociationSet", ())]
        return sorted({found["CidrBlock"], *others})

    def _describe(self, ids: tuple[str, ...]) -> list[Subnet]:
        query = {"SubnetIds": list(ids)} if ids else {"Filters": [where("default-for-az", "true")]}
        found = [
            Subnet(subnet["SubnetId"], subnet["AvailabilityZone"], subnet["VpcId"])
            for subnet in self._aws.pages("DescribeSubnets", **query)
        ]
        if not found:
            region = self._aws.region
            raise ProviderError(
                Fault.INVALID,
                f"{region} has no default VPC. Name subnets in the pool, or run "
                f"`aws ec2 create-default-vpc --region {region}`.",
            )
        if len({subnet.vpc for subnet in found}) > 1:
            raise ProviderError(Fault.INVALID, f"{', '.join(ids)} are in several VPCs. Give each VPC a pool.")
        return sorted(found, key=lambda subnet: (ids.index(subnet.id) if ids else 0, subnet.zone))


def look_up_address() -> PublicAddress:
    """SSH uses no proxy, so a proxy's answer is taken only when there is no other."""
    url = os.environ.get("TIDEMILL_ADDRESS_URL") or ADDRESS_URL
    try:
        try:
            return PublicAddress(_ask_address(url, {}), through_proxy=False)
        except OSError:
            proxies, parts = urllib.request.getproxies(), urllib.parse.urlsplit(url)
            if parts.scheme not in proxies or urllib.request.proxy_bypass(parts.netloc):
                raise
            return PublicAddress(_ask_address(url, proxies), through_proxy=True)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ProviderError(
            Fault.INVALID,
            f"could not learn this machine's public address from {url} ({error}). "
            "Set ssh_cidrs in the pool to the addresses that may reach its nodes, such as [203.0.113.7/32].",
        ) from error


def _ask_address(url: str, proxies: dict[str, str]) -> str:
    context = client_context()
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        context.load_verify_locations(os.path.expanduser(bundle))
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=context)
    )
    with opener.open(url, timeout=ADDRESS_TIMEOUT_S) as reply:
        text = reply.read(MAX_ADDRESS_BYTES).decode("ascii", "replace").strip()
    return f"{ipaddress.IPv4Address(text)}/32"


def _source_address(block: str) -> ipaddress.IPv4Address | None:
    """The address that this machine's routes would use to reach `block`. Sends nothing."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((str(ipaddress.ip_network(block)[1]), SSH_PORT))
            return ipaddress.IPv4Address(probe.getsockname()[0])
    except OSError:
        return None
