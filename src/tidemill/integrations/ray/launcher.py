"""Launches nodes at most once each, and falls back across subnets, types and markets."""

from __future__ import annotations

import base64
import copy
import logging
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME, TAG_RAY_LAUNCH_REQUEST

from tidemill.integrations.ray.account import ATTEMPTS
from tidemill.integrations.ray.nodes import (
    ALIVE,
    ENDED,
    LAUNCH_LAG_S,
    STOPPED_STATES,
    Nodes,
    from_ec2,
    to_ec2,
)
from tidemill.model.machines import Fault
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import TRANSIENT_FAULTS, Aws, Json, pause
from tidemill.providers.ec2.instances.launch import run_instances
from tidemill.providers.ec2.tags import read_tags, tag_list

SOLD_OUT_MEMORY_S = 180
# Keys of a node_config that are not RunInstances parameters.
SUBNETS, FALLBACK_TYPES, FALLBACK_MARKET = "SubnetIds", "FallbackInstanceTypes", "FallbackToOnDemand"
_TRY_ELSEWHERE = (Fault.SOLD_OUT, Fault.UNSUPPORTED, Fault.SUBNET_FULL, Fault.QUOTA)

log = logging.getLogger(__name__)


class LaunchChoice(NamedTuple):
    is_spot: bool
    instance_type: str | None
    subnet: str | None


@dataclass(frozen=True)
class _Launch:
    request: Json
    tags: dict[str, str]
    place: LaunchChoice
    began_at: float


class Launcher:
    def __init__(self, aws: Aws, nodes: Nodes, cluster_name: str) -> None:
        self._aws = aws
        self._nodes = nodes
        self._cluster_name = cluster_name
        self._lock = threading.Lock()
        self._sold_out_at: dict[LaunchChoice, float] = {}
        self._unanswered: list[_Launch] = []

    def launch(self, node_config: Mapping[str, Any], tags: Mapping[str, str], count: int) -> list[Json]:
        """As many of `count` as can be had. Raises the last refusal if that is none."""
        all_tags = self.tags(node_config, tags)
        launched = self._resend_unanswered(all_tags)
        places = self._choices(node_config)
        # All in one place if possible; after that, whatever each has.
        tries = [(places[0], count), *((place, 1) for place in places[1:] + places[:1] * (count > 1))]
        refusal, over_quota = None, set()
        for place, least in tries:
            missing = count - len(launched)
            if missing <= 0 or (place.is_spot, place.instance_type) in over_quota:
                continue
            request = _request(node_config, all_tags, place, min(least, missing), missing)
            try:
                launched += self._send(_Launch(request, all_tags, place, time.monotonic()))
            except AwsError as error:
                refusal = error
                if error.failure.fault not in _TRY_ELSEWHERE:
                    break
                if request["MinCount"] == 1 and error.failure.fault == Fault.QUOTA:
                    over_quota.add((place.is_spot, place.instance_type))
                elif request["MinCount"] == 1:
                    self._sold_out_at[place] = time.monotonic()
        if refusal and not launched:
            raise refusal
        if len(launched) < count:
            log.warning("Launched only %d of %d nodes. %s", len(launched), count, refusal or "")
        return launched

    def try_launch(self, node_config: Mapping[str, Any]) -> ProviderError | None:
        """EC2's refusal of such a node, if waiting would not cure it. Nothing is launched."""
        request = _request(node_config, self.tags(node_config, {}), self._choices(node_config)[0], 1, 1)
        try:
            run_instances(self._aws, request | {"DryRun": True})
        except ProviderError as error:
            would_succeed = isinstance(error, AwsError) and error.code == "DryRunOperation"
            if not would_succeed and error.failure.fault in (Fault.DENIED, Fault.INVALID):
                return error
        return None

    def tags(self, node_config: Mapping[str, Any], tags: Mapping[str, str]) -> dict[str, str]:
        """The user's tags win, except over those by which Ray knows its nodes."""
        given = {}
        for specification in node_config.get("TagSpecifications", ()):
            if specification["ResourceType"] == "instance":
                given.update(read_tags(specification))
        users = from_ec2({key: str(value) for key, value in given.items() if not key.startswith("ray-")})
        return {**tags, **users, TAG_RAY_CLUSTER_NAME: self._cluster_name}

    def _choices(self, node_config: Mapping[str, Any]) -> list[LaunchChoice]:
        """In the order given, except that what was lately sold out comes last."""
        is_spot = node_config.get("InstanceMarketOptions", {}).get("MarketType") == "spot"
        may_fall_back = node_config.get(FALLBACK_MARKET) and max_price_of(node_config) is None
        markets = [True, False] if is_spot and may_fall_back else [is_spot]
        types = [node_config.get("InstanceType"), *node_config.get(FALLBACK_TYPES, ())]
        subnets = [] if "NetworkInterfaces" in node_config else node_config.get(SUBNETS)
        places = [
            LaunchChoice(spot, kind, subnet)
            for spot in markets
            for kind in types
            for subnet in subnets or [None]
        ]
        cutoff = time.monotonic() - SOLD_OUT_MEMORY_S
        return sorted(places, key=lambda place: self._sold_out_at.get(place, cutoff) > cutoff)

    def _resend_unanswered(self, tags: Mapping[str, str]) -> list[Json]:
        """Repeats a launch for such nodes that was never answered, unless a listing has told its outcome."""
        tokens = {node.token for node in self._nodes.matching((*ALIVE, *STOPPED_STATES, *ENDED), {})}
        cutoff = time.monotonic() - LAUNCH_LAG_S
        with self._lock:
            self._unanswered = [
                one
                for one in self._unanswered
                if one.began_at > cutoff and one.request["ClientToken"] not in tokens
            ]
            launch = next((one for one in self._unanswered if _are_alike(one.tags, tags)), None)
            if launch is None:
                return []
            self._unanswered.remove(launch)
        try:
            return self._send(launch, may_have_run=True)
        except AwsError as error:
            if error.failure.fault not in (*_TRY_ELSEWHERE, Fault.SPENT_TOKEN):
                raise
            return []

    def _send(self, launch: _Launch, may_have_run: bool = False) -> list[Json]:
        attempt = 0
        while True:
            attempt += 1
            try:
                instances = [
                    one for one in run_instances(self._aws, launch.request) if one["State"]["Name"] in ALIVE
                ]
            except AwsError as error:
                fault = error.failure.fault
                may_have_run |= fault == Fault.UNKNOWN
                # `ray up` launches the head moments after it made the group and the role.
                if attempt < ATTEMPTS and (fault in TRANSIENT_FAULTS or error.lacks_group_or_profile):
                    pause(attempt)
                    continue
                if may_have_run and fault in (*TRANSIENT_FAULTS, Fault.DENIED):
                    with self._lock:
                        self._unanswered.append(launch)
                raise
            self._nodes.launched(instances, launch.tags, launch.place.is_spot)
            return instances


def max_price_of(node_config: Mapping[str, Any]) -> Any:
    return ((node_config.get("InstanceMarketOptions") or {}).get("SpotOptions") or {}).get("MaxPrice")


def _are_alike(tags: Mapping[str, str], others: Mapping[str, str]) -> bool:
    return {**tags, TAG_RAY_LAUNCH_REQUEST: ""} == {**others, TAG_RAY_LAUNCH_REQUEST: ""}


def _request(
    node_config: Mapping[str, Any], tags: Mapping[str, str], place: LaunchChoice, least: int, most: int
) -> Json:
    request = copy.deepcopy(dict(node_config))
    for key in (SUBNETS, FALLBACK_TYPES, FALLBACK_MARKET):
        request.pop(key, None)
    others = [one for one in request.get("TagSpecifications", ()) if one["ResourceType"] != "instance"]
    if "NetworkInterfaces" in request:
        request.pop("SecurityGroupIds", None)
    if place.subnet:
        request["SubnetId"] = place.subnet
    if place.instance_type:
        request["InstanceType"] = place.instance_type
    if not place.is_spot and request.get("InstanceMarketOptions", {}).get("MarketType") == "spot":
        del request["InstanceMarketOptions"]
        others = [one for one in others if one["ResourceType"] != "spot-instances-request"]
    if (user_data := request.get("UserData")) is not None:
        request["UserData"] = base64.b64encode(
            user_data.encode() if isinstance(user_data, str) else user_data
        )
    request["TagSpecifications"] = [{"ResourceType": "instance", "Tags": tag_list(to_ec2(tags))}, *others]
    return request | {"ClientToken": uuid.uuid4().hex, "MinCount": least, "MaxCount": most}
