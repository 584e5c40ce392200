"""Where each subnet sends traffic for the internet."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from tidemill.providers.ec2.aws.session import Aws, Json, where
from tidemill.providers.ec2.resources.network import Subnet


class DefaultRoute(enum.Enum):
    """Each value follows "has"."""

    MISSING = "no route to the internet"
    BROKEN = "a route to a gateway that is gone"
    INTERNET_GATEWAY = "a route to an internet gateway"
    NAT_GATEWAY = "a route through a NAT gateway"
    OTHER = "a route through another network or an appliance"


def default_routes(aws: Aws, subnets: Sequence[Subnet]) -> dict[Subnet, DefaultRoute]:
    """The subnets are of one VPC."""
    tables = aws.pages("DescribeRouteTables", "RouteTables", Filters=[where("vpc-id", subnets[0].vpc)])
    by_subnet = {
        "main" if association.get("Main") else association.get("SubnetId"): _default_route(table)
        for table in tables
        for association in table.get("Associations", ())
    }
    main = by_subnet.get("main", DefaultRoute.MISSING)
    return {subnet: by_subnet.get(subnet.id, main) for subnet in subnets}


def _default_route(table: Json) -> DefaultRoute:
    routes = table.get("Routes", ())
    route = next((one for one in routes if one.get("DestinationCidrBlock") == "0.0.0.0/0"), None)
    if route is None:
        return DefaultRoute.MISSING
    if route.get("State") == "blackhole":
        return DefaultRoute.BROKEN
    if route.get("GatewayId", "").startswith("igw-"):
        return DefaultRoute.INTERNET_GATEWAY
    return DefaultRoute.NAT_GATEWAY if route.get("NatGatewayId") else DefaultRoute.OTHER
