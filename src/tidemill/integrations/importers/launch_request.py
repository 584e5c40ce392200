"""Turns the parameters of RunInstances, which Ray and ClearML let users write, into a pool's settings."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tidemill.config.value_types import BadValue
from tidemill.inputs.scalars import typed
from tidemill.integrations.importers.sections import is_blank
from tidemill.model.offers import SPOT
from tidemill.providers.ec2.keys import OWN_PARAMETERS, RESERVED_TAG_PREFIXES, TEXT_PARAMETERS

ROOT_DEVICES = ("/dev/sda1", "/dev/xvda")
_RENAMED = {"ImageId": "image", "KeyName": "key_name", "UserData": "user_data"}
_LISTED = {
    "InstanceType": "instance_types",
    "SubnetId": "subnets",
    "SubnetIds": "subnets",
    "SecurityGroupIds": "security_groups",
}
_DISK_KEYS = {"VolumeSize": "size", "VolumeType": "type", "Iops": "iops", "Throughput": "throughput"}
_ALWAYS_ON = ("DeleteOnTermination", "Encrypted")
_DEFAULT_IMAGES = ("default", "latest_dlami")
_NOT_PASSED_ON = (*OWN_PARAMETERS, "DisableApiTermination", "DisableApiStop", "SecurityGroups")


@dataclass
class ImportedSettings:
    settings: dict[str, Any] = field(default_factory=dict)
    unmapped: list[str] = field(default_factory=list)  # parameters, as dotted paths

    def extend(self, key: str, values: Any) -> None:
        values = values if isinstance(values, list) else [values]
        self.settings[key] = [
            *self.settings.get(key, []),
            *(value for value in values if not is_blank(value)),
        ]

    def override(self, parameter: str, value: Any) -> None:
        if value not in ([], {}):
            self.settings.setdefault("launch_overrides", {})[parameter] = value

    def leave(self, parameter: str, rest: Mapping[str, Any]) -> None:
        self.unmapped += [f"{parameter}.{key}" for key, value in rest.items() if not is_blank(value)]


def settings_from(request: Mapping[str, Any]) -> ImportedSettings:
    """Raises BadValue where a parameter does not have the shape that EC2 wants."""
    result = ImportedSettings()
    for parameter, value in typed(request, TEXT_PARAMETERS).items():
        if is_blank(value) or (parameter == "ImageId" and str(value).lower() in _DEFAULT_IMAGES):
            continue
        if parameter in _RENAMED:
            result.settings[_RENAMED[parameter]] = value
        elif parameter in _LISTED:
            result.extend(_LISTED[parameter], value)
        elif parameter in _STRUCTURED:
            try:
                _STRUCTURED[parameter](value, result)
            except (AttributeError, KeyError, TypeError):
                raise BadValue(
                    "this does not have the form that EC2's RunInstances takes.", parameter
                ) from None
        elif parameter in _NOT_PASSED_ON or not parameter[:1].isupper():
            result.unmapped.append(parameter)
        else:
            result.override(parameter, value)
    return result


def region_of_zone(zones: Sequence[str]) -> str | None:
    match = re.match(r"[a-z]+(-[a-z]+)+-[0-9]+", str(zones[0])) if zones else None
    return match[0] if match else None


def _market(options: dict[str, Any], result: ImportedSettings) -> None:
    if options.get("MarketType", SPOT) == SPOT:
        options.pop("MarketType", None)
        result.settings["market"] = SPOT
    spot = options.pop("SpotOptions", None) or {}
    if price := spot.pop("MaxPrice", None):
        result.settings["max_price"] = price
    usual = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
    result.leave("InstanceMarketOptions.SpotOptions", {k: v for k, v in spot.items() if usual.get(k) != v})
    result.leave("InstanceMarketOptions", options)


def _disks(mappings: list[dict[str, Any]], result: ImportedSettings) -> None:
    root = next((mapping for mapping in mappings if mapping["DeviceName"] in ROOT_DEVICES), None)
    if root and (volume := root.get("Ebs")):
        disk = {_DISK_KEYS[key]: value for key, value in volume.items() if key in _DISK_KEYS and value}
        if "size" in disk:
            disk["size"] = f"{disk['size']}GiB"
        if disk:
            result.settings["disk"] = disk["size"] if list(disk) == ["size"] else disk
        if all(key in _DISK_KEYS or (key in _ALWAYS_ON and on) for key, on in volume.items()):
            mappings = [mapping for mapping in mappings if mapping is not root]
    result.override("BlockDeviceMappings", mappings)


def _placement(placement: dict[str, Any], result: ImportedSettings) -> None:
    if zone := placement.pop("AvailabilityZone", None):
        result.extend("zones", zone)
    if group := placement.pop("GroupName", None):
        result.settings["placement_group"] = group
    result.override("Placement", placement)


def _interfaces(interfaces: list[dict[str, Any]], result: ImportedSettings) -> None:
    first = interfaces[0]
    result.extend("subnets", first.pop("SubnetId", None))
    result.extend("security_groups", first.pop("Groups", None))
    if "AssociatePublicIpAddress" in first:
        result.settings["public_ip"] = first.pop("AssociatePublicIpAddress")
    first.pop("DeviceIndex", None)
    first.pop("DeleteOnTermination", None)
    result.leave("NetworkInterfaces[0]", first)
    result.unmapped += [f"NetworkInterfaces[{index}]" for index in range(1, len(interfaces))]


def _tags(specifications: list[dict[str, Any]], result: ImportedSettings) -> None:
    for specification in specifications:
        resource = specification["ResourceType"]
        for tag in specification["Tags"]:
            if resource in ("instance", "volume") and not tag["Key"].lower().startswith(
                RESERVED_TAG_PREFIXES
            ):
                result.settings.setdefault("tags", {}).setdefault(tag["Key"], tag.get("Value") or "")
            else:
                result.unmapped.append(f"TagSpecifications.{resource}.{tag['Key']}")


def _profile(profile: dict[str, Any], result: ImportedSettings) -> None:
    result.settings["iam_profile"] = profile.get("Arn") or profile["Name"]


def _monitoring(monitoring: dict[str, Any], result: ImportedSettings) -> None:
    result.settings["monitoring"] = monitoring["Enabled"]


_STRUCTURED: dict[str, Callable[[Any, ImportedSettings], None]] = {
    "InstanceMarketOptions": _market,
    "BlockDeviceMappings": _disks,
    "Placement": _placement,
    "NetworkInterfaces": _interfaces,
    "TagSpecifications": _tags,
    "IamInstanceProfile": _profile,
    "Monitoring": _monitoring,
}
