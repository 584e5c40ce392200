"""Placement groups."""

from __future__ import annotations

from pathlib import Path

from tidemill.model.machines import Fault
from tidemill.providers.ec2 import tags
from tidemill.providers.ec2.aws.cache import MemoryCache
from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import Aws, Json, where
from tidemill.providers.ec2.instances.inventory import describe_instances

MAX_AGE_S = 600


class PlacementGroups:
    """Some clouds that speak EC2's API lack these calls, and answer as for an internal error."""

    def __init__(self, aws: Aws, home_id: str, folder: Path, made: MemoryCache) -> None:
        self._aws = aws
        self._home_id = home_id
        self._folder = folder
        self._made = made

    def is_cluster(self, name: str) -> bool:
        """True too for one that is still to be made."""
        return all(group["Strategy"] == "cluster" for group in self._find(name) or ())

    def zone_of(self, name: str) -> str | None:
        filters = [where("placement-group-name", name), where("instance-state-name", "pending", "running")]
        try:
            for instance in describe_instances(self._aws, *filters):
                return str(instance["Placement"]["AvailabilityZone"])
        except AwsError as error:
            if error.failure.fault != Fault.UNKNOWN:
                raise
        return None

    def ensure(self, name: str) -> None:
        self._made.get(("placement group", name), MAX_AGE_S, lambda: self._ensure(name))

    def owned(self) -> list[str]:
        try:
            groups = self._describe(where(f"tag:{tags.HOME}", self._home_id))
        except AwsError:
            if self._marker.exists():
                raise
            return []
        return [group["GroupName"] for group in groups]

    @property
    def _marker(self) -> Path:
        """Exists once a group was made here. Until then, being unable to list them is no cause for alarm."""
        return self._folder / f"made-placement-group-{self._aws.region}"

    def _ensure(self, name: str) -> None:
        if self._find(name) == []:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._marker.touch()
            self._aws.call_or_none(
                "CreatePlacementGroup",
                if_code="InvalidPlacementGroup.Duplicate",
                GroupName=name,
                Strategy="cluster",
                TagSpecifications=tags.tag_specifications({tags.HOME: self._home_id}, "placement-group"),
            )

    def _find(self, name: str) -> list[Json] | None:
        """None where the cloud cannot say; the launch then will."""
        try:
            return self._describe(where("group-name", name))
        except AwsError as error:
            if error.failure.fault != Fault.UNKNOWN:
                raise
            return None

    def _describe(self, condition: Json) -> list[Json]:
        return list(self._aws.call("DescribePlacementGroups", Filters=[condition])["PlacementGroups"])
