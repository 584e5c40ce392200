"""Logins to ECR, for pulling a job's image."""

from __future__ import annotations

import re
from dataclasses import replace

from tidemill.providers.ec2.aws.cache import MemoryCache
from tidemill.providers.ec2.aws.session import ATTEMPTS_WITH_RETRIES, Aws
from tidemill.providers.ec2.settings import Ec2Site

TOKEN_MAX_AGE_S = 600  # of the twelve hours that one lasts
# Exact, since the token goes to whichever host the image names.
_REGION = r"([a-z]{2}(?:-[a-z]+)+-\d)"
_ECR_IMAGE = re.compile(
    rf"\d{{12}}\.(?:dkr\.ecr(?:-fips)?\.{_REGION}\.amazonaws\.com(?:\.cn)?|dkr-ecr(?:-fips)?\.{_REGION}\.on\.aws)/"
)


class EcrLogins:
    def __init__(self, site: Ec2Site) -> None:
        self._site = site
        self._tokens = MemoryCache()

    def login(self, image: str) -> str:
        """Empty for an image that is not in ECR."""
        found = _ECR_IMAGE.match(image)
        if found is None:
            return ""
        region = found[1] or found[2]
        return self._tokens.get(region, TOKEN_MAX_AGE_S, lambda: self._fetch(region))

    def _fetch(self, region: str) -> str:
        aws = Aws(replace(self._site, region=region), ATTEMPTS_WITH_RETRIES)
        return str(aws.call("ecr:GetAuthorizationToken")["authorizationData"][0]["authorizationToken"])
