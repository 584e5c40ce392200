"""What can go wrong with a call before or after it takes effect."""

import threading
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tests.testcloud.aws.wire import ApiError

MAX_HOLD_S = 120

# Burst, and refill per second.
_REQUEST_RATES = {
    "RunInstances": (5, 2),
    "StartInstances": (5, 2),
    "TerminateInstances": (100, 5),
    "CreateTags": (100, 10),
}
_INSTANCE_RATES = {
    "RunInstances": (1000, 2),
    "StartInstances": (1000, 2),
    "TerminateInstances": (1000, 20),
    "StopInstances": (1000, 20),
}


@dataclass
class Fault:
    """Applies to the next `times` calls whose action matches; for ever if that is None."""

    action: str
    times: int | None
    after_effect: bool = False
    error: ApiError | None = None
    holds: bool = False
    region: str | None = None  # by default, all
    hits: int = 0
    _cleared: threading.Event = field(default_factory=threading.Event)

    def clear(self):
        """End the fault, and let held calls go on."""
        self._cleared.set()

    def claim(self, call, after_effect):
        spent = self._cleared.is_set() or self.hits == self.times
        if spent or after_effect != self.after_effect or not fnmatchcase(call.action, self.action):
            return False
        if self.region not in (None, call.region):
            return False
        self.hits += 1
        return True

    def apply(self):
        if self.holds:
            self._cleared.wait(MAX_HOLD_S)
        else:
            raise self.error or ConnectionAbortedError


def expired_credentials(service):
    code = {"ec2": "RequestExpired", "sts": "ExpiredToken", "iam": "ExpiredToken"}.get(service)
    message = "Request has expired." if service == "ec2" else "The security token in the request is expired"
    return ApiError(code or "ExpiredTokenException", message)


def region_not_enabled(service):
    """Such a region does not know the account's keys, and says no more than that."""
    if service == "ec2":
        return ApiError("AuthFailure", "AWS was not able to validate the provided access credentials")
    code = "InvalidClientTokenId" if service in ("sts", "iam") else "UnrecognizedClientException"
    return ApiError(code, "The security token included in the request is invalid.", 403)


def _request_bucket(call):
    if call.action == "DescribeInstances" and not {"Filters", "InstanceIds", "MaxResults"} & set(call.params):
        return "unfiltered", (50, 10)
    usual = (100, 20) if call.action.startswith(("Describe", "Get")) else (50, 5)
    return "requests", _REQUEST_RATES.get(call.action, usual)


class TokenBuckets:
    """EC2's limits on requests and instances, for each region and action."""

    def __init__(self):
        self._levels = {}

    def charge(self, call):
        costs = [(*_request_bucket(call), 1)]
        if call.action in _INSTANCE_RATES:
            count = call.params.get("MaxCount") or len(call.params.get("InstanceIds", []))
            costs.append(("instances", _INSTANCE_RATES[call.action], count))
        left = {}
        for name, (burst, refill_per_s), cost in costs:
            key = call.region, call.action, name
            level, since = self._levels.get(key, (burst, call.at))
            level = min(burst, level + max(0, call.at - since) * refill_per_s)
            if level < cost:
                raise ApiError("RequestLimitExceeded", "Request limit exceeded.")
            left[key] = level - cost, call.at
        self._levels.update(left)
