"""The one way out to AWS: short timeouts, no hidden retries, counted calls and translated errors."""

from __future__ import annotations

import contextlib
import random
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import botocore.session
from botocore import xform_name
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, PaginationError
from botocore.paginate import Paginator
from botocore.parsers import ResponseParserError

from tidemill.aws import credentials
from tidemill.aws.service_models import session_lock, shared_loader
from tidemill.model.machines import Fault
from tidemill.providers import call_counts
from tidemill.providers.base import ProviderError
from tidemill.providers.ec2.aws.errors import CREDENTIAL_CODES, AwsError, translate
from tidemill.providers.ec2.settings import Ec2Site, needs_enabling
from tidemill.version import __version__

CONNECT_TIMEOUT_S = 5
READ_TIMEOUT_S = 30
MAX_CONNECTIONS = 16
MAX_PAGES = 1000
MAX_FILTER_VALUES = 200
ANY_REGION = "us-east-1"  # only to ask which regions there are
# For calls that nobody else repeats. The pause doubles each time.
ATTEMPTS_WITH_RETRIES = 3
FIRST_PAUSE_S = 0.25
TRANSIENT_FAULTS = (Fault.THROTTLED, Fault.UNKNOWN)

Json = dict[str, Any]

_FAILURES = (BotoCoreError, ClientError, ResponseParserError, RuntimeError, credentials.MfaCodeNeededError)
_CLIENT_CONFIG = Config(
    connect_timeout=CONNECT_TIMEOUT_S,
    read_timeout=READ_TIMEOUT_S,
    # botocore would repeat a sold-out launch, which is an HTTP 500, and drain the launch bucket.
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=MAX_CONNECTIONS,
    user_agent_extra=f"tidemill/{__version__}",
)


class Aws:
    """One region of one account."""

    def __init__(self, site: Ec2Site, attempts: int = 1) -> None:
        self.site = site
        self._attempts = attempts
        self._session: botocore.session.Session | None = None
        self._clients: dict[str, Any] = {}
        self._region = site.region
        self.credential_readings = 0

    @property
    def region(self) -> str:
        if self._region is None:
            try:
                self._region = self._current_session().get_config_variable("region")
            except BotoCoreError as error:
                raise translate(error, "Reading the AWS profile", None) from error
        if not self._region:
            self._session = None
            raise ProviderError(
                Fault.INVALID, "no AWS region is set. Give the pool a region, such as us-east-1."
            )
        return self._region

    def call(self, action: str, *, attempts: int | None = None, **parameters: Any) -> Json:
        """`action` is EC2's, as in RunInstances, or another service's, as in ssm:GetParameter."""
        for attempt in range(1, attempts or self._attempts):
            try:
                return self._call_once(action, parameters)
            except AwsError as error:
                if error.failure.fault not in TRANSIENT_FAULTS:
                    raise
            pause(attempt)
        return self._call_once(action, parameters)

    def pages(self, action: str, **parameters: Any) -> Iterator[Any]:
        """The items of every page. Each page is a `call`, which a client's own paginator would go around."""
        service, name = _split(action)
        with session_lock:
            session = self._current_session()
            rules = session.get_paginator_model(service).get_paginator(name)
            operation = session.get_service_model(service).operation_model(name)
        call: Any = partial(self.call, action)  # botocore's stubs take it for a name
        pages: Any = Paginator(call, rules, operation).paginate(**parameters)
        try:
            for number, page in enumerate(pages):
                if number == MAX_PAGES:
                    raise PaginationError(message=f"there are more than {MAX_PAGES} pages")
                yield from pages.result_keys[0].search(page) or ()
        except PaginationError as error:
            raise ProviderError(Fault.UNKNOWN, f"{action} did not end. {error}") from error

    def call_or_none(self, action: str, if_code: str, **parameters: Any) -> Json | None:
        """None where AWS answers with that error code, such as one that says it was done before."""
        try:
            return self.call(action, **parameters)
        except AwsError as error:
            if error.code != if_code:
                raise
            return None

    def mfa_device(self) -> str | None:
        """Once a call has succeeded."""
        session = self._current_session()
        uses_role = getattr(session.get_credentials(), "method", "") == "assume-role"
        return credentials.mfa_device(session) if uses_role else None

    def read_credentials_again(self) -> None:
        """At the next call. botocore would keep the keys from a file for ever."""
        with session_lock:
            self._session, self._clients = None, {}
            self.credential_readings += 1

    def _call_once(self, action: str, parameters: Json) -> Json:
        service, name = _split(action)
        region = self.region
        call_counts.count_call(name)
        try:
            reply: Json = getattr(self._client(service), xform_name(name))(**parameters)
        except _FAILURES as cause:
            error = translate(cause, name, region)
            call_counts.count_error(name, error.code)
            if error.code in CREDENTIAL_CODES:
                self.read_credentials_again()
            raise error from cause
        return reply

    def _current_session(self) -> botocore.session.Session:
        with session_lock:
            if self._session is None:
                session = botocore.session.Session(profile=self.site.profile)
                session.register_component("data_loader", shared_loader())
                if keys := self.site.credentials:
                    session.set_credentials(keys.access_key_id, keys.secret_access_key, keys.session_token)
                self._session = session
            return self._session

    def _client(self, service: str) -> Any:
        with session_lock:
            session = self._current_session()
            if service not in self._clients:
                if not self._clients:
                    credentials.prepare(session, self.region)
                region = _pricing_region(self.region) if service == "pricing" else self.region
                credentials.find(session)
                try:
                    client = session.create_client(service, region, config=_CLIENT_CONFIG)
                except ValueError as error:
                    cure = "Check the pool's region, and AWS_ENDPOINT_URL."
                    raise ProviderError(Fault.INVALID, f"{error} {cure}") from error
                self._clients[service] = client
            client = self._clients[service]
        credentials.refresh(session)
        return client


def enabled_regions(*sites: Ec2Site) -> list[str]:
    """Every region that the account can use, from the first of its sites that answers."""
    if all(needs_enabling(site.region) or not site.region for site in sites):
        sites = (*sites, replace(sites[0], region=ANY_REGION))
    for site in sites[:-1]:
        with contextlib.suppress(ProviderError):
            return _describe_regions(site)
    return _describe_regions(sites[-1])


def require_enabled(site: Ec2Site) -> None:
    """After a call has failed: raises if that is why. The region itself cannot say so."""
    if not needs_enabling(site.region):
        return
    try:
        regions = _describe_regions(replace(site, region=ANY_REGION))
    except ProviderError:
        return
    if site.region not in regions:
        profile = f" --profile {shlex.quote(site.profile)}" if site.profile else ""
        raise ProviderError(
            Fault.INVALID,
            f"{site.region} is not enabled for this account. Check its spelling, or enable it with "
            f"`aws account enable-region --region-name {site.region}{profile}`, or use one of "
            f"{', '.join(regions)}.",
        )


def _describe_regions(site: Ec2Site) -> list[str]:
    regions = Aws(site, ATTEMPTS_WITH_RETRIES).call("DescribeRegions")["Regions"]
    return sorted(region["RegionName"] for region in regions if region.get("OptInStatus") != "not-opted-in")


def pause(attempt: int) -> None:
    time.sleep(FIRST_PAUSE_S * 2 ** (attempt - 1) * random.uniform(0.5, 1.5))


def where(name: str, *values: str) -> Json:
    """A filter for a Describe call."""
    return {"Name": name, "Values": list(values)}


def batches(items: Sequence[str], size: int) -> Iterator[list[str]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))


def _split(action: str) -> tuple[str, str]:
    service, _, name = action.rpartition(":")
    return service or "ec2", name


def _pricing_region(region: str) -> str:
    """The Pricing API is served from three regions only."""
    return {"eu": "eu-central-1", "ap": "ap-south-1"}.get(region.split("-")[0], "us-east-1")
