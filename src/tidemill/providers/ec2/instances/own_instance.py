"""The EC2 instance that this process runs on, for a controller that ends its own host."""

from __future__ import annotations

import http.client
import json
import os
import urllib.error
import urllib.request
from dataclasses import dataclass

from tidemill.model.errors import InputError
from tidemill.providers.ec2.aws.errors import AwsError
from tidemill.providers.ec2.aws.session import Aws
from tidemill.providers.ec2.settings import site_in

METADATA_URL = "http://169.254.169.254"
METADATA_TIMEOUT_S = 2
MAX_REPLY_BYTES = 1 << 16
TERMINATE_ATTEMPTS = 6


@dataclass(frozen=True)
class OwnInstance:
    instance_id: str
    region: str


def check_can_terminate_own_instance() -> OwnInstance:
    """Raises InputError unless this is an EC2 instance which these credentials may terminate."""
    host = own_instance()
    try:
        _aws(host).call("TerminateInstances", InstanceIds=[host.instance_id], DryRun=True)
    except AwsError as error:
        if error.code != "DryRunOperation":
            raise InputError(
                f"this instance, {host.instance_id}, could not be terminated ({error.code}). "
                "Allow ec2:TerminateInstances on it, for its role or the default credentials."
            ) from error
    return host


def terminate_own_instance() -> OwnInstance:
    host = own_instance()
    _aws(host).call("TerminateInstances", InstanceIds=[host.instance_id])
    return host


def own_instance() -> OwnInstance:
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise InputError(
            "cannot tell which EC2 instance this is, as AWS_EC2_METADATA_DISABLED is set. Unset it."
        )
    base = (os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or METADATA_URL).rstrip("/")
    try:
        token = _ask("PUT", f"{base}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        headers = {"X-aws-ec2-metadata-token": token}
        instance_id = _ask("GET", f"{base}/latest/meta-data/instance-id", headers)
        return OwnInstance(instance_id, _region(base, headers))
    except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
        raise InputError(
            f"this does not seem to be an EC2 instance: its metadata service did not answer ({error}). "
            "Leave out --terminate-host."
        ) from error


def _region(base: str, headers: dict[str, str]) -> str:
    try:
        return _ask("GET", f"{base}/latest/meta-data/placement/region", headers)
    except urllib.error.HTTPError:
        return str(
            json.loads(_ask("GET", f"{base}/latest/dynamic/instance-identity/document", headers))["region"]
        )


def _ask(method: str, url: str, headers: dict[str, str]) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(
        urllib.request.Request(url, headers=headers, method=method), timeout=METADATA_TIMEOUT_S
    ) as reply:
        return str(reply.read(MAX_REPLY_BYTES).decode().strip())


def _aws(host: OwnInstance) -> Aws:
    return Aws(site_in(host.region), TERMINATE_ATTEMPTS)
