"""A task's machine, where launchers expect boto3's resource."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tidemill import cluster
from tidemill.cluster.compat import util


@dataclass(frozen=True)
class Instance(cluster.Instance):
    """What Tidemill knows needs no call to AWS. All else is asked of boto3."""

    tags: list[dict[str, str]]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not (self.id.startswith("i-") and self.node.zone):
            raise AttributeError(f"{self.id} is not an EC2 instance, and so has no {name}.")
        return getattr(
            util.get_session().resource("ec2", region_name=self.node.region).Instance(self.id), name
        )
