"""RunInstances: validation, client tokens, stock and quotas."""

import base64
import binascii
import copy

from moto.ec2.models.instance_types import INSTANCE_TYPES

from tests.testcloud.aws.amis import find_image
from tests.testcloud.aws.instances import Instance, Volume, new_id
from tests.testcloud.aws.market import FREE_PLAN_TYPES, quota_group, vcpus
from tests.testcloud.aws.wire import ApiError, handles, refuse_dry_run

MAX_USER_DATA_BYTES = 16384
MAX_TOKEN_CHARS = 64
MAX_TAGS, MAX_TAG_KEY_CHARS, MAX_TAG_VALUE_CHARS = 50, 128, 256
MAX_SPREAD_PER_ZONE = 7


def _invalid(message):
    return ApiError("InvalidParameterValue", message)


def _conflict(message):
    return ApiError("InvalidParameterCombination", message)


def checked_tags(pairs, existing=None):
    tags = {pair.get("Key", ""): pair.get("Value", "") for pair in pairs}
    if len(tags) < len(pairs):
        raise _invalid("Duplicate tag key specified.")
    for key, value in tags.items():
        if key.startswith("aws:"):
            raise _invalid("Tag keys starting with 'aws:' are reserved for internal use")
        if not 0 < len(key) <= MAX_TAG_KEY_CHARS or len(value) > MAX_TAG_VALUE_CHARS:
            raise _invalid(f"Tag '{key[:40]}' has a key or value of an invalid length")
    tags = (existing or {}) | tags
    if len(tags) > MAX_TAGS:
        raise ApiError("TagLimitExceeded", f"A resource takes at most {MAX_TAGS} tags")
    return tags


def _tags_by_resource(request, market):
    allowed = {"instance", "volume", "network-interface"} | (
        {"spot-instances-request"} if market == "spot" else set()
    )
    found = {}
    for specification in request.get("TagSpecifications", []):
        kind = specification.get("ResourceType")
        if kind not in allowed or kind in found or not specification.get("Tags"):
            raise _invalid(f"The tag specification for '{kind}' is not valid here, is repeated or is empty")
        found[kind] = checked_tags(specification["Tags"])
    in_metadata = request.get("MetadataOptions", {}).get("InstanceMetadataTags") == "enabled"
    if in_metadata and any("/" in key or " " in key for key in found.get("instance", {})):
        raise _invalid("With tags in instance metadata, a tag key cannot hold '/' or a space")
    return found


def _user_data(request):
    try:
        data = base64.b64decode(request.get("UserData", ""), validate=True)
    except binascii.Error:
        raise _invalid("Invalid BASE64 encoding of user data.") from None
    if len(data) > MAX_USER_DATA_BYTES:
        raise _invalid(f"User data is limited to {MAX_USER_DATA_BYTES} bytes")
    return data


def _disks(request, image):
    root = {"VolumeSize": image.root_gib, "DeleteOnTermination": image.delete_on_termination}
    disks = {image.root_device: root}
    for mapping in request.get("BlockDeviceMappings", []):
        if "Ebs" in mapping:
            disks.setdefault(mapping["DeviceName"], {"DeleteOnTermination": True}).update(mapping["Ebs"])
    if root["VolumeSize"] < image.root_gib:
        message = f"Volume of size {root['VolumeSize']}GB is smaller than snapshot, {image.root_gib}GB"
        raise ApiError("InvalidBlockDeviceMapping", message)
    return disks


def _market(request):
    options = request.get("InstanceMarketOptions", {})
    if options.get("MarketType") != "spot":
        return "on-demand"
    spot = options.get("SpotOptions", {})
    if spot.get("SpotInstanceType") == "persistent":
        raise ApiError("UnsupportedOperation", "The test cloud has no persistent spot requests.")
    if "stop" in (request.get("InstanceInitiatedShutdownBehavior"), spot.get("InstanceInterruptionBehavior")):
        raise _conflict("A one-time Spot Instance cannot be stopped, so it must terminate on shutdown.")
    return "spot"


def _check_type(cloud, region, name, image):
    if not cloud.market.zones(region, name):
        raise _invalid(f"Invalid value '{name}' for InstanceType.")
    if image.architecture not in INSTANCE_TYPES[name]["ProcessorInfo"]["SupportedArchitectures"]:
        raise _invalid(
            f"The architecture of instance type {name} does not match the AMI's, '{image.architecture}'."
        )


def _interface(request):
    """The first network interface, from whichever of the two ways the request describes it."""
    interfaces = request.get("NetworkInterfaces")
    if not interfaces:
        return {"SubnetId": request.get("SubnetId"), "Groups": request.get("SecurityGroupIds", [])}
    if {"SubnetId", "SecurityGroupIds", "SecurityGroups"} & set(request):
        raise _conflict(
            "Network interfaces and an instance-level subnet or security group may not be combined"
        )
    return interfaces[0]


def _named_zone(cloud, region, request):
    zone = request.get("Placement", {}).get("AvailabilityZone")
    if subnet_id := _interface(request).get("SubnetId"):
        subnet_zone = cloud.account.subnet(region, subnet_id).availability_zone
        if zone not in (None, subnet_zone):
            raise _invalid(f"Subnet '{subnet_id}' is not in the availability zone {zone}")
        return subnet_zone
    return zone


def _subnet(cloud, region, request, market):
    name, zone = request["InstanceType"], _named_zone(cloud, region, request)
    offered = cloud.market.zones(region, name)
    if zone and zone not in offered:
        message = (
            f"Your requested instance type ({name}) is not supported in your requested Availability Zone"
        )
        raise ApiError("Unsupported", f"{message} ({zone}).")
    if subnet_id := _interface(request).get("SubnetId"):
        return cloud.account.subnet(region, subnet_id)
    defaults = cloud.account.default_subnets(region)
    usable = [one for one in ([zone] if zone else offered) if one in defaults]
    if not usable:
        raise ApiError("VPCIdNotSpecified", "No default VPC for this user")
    return defaults[max(usable, key=lambda one: cloud.market.stock(name, one, market))]


def _groups(cloud, region, request, subnet):
    known = {key: group for key, group in cloud.account.groups(region).items() if cloud.group_is_visible(key)}
    by_name = {group.name: key for key, group in known.items() if group.vpc_id == subnet.vpc_id}
    wanted = [
        *_interface(request).get("Groups", []),
        *(by_name.get(n, n) for n in request.get("SecurityGroups", [])),
    ]
    for key in wanted:
        if key not in known:
            raise ApiError("InvalidGroup.NotFound", f"The security group '{key}' does not exist")
        if known[key].vpc_id != subnet.vpc_id:
            raise ApiError(
                "InvalidParameter", f"Security group {key} and {subnet.id} belong to different networks."
            )
    return {key: known[key].name for key in wanted or [by_name["default"]]}


def _public_key(cloud, region, request):
    name = request.get("KeyName")
    if name is None:
        return None
    pair = cloud.account.ec2(region).key_pairs.get(name)
    if not pair:
        raise ApiError("InvalidKeyPair.NotFound", f"The key pair '{name}' does not exist")
    return pair.public_key


def _check_profile(cloud, request):
    if profile := request.get("IamInstanceProfile"):
        name = profile.get("Name") or profile["Arn"].rpartition("/")[2]
        if not cloud.account.has_instance_profile(name):
            raise _invalid(
                f"Value ({name}) for parameter iamInstanceProfile.name is invalid. "
                "Invalid IAM Instance Profile name"
            )
        profile["Arn"] = f"arn:aws:iam::{cloud.account.id}:instance-profile/{name}"


def _room_in_placement_group(cloud, region, request, zone):
    name = request.get("Placement", {}).get("GroupName")
    if not name:
        return request["MaxCount"]
    group = cloud.placement_groups.get((region, name))
    if not group:
        raise ApiError("InvalidPlacementGroup.Unknown", f"The placement group '{name}' is unknown.")
    if (
        group.strategy
        not in INSTANCE_TYPES[request["InstanceType"]]["PlacementGroupInfo"]["SupportedStrategies"]
    ):
        raise _conflict(f"{group.strategy} placement groups do not support {request['InstanceType']}.")
    zones = [i.zone for i in cloud.instances(region=region) if i.placement_group == name]
    if group.strategy == "cluster" and set(zones) - {zone}:
        raise _invalid(f"The placement group '{name}' is in use in another availability zone, {zones[0]}.")
    return MAX_SPREAD_PER_ZONE - zones.count(zone) if group.strategy == "spread" else request["MaxCount"]


def grant(cloud, region, name, zone, market, least, most):
    """How many of `least` to `most` instances the quota and the stock allow. Takes them from the stock."""
    group = quota_group(name)
    limit = cloud.market.quota(region, group, market)
    live = cloud.instances("pending", "running", region=region)
    used = sum(vcpus(i.type) for i in live if i.market == market and quota_group(i.type) == group)
    within_quota = (limit - used) // vcpus(name)
    if within_quota < least and market == "spot":
        raise ApiError("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded")
    if within_quota < least:
        raise ApiError(
            "VcpuLimitExceeded", f"You asked for more than your current vCPU limit of {limit} allows."
        )
    count = min(most, within_quota, cloud.market.stock(name, zone, market))
    if count < least:
        raise ApiError("InsufficientInstanceCapacity", f"There is not enough {name} capacity in {zone}.")
    cloud.market.take(name, zone, market, count)
    return count


def _count(cloud, region, request, subnet, market):
    name, zone, least = request["InstanceType"], subnet.availability_zone, request["MinCount"]
    cap = request.get("InstanceMarketOptions", {}).get("SpotOptions", {}).get("MaxPrice")
    if cap and float(cap) < (price := cloud.market.spot_price(name, zone)):
        raise ApiError("SpotMaxPriceTooLow", f"Your Spot price of {cap} is lower than the current {price}.")
    addresses = subnet.cidr.num_addresses - 5 - sum(i.subnet is subnet for i in cloud.instances())
    if addresses < least:
        raise ApiError(
            "InsufficientFreeAddressesInSubnet", f"Subnet '{subnet.id}' has too few free addresses."
        )
    room = _room_in_placement_group(cloud, region, request, zone)
    if room < least:
        raise ApiError("InsufficientInstanceCapacity", "The placement group is full in this zone.")
    return grant(cloud, region, name, zone, market, least, min(request["MaxCount"], addresses, room))


def _launch(cloud, call):
    region, request = call.region, {"InstanceType": "m1.small"} | copy.deepcopy(call.params)
    if "LaunchTemplate" in request:
        raise ApiError("UnsupportedOperation", "The test cloud does not launch from templates.")
    if not 1 <= request["MinCount"] <= request["MaxCount"]:
        raise _invalid("MinCount must be at least 1 and at most MaxCount")
    image, market = find_image(cloud, region, request.get("ImageId", "")), _market(request)
    _check_type(cloud, region, request["InstanceType"], image)
    _check_profile(cloud, request)
    subnet = _subnet(cloud, region, request, market)
    tags, disks = _tags_by_resource(request, market), _disks(request, image)
    maps_public_ip = str(subnet.map_public_ip_on_launch).lower() == "true"
    shared = {
        "region": region,
        "zone": subnet.availability_zone,
        "type": request["InstanceType"],
        "market": market,
        "image": image,
        "subnet": subnet,
        "groups": _groups(cloud, region, request, subnet),
        "user_data": _user_data(request),
        "public_key": _public_key(cloud, region, request),
        "wants_public_ip": _interface(request).get("AssociatePublicIpAddress", maps_public_ip),
        "interface_tags": tags.get("network-interface", {}),
        "reservation": new_id("r"),
    }
    refuse_dry_run(call)
    if cloud.account.plan == "FREE" and request["InstanceType"] not in FREE_PLAN_TYPES:
        raise ApiError(
            "InvalidParameterCombination", "The specified instance type is not eligible for Free Tier."
        )
    instances = [
        Instance(
            **shared,
            request=dict(request),
            launch_index=index,
            tags=dict(tags.get("instance", {})),
            volumes=[Volume(device, disk, dict(tags.get("volume", {}))) for device, disk in disks.items()],
        )
        for index in range(_count(cloud, region, request, subnet, market))
    ]
    cloud.fleet.add(instances)
    return instances


def _replay(cloud, call, params, instances):
    if params != call.params:
        raise ApiError("IdempotentParameterMismatch", "This client token was used with other arguments.")
    if cloud.replay_of_terminated_fails and any(i.state == "terminated" for i in instances):
        raise ApiError("IdempotentInstanceTerminated", "This client token belongs to a terminated instance.")
    return instances


@handles("RunInstances")
def _run_instances(cloud, call):
    token = call.params.get("ClientToken", "")
    if len(token) > MAX_TOKEN_CHARS or not token.isascii():
        raise _invalid(f"A client token has at most {MAX_TOKEN_CHARS} ASCII characters")
    scope = _named_zone(cloud, call.region, call.params) or call.region, token
    if token and scope in cloud.launches:
        instances = _replay(cloud, call, *cloud.launches[scope])
    else:
        instances = _launch(cloud, call)
        cloud.launches[scope] = call.params, instances
    described = [instance.describe() for instance in instances]
    return {"ReservationId": instances[0].reservation, "OwnerId": cloud.account.id, "Instances": described}


@handles("CreateFleet")
@handles("RequestSpotInstances")
@handles("RequestSpotFleet")
@handles("AllocateAddress")
def _refuse(cloud, call):
    # moto would answer with machines or addresses that the cloud's own list knows nothing of.
    raise ApiError("UnsupportedOperation", f"The test cloud does not offer {call.action}.")
