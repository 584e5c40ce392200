"""A site, with its launches and the calls that wait to be made there."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tidemill.core.effects import START, STOP, TERMINATE
from tidemill.core.nodes.records import LiveNode
from tidemill.core.timers import RetryTime, TokenBucket
from tidemill.model.capabilities import Capabilities
from tidemill.model.nodes import LaunchRecord
from tidemill.model.offers import QuotaKey
from tidemill.model.reasons import Reason


@dataclass(slots=True, eq=False)
class PendingLaunch:
    record: LaunchRecord
    waiting_since_s: float
    sent_at: float  # first, of the tries that may have launched machines; until then, when it was ordered
    in_flight: bool = False
    uncertain: bool = False  # an earlier try may have launched machines
    backoff: RetryTime = field(default_factory=RetryTime)
    problem: Reason | None = None
    failing_since: float | None = None
    failed_at: float = 0.0  # its last try; at first, when this controller learnt of it


@dataclass(slots=True, eq=False)
class CallQueue:
    """Machines that wait for one kind of call, which goes out for many of them at once."""

    limit: TokenBucket
    waiting: dict[str, None] = field(default_factory=dict)
    in_flight: bool = False
    backoff: RetryTime = field(default_factory=RetryTime)


class Refusal(NamedTuple):
    until: float
    reason: Reason
    millicpus: int = 0  # of a quota


@dataclass(slots=True, eq=False)
class SiteState:
    """What one listing covers."""

    name: str
    capabilities: Capabilities
    nodes: dict[str, LiveNode] = field(default_factory=dict)  # by instance id
    launches: dict[str, PendingLaunch] = field(default_factory=dict)
    launch_limit: TokenBucket = field(init=False)
    machine_limit: TokenBucket = field(init=False)
    launch_backoff: RetryTime = field(default_factory=RetryTime)
    calls: dict[str, CallQueue] = field(init=False)
    list_at: float = float("inf")
    listing_in_flight: bool = False
    listing_predates_sleep: bool = False
    poll_s: float = 0.0
    list_backoff: RetryTime = field(default_factory=RetryTime)
    awaits_listing: bool = False  # its machines have not been listed since a start or a sleep
    listed_at: float | None = None  # None unless the last listing worked
    watched_s: float = 0.0  # the time between listings that worked: deadlines count this
    problem: Reason | None = None
    listings_failing_since: float | None = None
    power_problem: str = ""
    orphans: dict[str, float] = field(default_factory=dict)
    access_refreshed_at: float = float("-inf")
    set_aside: dict[tuple[object, ...], Refusal] = field(default_factory=dict)
    quotas: dict[QuotaKey, Refusal] = field(default_factory=dict)
    used_millicpus: Counter[QuotaKey] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        pacing = self.capabilities.pacing
        self.launch_limit = TokenBucket(pacing.launch_calls)
        self.machine_limit = TokenBucket(pacing.launched_machines)
        rates = {TERMINATE: pacing.terminate_calls, STOP: pacing.stop_calls, START: pacing.start_calls}
        self.calls = {action: CallQueue(TokenBucket(rate)) for action, rate in rates.items()}

    def clock_s(self, now: float) -> float:
        return self.watched_s + (0.0 if self.listed_at is None else now - self.listed_at)
