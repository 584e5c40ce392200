"""The RunInstances request for an order, and the call that sends it."""

from __future__ import annotations

import base64
import string
from dataclasses import dataclass

from tidemill.model.machines import Fault, LaunchOrder
from tidemill.model.offers import SPOT
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2 import tags
from tidemill.providers.ec2.aws.errors import VCPU_QUOTA_CODES, AwsError, explain_quota
from tidemill.providers.ec2.aws.session import Aws, Json
from tidemill.providers.ec2.catalog.offers import root_disk_gib
from tidemill.providers.ec2.instances.images import Image
from tidemill.providers.ec2.instances.overrides import apply_overrides
from tidemill.providers.ec2.instances.user_data import build_user_data
from tidemill.providers.ec2.resources.efs import Mount
from tidemill.providers.ec2.settings import Disk, Ec2Pool

# Families whose instance store is not NVMe, and so must be asked for: the most disks that any size has.
_MAPPED_STORES = {"c3": 2, "m3": 2, "r3": 2, "x1": 2, "x1e": 2, "h1": 8, "i2": 8, "d2": 24}


@dataclass(frozen=True)
class LaunchResources:
    """What exists in the account by the time of a launch."""

    home_id: str
    image: Image
    subnet_id: str
    group_id: str | None
    key_name: str | None
    public_key: str
    efs: Mount | None = None


def build_request(pool: Ec2Pool, order: LaunchOrder, resources: LaunchResources) -> Json:
    """As JSON, so the user-data is in base64."""
    offer = order.offer
    store_count = _MAPPED_STORES.get(offer.instance_type.split(".")[0], 0) if pool.instance_store else 0
    store_letters = string.ascii_lowercase[1 : 1 + store_count]
    user_data = build_user_data(pool, order.launch_secret, resources.public_key, store_letters, resources.efs)
    groups = [resources.group_id, *pool.security_groups, resources.efs and resources.efs.group_id]
    request: Json = {
        "ClientToken": order.token,
        "MinCount": order.min_count,
        "MaxCount": order.count,
        "InstanceType": offer.instance_type,
        "ImageId": resources.image.id,
        "UserData": base64.b64encode(user_data).decode(),
        # A stopped machine keeps its results. Spot machines cannot stop.
        "InstanceInitiatedShutdownBehavior": "stop",
        # A second hop lets containers use the role. Without a role, they have no business there.
        "MetadataOptions": {
            "HttpTokens": "required",
            "HttpPutResponseHopLimit": 2 if pool.iam_profile else 1,
        },
        "NetworkInterfaces": [
            {
                "DeviceIndex": 0,
                "SubnetId": resources.subnet_id,
                "Groups": [group for group in groups if group],
                "AssociatePublicIpAddress": pool.public_ip,
            }
        ],
        "BlockDeviceMappings": _disks(pool, resources.image, store_letters),
        "TagSpecifications": tags.tag_specifications(
            _tags(pool, order, resources.home_id), "instance", "volume", "network-interface"
        ),
        **_options(pool, order, resources),
    }
    try:
        return apply_overrides(request, pool.launch_overrides)
    except (TypeError, KeyError, AttributeError) as error:
        cure = "Write them as the parameters of RunInstances."
        raise ProviderError(Fault.INVALID, f"pool {pool.name}: launch_overrides: {error}. {cure}") from error


def run_instances(aws: Aws, request: Json) -> list[Json]:
    """Exactly one attempt."""
    parameters = dict(request)
    if "UserData" in parameters:  # botocore encodes it for this call
        parameters["UserData"] = base64.b64decode(parameters["UserData"])
    try:
        return list(aws.call("RunInstances", attempts=1, **parameters)["Instances"])
    except AwsError as error:
        if error.code in VCPU_QUOTA_CODES:
            raise explain_quota(
                error, request.get("InstanceType", ""), aws.region, aws.site.profile
            ) from error
        raise


def price_text(hourly_usd: float) -> str:
    """As EC2 writes spot prices: with up to six decimals, and no exponent."""
    return f"{hourly_usd:.6f}".rstrip("0").rstrip(".")


def _options(pool: Ec2Pool, order: LaunchOrder, resources: LaunchResources) -> Json:
    options: Json = {}
    if order.offer.market == SPOT:
        options["InstanceMarketOptions"] = {"MarketType": "spot"}
        # Only where it is stated: the market's price is paid in any case, and a cap adds interruptions.
        if pool.max_price is not None:
            options["InstanceMarketOptions"]["SpotOptions"] = {"MaxPrice": price_text(pool.max_price)}
    if resources.key_name:
        options["KeyName"] = resources.key_name
    if pool.iam_profile:
        options["IamInstanceProfile"] = {
            "Arn" if pool.iam_profile.startswith("arn:") else "Name": pool.iam_profile
        }
    if pool.placement_group:
        options["Placement"] = {"GroupName": pool.placement_group}
    if pool.monitoring:
        options["Monitoring"] = {"Enabled": True}
    return options


def _disks(pool: Ec2Pool, image: Image, store_letters: str) -> list[Json]:
    disk = pool.disk or Disk()
    root: Json = {"VolumeSize": root_disk_gib(pool, image.root_gib), "VolumeType": disk.type}
    if disk.iops:
        root["Iops"] = disk.iops
    if disk.throughput:
        root["Throughput"] = disk.throughput
    return [
        {"DeviceName": image.root_device, "Ebs": root},
        # Named, so that they too are deleted with the machine, whatever the image says.
        *({"DeviceName": device, "Ebs": {}} for device in image.other_devices),
        *(
            {"DeviceName": f"/dev/sd{letter}", "VirtualName": f"ephemeral{index}"}
            for index, letter in enumerate(store_letters)
        ),
    ]


def _tags(pool: Ec2Pool, order: LaunchOrder, home_id: str) -> dict[str, str]:
    return {
        "Name": f"tidemill-{pool.name}",
        **{key: value for key, value in pool.tags.items() if not key.startswith(tags.PREFIX)},
        tags.HOME: home_id,
        tags.OWNER: order.owner,
        tags.POOL: pool.name,
        tags.LAUNCH: order.launch_id,
        tags.CONFIG: pool.config_hash,
        **({} if pool.public_ip else {tags.PRIVATE: "true"}),
    }
