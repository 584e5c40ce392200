"""Lays a pool's launch_overrides over a RunInstances request."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from tidemill.providers.ec2 import tags
from tidemill.providers.ec2.aws.session import Json

# What is paid for, how it is found again, and how it ends.
_FIXED = (
    "ClientToken",
    "MinCount",
    "MaxCount",
    "InstanceType",
    "UserData",
    "InstanceInitiatedShutdownBehavior",
)
_FORBIDDEN = ("DryRun", "DisableApiTermination", "DisableApiStop")
# Lists whose items are merged one by one, by these keys.
_IDENTIFIED_BY = {
    "BlockDeviceMappings": ("DeviceName",),
    "NetworkInterfaces": ("NetworkCardIndex", "DeviceIndex"),
    "TagSpecifications": ("ResourceType",),
    "Tags": ("Key",),
}
_INTERFACE_KEYS = {
    "SubnetId": "SubnetId",
    "SecurityGroupIds": "Groups",
    "PrivateIpAddress": "PrivateIpAddress",
}


def apply_overrides(request: Json, overrides: Mapping[str, Any]) -> Json:
    merged: Json = _merge(copy.deepcopy(request), _on_the_interface(overrides), "")
    merged.update({key: request[key] for key in _FIXED})
    for key in _FORBIDDEN:
        merged.pop(key, None)
    # Without the metadata service, a machine never reads its user-data, and so has no lease.
    merged["MetadataOptions"]["HttpEndpoint"] = "enabled"
    if "InstanceMarketOptions" in request:
        merged["InstanceMarketOptions"]["MarketType"] = "spot"
    if merged.get("InstanceMarketOptions", {}).get("MarketType") == "spot":
        # A persistent request would launch again after every termination.
        options = merged["InstanceMarketOptions"].setdefault("SpotOptions", {})
        options.update(SpotInstanceType="one-time", InstanceInterruptionBehavior="terminate")
        merged["InstanceInitiatedShutdownBehavior"] = "terminate"
    if "IamInstanceProfile" in overrides:  # a name and an ARN may not both be given
        merged["IamInstanceProfile"] = overrides["IamInstanceProfile"]
    _set_volume_defaults(merged["BlockDeviceMappings"])
    _restore_tags(merged["TagSpecifications"], request["TagSpecifications"])
    ours = request["NetworkInterfaces"][0]
    for interface in merged["NetworkInterfaces"]:
        interface.setdefault("SubnetId", merged["NetworkInterfaces"][0]["SubnetId"])
        interface.setdefault("DeleteOnTermination", True)
        interface["Groups"] = list(dict.fromkeys([*ours["Groups"], *interface.get("Groups", ())]))
    return merged


def _on_the_interface(overrides: Mapping[str, Any]) -> Json:
    """EC2 refuses these at the top level beside a network interface."""
    result = copy.deepcopy(dict(overrides))
    moved = {inner: result.pop(outer) for outer, inner in _INTERFACE_KEYS.items() if outer in result}
    if moved:
        result["NetworkInterfaces"] = [*result.get("NetworkInterfaces", ()), moved]
    return result


def _merge(base: Any, change: Any, name: str) -> Any:
    if isinstance(base, dict):
        if not isinstance(change, Mapping):
            raise TypeError(f"{name} must be a mapping")
        for key, value in change.items():
            base[key] = _merge(base.get(key), value, key)
        return base
    if isinstance(base, list) and name in _IDENTIFIED_BY:
        if not isinstance(change, list) or not all(isinstance(item, Mapping) for item in change):
            raise TypeError(f"{name} must be a list of mappings")
        items: dict[tuple[Any, ...], Any] = {}
        for item in (*base, *change):
            identity = tuple(item.get(key, 0) for key in _IDENTIFIED_BY[name])
            items[identity] = _merge(items.get(identity), item, name)
        return list(items.values())
    return change


def _set_volume_defaults(mappings: Sequence[Json]) -> None:
    for mapping in mappings:
        if "Ebs" in mapping:
            mapping["Ebs"].setdefault("DeleteOnTermination", True)
            mapping["Ebs"].setdefault("Encrypted", True)


def _restore_tags(specifications: Sequence[Json], originals: Sequence[Json]) -> None:
    ours = {key: value for key, value in tags.read_tags(originals[0]).items() if key.startswith(tags.PREFIX)}
    for specification in specifications:
        theirs = {k: v for k, v in tags.read_tags(specification).items() if not k.startswith(tags.PREFIX)}
        specification["Tags"] = tags.tag_list({**theirs, **ours})
