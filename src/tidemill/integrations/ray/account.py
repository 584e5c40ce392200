"""The AWS account that a cluster file's `provider` section names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tidemill.providers.ec2.aws.session import Aws
from tidemill.providers.ec2.settings import Credentials, site_in

# Ray gives up after a few failed updates, so throttling and outages are ridden out here: for about 15 s.
ATTEMPTS = 7


def open_account(provider_config: Mapping[str, Any]) -> Aws:
    given = provider_config.get("aws_credentials") or {}
    keys = None
    if given.get("aws_access_key_id"):
        keys = Credentials(
            given["aws_access_key_id"], given.get("aws_secret_access_key", ""), given.get("aws_session_token")
        )
    return Aws(site_in(provider_config.get("region"), keys=keys), ATTEMPTS)
