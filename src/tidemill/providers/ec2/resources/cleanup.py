"""Removes the key pairs, security groups and placement groups that were made for a home."""

from __future__ import annotations

import time
from collections.abc import Callable

from tidemill.common.waiting import Backoff
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2 import tags
from tidemill.providers.ec2.aws.errors import GONE_CODES, AwsError
from tidemill.providers.ec2.aws.session import ATTEMPTS_WITH_RETRIES, TRANSIENT_FAULTS, Aws, Json, where
from tidemill.providers.ec2.instances.inventory import NOT_ENDING, describe_instances
from tidemill.providers.ec2.resources.firewall import Firewall, revoke
from tidemill.providers.ec2.resources.placement import PlacementGroups

# A terminated machine's network interface holds its groups a little longer.
MAX_WAIT_S = 45.0
FIRST_PAUSE_S, MAX_PAUSE_S = 0.25, 5.0
_IN_USE_CODES = ("DependencyViolation", "InvalidGroup.InUse", "InvalidPlacementGroup.InUse")

Deletion = tuple[str, Json]


def clean_up(aws: Aws, home_id: str, firewall: Firewall, placement: PlacementGroups) -> list[str]:
    """Returns what is left, each with why."""
    owned = where(f"tag:{tags.HOME}", home_id)
    # Taking the groups apart would cut these off.
    if machines := [f"instance {one['InstanceId']}" for one in describe_instances(aws, owned, NOT_ENDING)]:
        return machines

    def key_pairs() -> dict[str, Deletion]:
        pairs = aws.call("DescribeKeyPairs", Filters=[owned], attempts=ATTEMPTS_WITH_RETRIES)["KeyPairs"]
        names = [pair["KeyName"] for pair in pairs if tags.read_tags(pair).get(tags.HOME) == home_id]
        return {f"key pair {name}": ("DeleteKeyPair", {"KeyName": name}) for name in names}

    def security_groups() -> dict[str, Deletion]:
        groups = firewall.groups()
        if len(groups) > 1:
            _revoke_mutual_rules(aws, groups)
        ids = [group["GroupId"] for group in groups]
        return {f"security group {one}": ("DeleteSecurityGroup", {"GroupId": one}) for one in ids}

    def placement_groups() -> dict[str, Deletion]:
        names = placement.owned()
        return {f"placement group {name}": ("DeletePlacementGroup", {"GroupName": name}) for name in names}

    finders: dict[str, Callable[[], dict[str, Deletion]]] = {
        "key pairs": key_pairs,
        "security groups": security_groups,
        "placement groups": placement_groups,
    }
    left, deletions = [], {}
    for kind, find in finders.items():
        try:
            deletions.update(find())
        except ProviderError as error:
            left.append(f"perhaps {kind}: {error}")
    return left + _delete(aws, deletions)


def _revoke_mutual_rules(aws: Aws, groups: list[Json]) -> None:
    """Groups that admit each other cannot be deleted."""
    for group in groups:
        rules = [
            {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": pair["GroupId"]} for pair in pairs]}
            for rule in group["IpPermissions"]
            if rule["IpProtocol"] == "-1" and (pairs := rule.get("UserIdGroupPairs"))
        ]
        try:
            if rules:
                revoke(aws, group["GroupId"], rules)
        except AwsError as error:
            if error.code not in GONE_CODES:  # pools with keys of their own clean one account side by side
                raise


def _delete(aws: Aws, deletions: dict[str, Deletion]) -> list[str]:
    deadline, backoff = time.monotonic() + MAX_WAIT_S, Backoff(FIRST_PAUSE_S, MAX_PAUSE_S)
    left: list[str] = []
    while deletions:
        is_last_round = time.monotonic() + backoff.pause_s > deadline
        again = {}
        for name, (action, parameters) in deletions.items():
            try:
                aws.call(action, **parameters)
            except AwsError as error:
                is_transient = error.code in _IN_USE_CODES or error.failure.fault in TRANSIENT_FAULTS
                if is_transient and not is_last_round:
                    again[name] = action, parameters
                elif error.code not in GONE_CODES:
                    left.append(f"{name}: {error.detail if error.code in _IN_USE_CODES else error}")
        if deletions := again:
            backoff.sleep()
    return left
