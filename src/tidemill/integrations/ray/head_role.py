"""The role with which a head node launches and ends its workers."""

from __future__ import annotations

import json

from ray.autoscaler.tags import TAG_RAY_CLUSTER_NAME

from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import Aws, Json
from tidemill.providers.ec2.iam import allow, policy, spot_role_statement

# Whoever has used Ray's own provider has this one, and may have granted it more.
RAYS_PROFILE = "ray-autoscaler-v1"
OWN_PROFILE = "tidemill-ray-head"
_EXISTS = "EntityAlreadyExists"


def head_profile(aws: Aws) -> str:
    """The name of an instance profile that has a role. Finishes what an interrupted run began."""
    for name in (RAYS_PROFILE, OWN_PROFILE):
        if _has_role(aws, name):
            return name
    trust = policy(
        [{"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}]
    )
    role: Json = {"RoleName": OWN_PROFILE}
    profile: Json = {"InstanceProfileName": OWN_PROFILE}
    aws.call_or_none("iam:CreateRole", _EXISTS, AssumeRolePolicyDocument=json.dumps(trust), **role)
    aws.call("iam:PutRolePolicy", PolicyName="autoscale", PolicyDocument=json.dumps(head_policy()), **role)
    aws.call_or_none("iam:CreateInstanceProfile", _EXISTS, **profile)
    aws.call_or_none("iam:AddRoleToInstanceProfile", "LimitExceeded", **role, **profile)
    return OWN_PROFILE


def head_policy() -> Json:
    is_rays = {"Null": {f"aws:ResourceTag/{TAG_RAY_CLUSTER_NAME}": "false"}}
    manage = ["ec2:StartInstances", "ec2:StopInstances", "ec2:TerminateInstances", "ec2:CreateTags"]
    return policy(
        [
            allow("Launch", ["ec2:Describe*", "ec2:RunInstances"]),
            allow(
                "TagAtLaunch",
                ["ec2:CreateTags"],
                condition={"StringEquals": {"ec2:CreateAction": "RunInstances"}},
            ),
            allow("ManageRayNodes", manage, condition=is_rays),
            spot_role_statement(),
        ]
    )


def _has_role(aws: Aws, name: str) -> bool:
    try:
        return bool(aws.call("iam:GetInstanceProfile", InstanceProfileName=name)["InstanceProfile"]["Roles"])
    except AwsError as error:
        if error.code != "NoSuchEntity":
            raise
        return False
