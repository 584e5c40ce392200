"""Whether this machine can reach a pool's nodes, and they the internet."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from tidemill.providers.checks import ERROR, OK, WARNING, Results
from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import Aws, Json, where
from tidemill.providers.ec2.resources.network import Subnet, look_up_address
from tidemill.providers.ec2.settings import Ec2Pool

_NO_SSH = (
    "so this machine cannot reach nodes there at their public addresses. Route 0.0.0.0/0 to an internet "
    "gateway, or name other subnets. If you have a private route to the VPC, set `public_ip: false`."
)
_NO_DOWNLOADS = (
    "so nodes without public addresses cannot download packages or container images. "
    "Route 0.0.0.0/0 to a NAT gateway, unless the VPC has mirrors of them."
)


class DefaultRoute(enum.Enum):
    """Each value follows "has"."""

    MISSING = "no route to the internet"
    BROKEN = "a route to a gateway that is gone"
    INTERNET_GATEWAY = "a route to an internet gateway"
    NAT_GATEWAY = "a route through a NAT gateway"
    OTHER = "a route through another network or an appliance"


def _default_routes(aws: Aws, subnets: Sequence[Subnet]) -> dict[Subnet, DefaultRoute]:
    """The subnets are of one VPC."""
    tables = aws.pages("DescribeRouteTables", Filters=[where("vpc-id", subnets[0].vpc)])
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


def check_routes(aws: Aws, pool: Ec2Pool, subnets: Sequence[Subnet]) -> Results:
    try:
        routes = _default_routes(aws, subnets)
    except AwsError as error:
        yield WARNING, f"could not tell whether the subnets reach the internet. {error}"
        return
    for route in dict.fromkeys(routes.values()):
        names = [subnet.id for subnet in subnets if routes[subnet] is route]
        status, consequence = _rate_route(pool, route)
        which = f"all {len(names)} subnets" if len(names) == len(subnets) > 1 else ", ".join(names)
        found = f"{which} {'has' if len(names) == 1 else 'have'} {route.value}"
        yield status, f"{found}, {consequence}" if consequence else found


def _rate_route(pool: Ec2Pool, route: DefaultRoute) -> tuple[str, str]:
    if not pool.public_ip:
        has_way_out = route in (DefaultRoute.NAT_GATEWAY, DefaultRoute.OTHER)
        return (OK, "") if has_way_out else (WARNING, _NO_DOWNLOADS)
    if route is DefaultRoute.INTERNET_GATEWAY:
        return OK, ""
    if route is DefaultRoute.OTHER:
        return WARNING, "which must let SSH in. `tidemill doctor --launch` tries it."
    # Emulators of EC2 give their default VPC no route, and work all the same.
    return WARNING if route is DefaultRoute.MISSING and not pool.subnets else ERROR, _NO_SSH


def check_address(pool: Ec2Pool) -> Results:
    if any(cidr.endswith("/0") for cidr in pool.ssh_cidrs):
        yield WARNING, "SSH is open to the whole internet. Narrow ssh_cidrs, or leave it out."
    elif pool.ssh_cidrs:
        yield OK, f"SSH is admitted from {', '.join(pool.ssh_cidrs)}; this machine must be among them"
    elif not pool.public_ip:
        yield OK, "nodes have private addresses only; this machine needs a route to them"
    elif (address := look_up_address()).through_proxy:
        yield (
            WARNING,
            f"this machine reaches the web only through a proxy, whose address is {address.cidr}. SSH to "
            "nodes uses no proxy, so it needs port 22 to be open outwards. If it leaves from another "
            "address, set ssh_cidrs. `tidemill doctor --launch` tries it.",
        )
    else:
        yield OK, f"SSH is admitted from this machine, {address.cidr}"
