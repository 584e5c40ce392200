"""Shared file systems. They hold people's data, so nothing here is ever deleted."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from tidemill.model.machines import Fault
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2 import tags
from tidemill.providers.ec2.aws.cache import MemoryCache
from tidemill.providers.ec2.aws.session import Aws, Json, pause
from tidemill.providers.ec2.resources.firewall import admit_groups, create_group, find_group
from tidemill.providers.ec2.resources.network import Subnet

MAX_AGE_S = 600
CREATION_ATTEMPTS = 6
MAX_TOKEN_CHARS = 64
_NFS = {"IpProtocol": "tcp", "FromPort": 2049, "ToPort": 2049}


@dataclass(frozen=True)
class Mount:
    file_system: str
    address: str  # of the zone's mount target. Its DNS name takes minutes to appear, and needs the VPC's DNS.
    group_id: str | None  # a node joins this to be admitted; None where the mount targets are the user's


class FileSystems:
    def __init__(self, aws: Aws, home_id: str, made: MemoryCache) -> None:
        self._aws = aws
        self._home_id = home_id
        self._made = made
        self._lock = threading.Lock()

    def mount(self, wanted: str | bool, subnet: Subnet) -> Mount:
        """`wanted` is an id, or True for the home's own. Makes a mount target if the zone has none."""
        key = ("mount target", wanted, subnet.vpc, subnet.zone)
        return self._made.get(key, MAX_AGE_S, lambda: self._mount(wanted, subnet))

    def _mount(self, wanted: str | bool, subnet: Subnet) -> Mount:
        with self._lock:
            file_system = wanted if isinstance(wanted, str) else self._own_file_system()
            targets = list(self._aws.pages("efs:DescribeMountTargets", FileSystemId=file_system))
            if other := next((t["VpcId"] for t in targets if t.get("VpcId", subnet.vpc) != subnet.vpc), None):
                raise ProviderError(
                    Fault.INVALID,
                    f"{file_system} is mounted in {other}, but the pool is in {subnet.vpc}. "
                    "Change subnets or efs.",
                )
            # The group belongs to the file system, so that it outlives this home and serves others.
            name = f"tidemill-{file_system}"
            group = find_group(self._aws, name, subnet.vpc)
            target = next((t for t in targets if t.get("AvailabilityZoneName") == subnet.zone), None)
            if target is None:
                labels = {tags.EFS: file_system}
                group = group or create_group(self._aws, name, subnet.vpc, "Tidemill NFS clients", labels)
                admit_groups(self._aws, group, [group["GroupId"]], _NFS)
                target = self._create_target(file_system, subnet, group)
            return Mount(file_system, target["IpAddress"], group["GroupId"] if group else None)

    def _create_target(self, file_system: str, subnet: Subnet, group: Json) -> Json:
        target = self._aws.call_or_none(
            "efs:CreateMountTarget",
            if_code="MountTargetConflict",
            FileSystemId=file_system,
            SubnetId=subnet.id,
            SecurityGroups=[group["GroupId"]],
        )
        if target is None:
            raise ProviderError(Fault.THROTTLED, f"{file_system} is getting a mount target in {subnet.zone}.")
        return target

    def _own_file_system(self) -> str:
        token = f"tidemill-{self._home_id}"[:MAX_TOKEN_CHARS]
        for attempt in range(1, CREATION_ATTEMPTS + 1):
            found = self._aws.call("efs:DescribeFileSystems", CreationToken=token)["FileSystems"]
            if not found:
                self._aws.call_or_none(
                    "efs:CreateFileSystem",
                    if_code="FileSystemAlreadyExists",
                    CreationToken=token,
                    Encrypted=True,
                    ThroughputMode="elastic",
                    Tags=tags.tag_list({"Name": token, tags.EFS: token}),
                )
            elif found[0]["LifeCycleState"] == "available":
                return str(found[0]["FileSystemId"])
            else:
                pause(attempt)
        raise ProviderError(Fault.THROTTLED, f"the file system {token} is not available yet.")
