"""The EC2 calls on existing instances, and on what they hold: tags, disks and groups."""

import itertools
from dataclasses import dataclass, field

from tests.testcloud.aws.instances import BY_USER, new_id, state_of, utc
from tests.testcloud.aws.launch import checked_tags, grant
from tests.testcloud.aws.listing import filtered, paged, tag_list
from tests.testcloud.aws.wire import ApiError, handles, refuse_dry_run

MAX_IDS = 1000
MAX_CONSOLE_BYTES = 64 * 1024

_INSTANCE_FILTERS = {
    "availability-zone": lambda i: i.zone,
    "client-token": lambda i: i.request.get("ClientToken"),
    "image-id": lambda i: i.image.id_in(i.region),
    "instance-id": lambda i: i.id,
    "instance-lifecycle": lambda i: "spot" if i.market == "spot" else None,
    "instance-state-name": lambda i: i.state,
    "instance-type": lambda i: i.type,
    "instance.group-id": lambda i: [] if i.state == "terminated" else list(i.groups),
    "ip-address": lambda i: i.public_ip,
    "key-name": lambda i: i.request.get("KeyName"),
    "launch-time": lambda i: f"{utc(i.launched_at):%Y-%m-%dT%H:%M:%S}.000Z",
    "placement-group-name": lambda i: i.placement_group,
    "private-ip-address": lambda i: i.private_ip,
    "reservation-id": lambda i: i.reservation,
    "subnet-id": lambda i: i.subnet.id,
    "vpc-id": lambda i: i.subnet.vpc_id,
}


def _find(cloud, call, ids=None):
    """The instances that a call names. One unknown id fails the whole call."""
    ids = ids or call.params.get("InstanceIds") or [call.params.get("InstanceId", "")]
    if len(ids) > MAX_IDS:
        raise ApiError("InvalidParameterValue", f"A call takes at most {MAX_IDS} instance ids")
    if malformed := [one for one in ids if not one.startswith("i-")]:
        raise ApiError("InvalidInstanceID.Malformed", f'Invalid id: "{malformed[0]}"')
    listed = {instance.id: instance for instance in cloud.fleet.listed(call.region)}
    if missing := [one for one in ids if one not in listed]:
        noun, verb = ("IDs", "do") if missing[1:] else ("ID", "does")
        raise ApiError(
            "InvalidInstanceID.NotFound", f"The instance {noun} '{', '.join(missing)}' {verb} not exist"
        )
    refuse_dry_run(call)
    return [listed[one] for one in dict.fromkeys(ids)]


@handles("DescribeInstances")
def _describe_instances(cloud, call):
    if "InstanceIds" not in call.params:
        refuse_dry_run(call)
        found = filtered(cloud.fleet.listed(call.region), call, _INSTANCE_FILTERS)
        found, token = paged(cloud, call, found, key=lambda i: i.reservation + i.id, largest=1000)
    elif "MaxResults" in call.params:
        raise ApiError("InvalidParameterCombination", "instancesSet cannot be used with maxResults")
    else:
        found, token = filtered(_find(cloud, call), call, _INSTANCE_FILTERS), None
    reservations = [
        {"ReservationId": key, "OwnerId": cloud.account.id, "Instances": [i.describe() for i in members]}
        for key, members in itertools.groupby(found, key=lambda i: i.reservation)
    ]
    return {"Reservations": reservations, "NextToken": token}


def _changes(instances, change):
    before = [instance.state for instance in instances]
    for instance in instances:
        change(instance)
    return [
        {
            "InstanceId": instance.id,
            "PreviousState": state_of(state),
            "CurrentState": state_of(instance.state),
        }
        for instance, state in zip(instances, before, strict=True)
    ]


def _require_states(instances, verb, *states):
    for instance in instances:
        if instance.state not in states:
            message = f"The instance '{instance.id}' is not in a state from which it can be {verb}."
            raise ApiError("IncorrectInstanceState", message)


@handles("TerminateInstances")
def _terminate(cloud, call):
    instances = _find(cloud, call)
    if protected := [i.id for i in instances if i.request.get("DisableApiTermination")]:
        raise ApiError("OperationNotPermitted", f"The instance '{protected[0]}' may not be terminated.")
    return {"TerminatingInstances": _changes(instances, lambda i: cloud.fleet.terminate(i, BY_USER))}


@handles("StopInstances")
def _stop(cloud, call):
    instances = _find(cloud, call)
    if spot := [i.id for i in instances if i.market == "spot"]:
        raise ApiError("UnsupportedOperation", f"You can't stop the one-time Spot Instance '{spot[0]}'.")
    _require_states(instances, "stopped", "running", "stopping", "stopped")

    def stop(instance):
        if instance.state == "running":
            cloud.fleet.move(instance, "stopping", BY_USER)

    return {"StoppingInstances": _changes(instances, stop)}


@handles("StartInstances")
def _start(cloud, call):
    instances = _find(cloud, call)
    _require_states(instances, "started", "stopped", "pending", "running")

    def start(instance):
        if instance.state == "stopped":
            grant(cloud, call.region, instance.type, instance.zone, instance.market, 1, 1)
            cloud.fleet.start([instance])

    return {"StartingInstances": _changes(instances, start)}


@handles("DescribeInstanceAttribute")
def _describe_attribute(cloud, call):
    (instance,) = _find(cloud, call)
    name = call.params["Attribute"][0].upper() + call.params["Attribute"][1:]
    known = {"InstanceInitiatedShutdownBehavior": instance.shutdown_behavior, "DisableApiTermination": False}
    return {"InstanceId": instance.id, name: {"Value": (known | instance.request).get(name)}}


@handles("ModifyInstanceAttribute")
def _modify_attribute(cloud, call):
    (instance,) = _find(cloud, call)
    for name in set(call.params) - {"InstanceId", "DryRun"}:
        if name not in ("DisableApiTermination", "InstanceInitiatedShutdownBehavior"):
            raise ApiError("UnsupportedOperation", f"The test cloud cannot change {name}.")
        instance.request[name] = call.params[name]["Value"]
    return {}


@handles("GetConsoleOutput")
def _console_output(cloud, call):
    (instance,) = _find(cloud, call)
    lagging = call.at < instance.launched_at + cloud.console_delay_s
    output = b"" if lagging else cloud.console(instance.id).encode()[-MAX_CONSOLE_BYTES:]
    return {"InstanceId": instance.id, "Timestamp": utc(call.at), "Output": output or None}


def _tagged_instances(cloud, call):
    ids = call.params["Resources"]
    return _find(cloud, call, ids) if any(one.startswith("i-") for one in ids) else []


@handles("CreateTags")
def _create_tags(cloud, call):
    checked_tags(call.params["Tags"])
    merged = {i: checked_tags(call.params["Tags"], i.tags) for i in _tagged_instances(cloud, call)}
    for instance, tags in merged.items():
        instance.tags = tags
    return {} if merged else None


@handles("DeleteTags")
def _delete_tags(cloud, call):
    instances = _tagged_instances(cloud, call)
    for instance, tag in itertools.product(instances, call.params.get("Tags", [])):
        if tag.get("Value") in (None, instance.tags.get(tag["Key"])):
            instance.tags.pop(tag["Key"], None)
    return {} if instances else None


@handles("DescribeVolumes")
def _describe_volumes(cloud, call):
    owners = {volume.id: i for i in cloud.fleet.listed(call.region) for volume in i.volumes}
    volumes = [v for v in cloud.volumes() if v.id in owners and v.id in call.params.get("VolumeIds", [v.id])]
    fields = {"attachment.instance-id": lambda v: owners[v.id].id, "volume-id": lambda v: v.id}
    described = [
        {
            **volume.settings,
            "VolumeId": volume.id,
            "Size": volume.settings.get("VolumeSize"),
            "State": "available" if owners[volume.id].state == "terminated" else "in-use",
            "Tags": tag_list(volume.tags),
        }
        for volume in filtered(volumes, call, fields)
    ]
    return {"Volumes": described}


@handles("AuthorizeSecurityGroupIngress")
def _authorize(cloud, call):
    if not cloud.group_is_visible(key := call.params.get("GroupId")):
        raise ApiError("InvalidGroup.NotFound", f"The security group '{key}' does not exist")


@handles("DeleteSecurityGroup")
def _delete_group(cloud, call):
    key, name = call.params.get("GroupId"), call.params.get("GroupName")
    if any(key in i.groups or name in i.groups.values() for i in cloud.instances(region=call.region)):
        raise ApiError("DependencyViolation", f"resource {key or name} has a dependent object")


@dataclass
class PlacementGroup:
    name: str
    strategy: str
    tags: dict
    id: str = field(default_factory=lambda: new_id("pg"))

    def describe(self):
        names = {"GroupName": self.name, "GroupId": self.id}
        return names | {"Strategy": self.strategy, "State": "available", "Tags": tag_list(self.tags)}


def _placement_group(cloud, region, name):
    if (region, name) not in cloud.placement_groups:
        raise ApiError("InvalidPlacementGroup.Unknown", f"The placement group '{name}' is unknown.")
    return cloud.placement_groups[region, name]


@handles("CreatePlacementGroup")
def _create_placement_group(cloud, call):
    refuse_dry_run(call)
    name = call.params["GroupName"]
    if (call.region, name) in cloud.placement_groups:
        raise ApiError("InvalidPlacementGroup.Duplicate", f"The placement group '{name}' already exists.")
    tags = checked_tags([tag for spec in call.params.get("TagSpecifications", []) for tag in spec["Tags"]])
    group = cloud.placement_groups[call.region, name] = PlacementGroup(name, call.params["Strategy"], tags)
    return {"PlacementGroup": group.describe()}


@handles("DescribePlacementGroups")
def _describe_placement_groups(cloud, call):
    refuse_dry_run(call)
    names = call.params.get("GroupNames") or [
        n for region, n in cloud.placement_groups if region == call.region
    ]
    groups = [_placement_group(cloud, call.region, name) for name in names]
    fields = {
        "group-name": lambda g: g.name,
        "strategy": lambda g: g.strategy,
        "state": lambda _: "available",
    }
    return {"PlacementGroups": [group.describe() for group in filtered(groups, call, fields)]}


@handles("DeletePlacementGroup")
def _delete_placement_group(cloud, call):
    refuse_dry_run(call)
    name = _placement_group(cloud, call.region, call.params["GroupName"]).name
    if any(instance.placement_group == name for instance in cloud.instances(region=call.region)):
        raise ApiError("InvalidPlacementGroup.InUse", f"The placement group '{name}' is in use.")
    del cloud.placement_groups[call.region, name]
    return {}
