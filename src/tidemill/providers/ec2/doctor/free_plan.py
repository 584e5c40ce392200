"""Whether an account is on AWS's free plan, on which EC2 refuses all but a few types."""

from __future__ import annotations

from collections.abc import Collection

from tidemill.providers.checks import ERROR, OK, WARNING, Results
from tidemill.providers.ec2.aws.errors import PERMISSION_CODES, AwsError
from tidemill.providers.ec2.aws.session import Aws, where


def check_plan(aws: Aws, instance_types: Collection[str]) -> Results:
    try:
        filters = [where("free-tier-eligible", "true")]
        listed = aws.pages("DescribeInstanceTypes", Filters=filters)
        allowed = sorted(one["InstanceType"] for one in listed if one.get("FreeTierEligible"))
        if not allowed or aws.call("freetier:GetAccountPlanState").get("accountPlanType") != "FREE":
            return
    except AwsError as error:
        # Otherwise it has no plan: older accounts and other partitions do not.
        if error.code in PERMISSION_CODES:
            yield WARNING, f"could not tell whether the account is on the free plan. {error}"
        return
    if set(instance_types) <= set(allowed):
        yield OK, "the account is on the free plan, which allows the pool's types"
    else:
        yield (
            ERROR,
            "the account is on the free plan, which refuses most types and all with GPUs. Upgrade it to a "
            f"paid plan in the Billing console, or give the pool `instance_types: [{', '.join(allowed)}]`.",
        )
