"""Completes a cluster file for `ray up`: images, key, subnets, security group and the head's role."""

from __future__ import annotations

import copy
import json
import logging
import math

from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME, TAG_RAY_USER_NODE_TYPE

from tidemill.integrations.importers.secrets import REDACTED
from tidemill.integrations.ray.account import open_account
from tidemill.integrations.ray.head_role import head_profile
from tidemill.integrations.ray.key_pairs import provide_key
from tidemill.integrations.ray.launcher import FALLBACK_MARKET, SUBNETS, max_price_of
from tidemill.integrations.ray.node_setup import add_steps, uses_docker
from tidemill.integrations.ray.nodes import ALIVE, STOPPED_STATES, Nodes
from tidemill.integrations.ray.provider_keys import ignored_keys
from tidemill.integrations.ray.resources import describe_types, instance_type_of, with_template
from tidemill.model.errors import InputError
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.session import Aws, Json
from tidemill.providers.ec2.catalog.live_prices import read_type
from tidemill.providers.ec2.instances.images import Images
from tidemill.providers.ec2.instances.launch import price_text
from tidemill.providers.ec2.resources import firewall
from tidemill.providers.ec2.resources.network import Network, look_up_address

GROUP_DESCRIPTION = "Ray nodes, by Tidemill"
# Ray gives an external provider no defaults, and fails without these.
_DEFAULTS: Json = {"file_mounts": {}, "initialization_commands": [], "idle_timeout_minutes": 5}

log = logging.getLogger(__name__)


def bootstrap(cluster_config: Json) -> Json:
    config = copy.deepcopy(_DEFAULTS | cluster_config)
    provider = config["provider"]
    for key, cure in ignored_keys(provider).items():
        log.warning("Tidemill's NodeProvider ignores provider.%s: %s.", key, cure)
    if REDACTED in json.dumps(cluster_config, default=str):
        log.warning("The cluster file still has %s where `tidemill import` left out a secret.", REDACTED)
    aws = open_account(provider)
    for node_type in config["available_node_types"].values():
        node_type["node_config"] = with_template(aws, node_type.get("node_config") or {})
    node_configs = {name: one["node_config"] for name, one in config["available_node_types"].items()}
    for name, node_config in node_configs.items():
        _settle_max_price(name, node_config)
    _choose_images(aws, config["cluster_name"], node_configs, uses_docker(config))
    _join_network(aws, config, node_configs)
    provide_key(aws, config, node_configs)
    if "IamInstanceProfile" not in node_configs[config["head_node_type"]]:
        # Here, and not in the node type, which workers may share.
        config["head_node"] = {
            **config.get("head_node", {}),
            "IamInstanceProfile": {"Name": head_profile(aws)},
        }
    add_steps(config)
    return config


def _settle_max_price(name: str, node_config: Json) -> None:
    """EC2 takes it only as text, and YAML reads one without quotes as a number."""
    if (given := max_price_of(node_config)) is None:
        return
    try:
        price = float(given)
    except (TypeError, ValueError):
        price = math.nan
    if not 0 < price < math.inf:
        raise InputError(f"MaxPrice of node type {name} is {given!r}. Give dollars an hour, such as 0.25.")
    if not isinstance(given, str):
        node_config["InstanceMarketOptions"]["SpotOptions"]["MaxPrice"] = price_text(price)
    if node_config.get(FALLBACK_MARKET):
        log.warning(
            "Node type %s stays on spot, as an on-demand node could cost more than its MaxPrice. "
            "Remove either MaxPrice or %s.",
            *(name, FALLBACK_MARKET),
        )


def _choose_images(aws: Aws, cluster_name: str, node_configs: dict[str, Json], needs_docker: bool) -> None:
    lacking = {
        name: instance_type_of(name, node_config)
        for name, node_config in node_configs.items()
        if node_config.get("ImageId", "").lower() in ("", "latest_dlami")
    }
    if not lacking:
        return
    described, images, nodes = describe_types(aws, lacking.values()), Images(aws), Nodes(aws, cluster_name)
    nodes.refresh()
    for name, instance_type in lacking.items():
        kind = read_type(described[instance_type])
        # Of the default images, only that with the drivers has Docker.
        wants_drivers = bool(needs_docker or node_configs[name].get("ImageId") or (kind and kind.gpus))
        # A newer image would change the launch hash, and Ray would replace the nodes, head included.
        existing = nodes.matching((*ALIVE, *STOPPED_STATES), {TAG_RAY_USER_NODE_TYPE: name})
        if image_id := next((n.image_id for n in existing if n.instance_type == instance_type), None):
            node_configs[name]["ImageId"] = image_id
        elif image := kind and images.default(kind.arch, wants_drivers):
            node_configs[name]["ImageId"] = image.id
        else:
            raise InputError(f"found no image for node type {name}. Add ImageId to its node_config.")


def _join_network(aws: Aws, config: Json, node_configs: dict[str, Json]) -> None:
    # With NetworkInterfaces, a node type has settled all this itself.
    ours = {name: one for name, one in node_configs.items() if "NetworkInterfaces" not in one}
    if not ours:
        return
    subnets = {one["SubnetId"]: one for one in aws.pages("DescribeSubnets")}
    interfaces = [
        interface for one in node_configs.values() for interface in one.get("NetworkInterfaces", ())
    ]
    for node_config in ours.values():
        if "SubnetId" in node_config:
            node_config.setdefault(SUBNETS, [node_config.pop("SubnetId")])
    named = [subnet for one in ours.values() for subnet in one.get(SUBNETS, ())]
    named += [interface["SubnetId"] for interface in interfaces if "SubnetId" in interface]
    if unknown := sorted(set(named) - set(subnets)):
        raise InputError(f"there is no subnet {', '.join(unknown)} in {aws.region}. Check SubnetIds.")
    group_ids = {group for one in ours.values() for group in one.get("SecurityGroupIds", ())}
    group_ids |= {group for interface in interfaces for group in interface.get("Groups", ())}
    groups = (
        aws.call("DescribeSecurityGroups", GroupIds=sorted(group_ids))["SecurityGroups"] if group_ids else []
    )
    vpc = _choose_vpc([*groups, *(subnets[one] for one in named)], list(subnets.values()))
    for name, node_config in ours.items():
        if SUBNETS not in node_config:
            in_vpc = [subnet for subnet in subnets.values() if subnet["VpcId"] == vpc]
            node_config[SUBNETS] = _usable_subnets(name, node_config, config["provider"], in_vpc)
    if lacking := [one for one in ours.values() if "SecurityGroupIds" not in one]:
        group_id = _cluster_group(aws, config, vpc, group_ids)
        for node_config in lacking:
            node_config["SecurityGroupIds"] = [group_id]


def _choose_vpc(named: list[Json], subnets: list[Json]) -> str:
    vpcs = sorted({one["VpcId"] for one in named})
    if len(vpcs) > 1:
        raise InputError(
            f"the cluster's subnets and security groups are in {' and '.join(vpcs)}. Use one VPC."
        )
    if not subnets:
        raise InputError("the region has no subnet. Run `aws ec2 create-default-vpc`.")
    best = min(
        subnets,
        key=lambda one: (not one.get("DefaultForAz"), not one.get("MapPublicIpOnLaunch"), one["VpcId"]),
    )
    return str(vpcs[0] if vpcs else best["VpcId"])


def _usable_subnets(name: str, node_config: Json, provider: Json, subnets: list[Json]) -> list[str]:
    given = node_config.get("Placement", {}).get("AvailabilityZone") or provider.get("availability_zone")
    zones = (
        [zone.strip() for zone in given.split(",")]
        if given
        else sorted({s["AvailabilityZone"] for s in subnets})
    )
    usable = [
        subnet["SubnetId"]
        for zone in zones
        for subnet in sorted(subnets, key=lambda one: one["SubnetId"])
        if subnet["AvailabilityZone"] == zone
        and (provider.get("use_internal_ips") or subnet.get("MapPublicIpOnLaunch"))
    ]
    if not usable:
        raise InputError(
            f"no subnet in {', '.join(zones)} suits node type {name}. One must give public addresses, unless "
            "use_internal_ips is set. Name some in SubnetIds, or change availability_zone."
        )
    return usable


def _cluster_group(aws: Aws, config: Json, vpc: str, peer_ids: set[str]) -> str:
    provider, cluster_name = config["provider"], config["cluster_name"]
    wanted = provider.get("security_group") or {}
    name = wanted.get("GroupName") or f"tidemill-ray-{cluster_name}"
    group = firewall.find_group(aws, name, vpc)
    if group and group["IpPermissions"] and group["Description"] != GROUP_DESCRIPTION:
        return str(group["GroupId"])  # the user's own, to be left as it is
    try:
        sources = provider.get("ssh_cidrs") or (
            Network(aws).private_sources(vpc)
            if provider.get("use_internal_ips")
            else [look_up_address().cidr]
        )
    except ProviderError as error:
        if group is None:
            raise
        log.warning("Leaving the SSH rules of %s as they are: %s", name, error)  # `ray down` must still work
        sources = []
    group = group or firewall.create_group(
        aws, name, vpc, GROUP_DESCRIPTION, {TAG_RAY_CLUSTER_NAME: cluster_name}
    )
    firewall.admit_groups(aws, group, [group["GroupId"], *peer_ids])
    # Colleagues may share the cluster, so their addresses stay.
    firewall.admit_ssh(aws, group, [sources] if isinstance(sources, str) else sources, exclusively=False)
    for rule in wanted.get("IpPermissions", ()):
        firewall.authorize(aws, group["GroupId"], rule)
    return str(group["GroupId"])
