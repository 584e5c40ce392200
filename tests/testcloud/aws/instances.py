"""Instances and the states that they pass through."""

import ipaddress
import itertools
import secrets
from dataclasses import dataclass, field
from datetime import datetime, timezone

from tests.testcloud.aws.amis import Image
from tests.testcloud.aws.listing import tag_list

STATE_CODES = {
    "pending": 0,
    "running": 16,
    "shutting-down": 32,
    "terminated": 48,
    "stopping": 64,
    "stopped": 80,
}
TERMINATED_LISTED_S = 3000
SPOT_NOTICE_S = 120
BY_USER = "Client.UserInitiatedShutdown", "User initiated shutdown"
BY_GUEST = "Client.InstanceInitiatedShutdown", "Instance initiated shutdown"
BY_SPOT = "Server.SpotInstanceTermination", "Spot instance termination"


def new_id(prefix):
    return f"{prefix}-0{secrets.token_hex(8)}"


def utc(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc)


def state_of(name):
    return {"Code": STATE_CODES[name], "Name": name}


@dataclass
class Volume:
    device: str
    settings: dict
    tags: dict
    id: str = field(default_factory=lambda: new_id("vol"))


@dataclass(eq=False)
class Instance:
    """What the cloud knows of a machine. `request` holds its RunInstances parameters."""

    region: str
    zone: str
    type: str
    market: str
    image: Image = field(repr=False)
    subnet: object = field(repr=False)
    groups: dict = field(repr=False)
    request: dict = field(repr=False)
    user_data: bytes = field(repr=False)
    public_key: str | None = field(repr=False)
    wants_public_ip: bool = field(repr=False)
    volumes: list = field(repr=False)
    tags: dict = field(repr=False)
    interface_tags: dict = field(repr=False)
    reservation: str = field(repr=False)
    launch_index: int = field(repr=False)
    id: str = field(default_factory=lambda: new_id("i"))
    state: str = "pending"
    changes: list = field(default_factory=list)  # (time, state)
    reason: tuple | None = None
    private_ip: str | None = None
    public_ip: str | None = None
    visible_at: float = field(default=0, repr=False)
    launched_at: float = field(default=0, repr=False)
    changed_at: float = field(default=0, repr=False)
    reason_at: float = field(default=0, repr=False)  # of the last stop, termination or reclaim asked for
    hourly_usd: float = field(default=0, repr=False)  # as it was at the launch
    reclaim_at: float | None = field(default=None, repr=False)
    console: str = field(default="", repr=False)

    @property
    def history(self):
        return [state for _, state in self.changes]

    @property
    def shutdown_behavior(self):
        default = "terminate" if self.market == "spot" else "stop"
        return self.request.get("InstanceInitiatedShutdownBehavior", default)

    @property
    def max_price(self):
        options = self.request.get("InstanceMarketOptions", {}).get("SpotOptions", {})
        return float(options.get("MaxPrice", "inf"))

    @property
    def placement_group(self):
        return self.request.get("Placement", {}).get("GroupName")

    @property
    def hostname(self):
        return "ip-" + self.private_ip.replace(".", "-")

    def _describe_reason(self):
        if not self.reason:
            return {"StateTransitionReason": ""}
        code, text = self.reason
        when = f" ({utc(self.reason_at):%Y-%m-%d %H:%M:%S} GMT)"
        transition = {BY_USER: "User initiated" + when, BY_GUEST: "User initiated"}
        return {
            "StateReason": {"Code": code, "Message": f"{code}: {text}"},
            "StateTransitionReason": transition.get(self.reason, "Service initiated" + when),
        }

    def _describe_attachments(self):
        if self.state == "terminated":
            return {"SecurityGroups": [], "BlockDeviceMappings": []}
        disks = [
            {"DeviceName": v.device, "Ebs": {"VolumeId": v.id, "Status": "attached", **v.settings}}
            for v in self.volumes
        ]
        return {
            "PrivateIpAddress": self.private_ip,
            "PrivateDnsName": f"{self.hostname}.ec2.internal",
            "PublicIpAddress": self.public_ip,
            "SubnetId": self.subnet.id,
            "VpcId": self.subnet.vpc_id,
            "SecurityGroups": [{"GroupId": key, "GroupName": name} for key, name in self.groups.items()],
            "BlockDeviceMappings": disks,
        }

    def describe(self):
        request = self.request
        return {
            "InstanceId": self.id,
            "InstanceType": self.type,
            "ImageId": self.image.id_in(self.region),
            "Architecture": self.image.architecture,
            "RootDeviceName": self.image.root_device,
            "State": state_of(self.state),
            "LaunchTime": utc(self.launched_at),
            "AmiLaunchIndex": self.launch_index,
            "ClientToken": request.get("ClientToken", ""),
            "KeyName": request.get("KeyName"),
            "InstanceLifecycle": "spot" if self.market == "spot" else None,
            "SpotInstanceRequestId": f"sir-{self.id[-8:]}" if self.market == "spot" else None,
            "Placement": {"AvailabilityZone": self.zone, "GroupName": self.placement_group or ""},
            "Monitoring": {
                "State": "enabled" if request.get("Monitoring", {}).get("Enabled") else "disabled"
            },
            "MetadataOptions": {"HttpTokens": "optional", **request.get("MetadataOptions", {})},
            "IamInstanceProfile": request.get("IamInstanceProfile"),
            "Tags": tag_list(self.tags),
            **self._describe_reason(),
            **self._describe_attachments(),
        }


class Fleet:
    """Every instance that was ever launched. Time moves them on when `settle` is called."""

    def __init__(self, cloud, public_network, private_network):
        self._cloud = cloud
        self._public = itertools.islice(ipaddress.ip_network(public_network).hosts(), 9, None)
        self._private = itertools.islice(ipaddress.ip_network(private_network).hosts(), 9, None)
        self.by_id = {}
        self.peak_live = 0

    def add(self, instances):
        market = self._cloud.market
        for instance in instances:
            if instance.market == "spot":
                instance.hourly_usd = market.spot_price(instance.type, instance.zone)
            else:
                instance.hourly_usd = market.price(instance.type, instance.region)
            instance.private_ip = str(next(self._private))
            instance.visible_at = self._cloud.now() + self._cloud.visibility_delay_s
            self.by_id[instance.id] = instance
        self.start(instances)

    def start(self, instances):
        for instance in instances:
            instance.launched_at = self._cloud.now()
            self.move(instance, "pending")
            instance.reason = None
        self.peak_live = max(self.peak_live, len(self.in_states("pending", "running")))

    def in_states(self, *states):
        return [instance for instance in self.by_id.values() if instance.state in states]

    def listed(self, region):
        now = self._cloud.now()
        return [
            instance
            for instance in self.by_id.values()
            if instance.region == region
            and instance.visible_at <= now
            and not (instance.state == "terminated" and now > instance.changed_at + TERMINATED_LISTED_S)
        ]

    def move(self, instance, state, reason=None, at=None):
        instance.state, instance.changed_at = state, at or self._cloud.now()
        if reason:
            instance.reason, instance.reason_at = reason, instance.changed_at
        instance.changes.append((instance.changed_at, state))
        if state == "running" and instance.wants_public_ip:
            instance.public_ip = str(next(self._public))
        elif state in ("stopped", "terminated"):
            instance.public_ip = None
        if state == "terminated" and self._cloud.terminated_lose_tags:
            instance.tags = {}

    def terminate(self, instance, reason, at=None):
        if instance.state not in ("shutting-down", "terminated"):
            self.move(instance, "shutting-down", reason, at)

    def guest_powered_off(self, instance):
        if instance.state == "running":
            self.move(
                instance, "stopping" if instance.shutdown_behavior == "stop" else "shutting-down", BY_GUEST
            )

    def interrupt_outbid(self):
        """A notice stands even if the price falls again."""
        for instance in self.in_states("pending", "running"):
            price = self._cloud.market.spot_price(instance.type, instance.zone)
            if instance.reclaim_at is None and price > instance.max_price:
                instance.reclaim_at = self._cloud.now() + SPOT_NOTICE_S

    def settle(self):
        cloud, now = self._cloud, self._cloud.now()
        self.interrupt_outbid()
        for instance in self.by_id.values():
            if instance.state == "pending" and (due := instance.changed_at + cloud.pending_s) <= now:
                if cloud.boot_failures:
                    code = cloud.boot_failures.pop(0)
                    self.move(instance, "terminated", (code, "The instance could not start"), due)
                else:
                    self.move(instance, "running", at=due)
            if instance.reclaim_at is not None and instance.reclaim_at <= now:
                self.terminate(instance, BY_SPOT, max(instance.reclaim_at, instance.changed_at))
            if instance.state in ("stopping", "shutting-down"):
                due = instance.changed_at + cloud.stopping_s
                if due <= now and cloud.is_powered_off(instance):
                    self.move(instance, "stopped" if instance.state == "stopping" else "terminated", at=due)
