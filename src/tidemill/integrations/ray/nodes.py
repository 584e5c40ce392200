"""What is known of a cluster's nodes: EC2's last listing, corrected by what this process has done since.

EC2's listings lag, but Ray expects a new node, a new tag and an ending to show at once.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME, TAG_RAY_NODE_NAME

from tidemill.providers.ec2.aws.session import Aws, Json, where
from tidemill.providers.ec2.instances.inventory import describe_by_id, describe_instances, read_machine
from tidemill.providers.ec2.tags import read_tags

ALIVE = ("pending", "running")
STOPPED_STATES = ("stopping", "stopped")
ENDED = ("shutting-down", "terminated")
# How long a listing may contradict what was done.
LAUNCH_LAG_S, CHANGE_LAG_S = 300, 120
FORGET_AFTER_S = 3600


@dataclass
class Node:
    id: str
    state: str = "terminated"
    is_spot: bool = False
    token: str = ""
    image_id: str = ""
    key_name: str = ""
    instance_type: str = ""
    private_ip: str | None = None
    public_ip: str | None = None
    stopped_at: float | None = None
    listed_tags: dict[str, str] = field(default_factory=dict)
    written_tags: dict[str, tuple[str, float]] = field(default_factory=dict)  # each with how long it prevails
    own_state_until: float = 0.0
    known_at: float = field(default_factory=time.monotonic)

    @property
    def tags(self) -> dict[str, str]:
        now, written = time.monotonic(), self.written_tags
        return self.listed_tags | {key: value for key, (value, until) in written.items() if now < until}

    def read(self, instance: Json) -> None:
        self.state = instance["State"]["Name"]
        self.is_spot = instance.get("InstanceLifecycle") == "spot" or "SpotInstanceRequestId" in instance
        self.token = instance.get("ClientToken", "")
        self.image_id = instance.get("ImageId", "")
        self.key_name = instance.get("KeyName", "")
        self.instance_type = instance.get("InstanceType", "")
        self.private_ip = instance.get("PrivateIpAddress") or self.private_ip
        self.public_ip = instance.get("PublicIpAddress")
        self.stopped_at = read_machine(instance).changed_at
        self.listed_tags = from_ec2(read_tags(instance)) or self.listed_tags
        self.own_state_until = 0.0
        self.known_at = time.monotonic()


class Nodes:
    def __init__(self, aws: Aws, cluster_name: str) -> None:
        self._aws = aws
        self._cluster_name = cluster_name
        self._lock = threading.Lock()
        self._listing = threading.Lock()
        self._listed_at = float("-inf")
        self._nodes: dict[str, Node] = {}

    def refresh(self, unless_newer_than_s: float = 0.0) -> None:
        asked_at = time.monotonic()
        with self._listing:
            if self._listed_at > asked_at - unless_newer_than_s:
                return
            began_at = time.monotonic()
            listed = describe_instances(self._aws, where(f"tag:{TAG_RAY_CLUSTER_NAME}", self._cluster_name))
            # The filter takes * and ? in a name for wildcards.
            own = [one for one in listed if read_tags(one).get(TAG_RAY_CLUSTER_NAME) == self._cluster_name]
            with self._lock:
                self._merge_listing({instance["InstanceId"]: instance for instance in own}, began_at)
            self._listed_at = began_at

    def matching(self, states: Iterable[str], tags: Mapping[str, str]) -> list[Node]:
        wanted = {**tags, TAG_RAY_CLUSTER_NAME: self._cluster_name}.items()
        with self._lock:
            return [
                node for node in self._nodes.values() if node.state in states and wanted <= node.tags.items()
            ]

    def get(self, node_id: str) -> Node:
        """One that EC2 does not know counts as terminated."""
        if node_id not in self._nodes:
            self.refresh()
        if node := self._nodes.get(node_id):
            return node
        node = Node(node_id)
        for instance in describe_by_id(self._aws, [node_id]):
            node.read(instance)
        with self._lock:
            return self._nodes.setdefault(node_id, node)

    def launched(self, instances: Iterable[Json], tags: Mapping[str, str], is_spot: bool) -> None:
        with self._lock:
            for instance in instances:
                if instance["InstanceId"] not in self._nodes:
                    node = Node(instance["InstanceId"])
                    node.read(instance)
                    node.listed_tags, node.is_spot = dict(tags), is_spot or node.is_spot
                    node.own_state_until = time.monotonic() + LAUNCH_LAG_S
                    self._nodes[node.id] = node

    def changed(self, nodes: Iterable[Node], state: str) -> None:
        with self._lock:
            for node in nodes:
                node.state, node.public_ip, node.known_at = state, None, time.monotonic()
                node.own_state_until = time.monotonic() + CHANGE_LAG_S

    def tagged(self, nodes: Iterable[Node], tags: Mapping[str, str]) -> None:
        until = time.monotonic() + LAUNCH_LAG_S
        with self._lock:
            for node in nodes:
                node.written_tags = node.written_tags | {key: (value, until) for key, value in tags.items()}

    def _merge_listing(self, listed: Mapping[str, Json], began_at: float) -> None:
        now = time.monotonic()
        for node_id, instance in listed.items():
            node = self._nodes.setdefault(node_id, Node(node_id, known_at=began_at))
            state = instance["State"]["Name"]
            agrees = state in ENDED or any(
                state in group and node.state in group for group in (ALIVE, STOPPED_STATES)
            )
            if node.known_at <= began_at and (agrees or now >= node.own_state_until):
                node.read(instance)
        for node in list(self._nodes.values()):
            if node.id not in listed and now >= node.own_state_until:
                node.state = "terminated"
                if now - node.known_at > FORGET_AFTER_S:
                    del self._nodes[node.id]


def to_ec2(tags: Mapping[str, str]) -> dict[str, str]:
    return {"Name" if key == TAG_RAY_NODE_NAME else key: value for key, value in tags.items()}


def from_ec2(tags: Mapping[str, str]) -> dict[str, str]:
    return {TAG_RAY_NODE_NAME if key == "Name" else key: value for key, value in tags.items()}
