"""The core's memory. Whatever here is not in a stored record is rebuilt, or safely forgotten, at a start."""

from __future__ import annotations

import hashlib
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tidemill.core.effects import START, STOP, TERMINATE, Effect, Fund
from tidemill.core.events import AttemptEnded
from tidemill.core.jobs.records import LiveJobs
from tidemill.core.reconciliation_state import Reconciliation
from tidemill.core.scheduling.records import JobQueue, PoolSchedule
from tidemill.core.scheduling.requirements import TypeFilter
from tidemill.core.timers import Alarm, Backoff, Bucket, Timers
from tidemill.core.timings import Timings
from tidemill.model.capabilities import CLOUD, Capabilities
from tidemill.model.changes import Changes, Note
from tidemill.model.disks import DiskWait
from tidemill.model.jobs import AttemptKey, JobRecord, Slot
from tidemill.model.nodes import (
    LaunchRecord,
    LinkState,
    NodeRecord,
    NodeState,
    ObservedPower,
    Retirement,
    WantedPower,
)
from tidemill.model.offers import Offer
from tidemill.model.policy import Policy, PoolPolicy
from tidemill.model.reasons import Reason, Why
from tidemill.model.resources import Resources, Room
from tidemill.planner import OfferIndex

COMING_UP = (NodeState.REQUESTED, NodeState.BOOTING, NodeState.PREPARING, NodeState.RESUMING)
CHANGING_POWER = (NodeState.STOPPING, NodeState.RESUMING, NodeState.TERMINATING)
ASLEEP = (NodeState.STOPPING, NodeState.STOPPED)
_ROUNDING_USD = 1e-9
_LINK_AT_START = {
    NodeState.BOOTING: LinkState.BOOTING,
    NodeState.PREPARING: LinkState.PREPARING,
    NodeState.READY: LinkState.SILENT,
    NodeState.DRAINING: LinkState.SILENT,
}


class Allocation(NamedTuple):
    job: JobRecord
    granted: Resources
    since: float


class Usage(NamedTuple):
    """What a node takes of the limits."""

    nodes: int = 0
    millicpus: int = 0  # of its quota
    hourly_usd: float = 0.0


@dataclass(slots=True, eq=False)
class Node(NodeRecord):
    capabilities: Capabilities = field(init=False)  # its site's
    room: Room = field(init=False)
    slots: dict[Slot, Allocation] = field(default_factory=dict)  # reserved or running
    link: LinkState = field(init=False)
    link_problem: str = ""
    silent_since: float = 0.0
    needed_call: str = ""  # START, STOP or TERMINATE
    usage: Usage = field(default_factory=Usage)  # as the totals have it
    counted_hourly_usd: float = 0.0  # its part of the fleet's rate
    # On its site's connected clock: since when it has been in this state, or silent, and unlisted.
    waiting_mark_s: float = 0.0
    unlisted_mark_s: float | None = None
    power_confirmed_at: float | None = None  # when a call or a listing showed the wanted change under way
    busy_share: int = 0
    usage_since: float = 0.0  # the last change of its rate or of its running jobs
    user_rates: dict[str, float] = field(default_factory=dict)
    disk_waits: dict[AttemptKey, DiskWait] = field(default_factory=dict)  # of its running ranks
    revivals: int = 0  # resumes since its agent last answered

    def __post_init__(self) -> None:
        self.room = Room(self.capacity)
        self.link = _LINK_AT_START.get(self.state, LinkState.CLOSED)

    def derive_state(self) -> NodeState:
        if self.observed is ObservedPower.TERMINATED:
            return NodeState.GONE
        if self.wanted is WantedPower.TERMINATED:
            return NodeState.TERMINATING
        if self.link in (LinkState.BOOTING, LinkState.PREPARING):
            return NodeState(self.link.value)
        if self.is_up:
            return NodeState.DRAINING if self.is_retiring else NodeState.READY
        if self.wanted is WantedPower.RUNNING:
            return NodeState.REQUESTED if self.observed is ObservedPower.NOT_LAUNCHED else NodeState.RESUMING
        return NodeState.STOPPED if self.observed is ObservedPower.STOPPED else NodeState.STOPPING

    def derive_usage(self) -> Usage:
        if self.state is NodeState.GONE:
            return Usage()
        offer = self.offer
        if self.state is NodeState.STOPPED or not self.is_counted:
            return Usage(self.is_counted, 0, offer.disk_hourly_usd)
        return Usage(1, offer.capacity.millicpus, offer.total_hourly_usd)

    def derive_call(self) -> str:
        """What would take its machine from the observed state to the wanted one."""
        if self.state is NodeState.TERMINATING:
            return "" if self.observed is ObservedPower.SHUTTING_DOWN else TERMINATE
        if self.wanted is WantedPower.STOPPED and self.observed is ObservedPower.RUNNING:
            return STOP
        return START if self.state is NodeState.RESUMING else ""

    @property
    def is_counted(self) -> bool:
        """Against the limits. A machine that is stuck shutting down must not hold its place for ever."""
        is_stuck = self.retirement is Retirement.OVERDUE and self.observed is ObservedPower.SHUTTING_DOWN
        return not (is_stuck or self.is_being_replaced)

    @property
    def is_being_replaced(self) -> bool:
        """Its outdated agent shares the host with a new one, or one long job would block all others."""
        is_local_drain = self.state is NodeState.DRAINING and self.capabilities.is_controller_host
        return is_local_drain and self.reason == Why.AGENT_OUTDATED()

    @property
    def is_up(self) -> bool:
        return self.link is not LinkState.CLOSED

    @property
    def is_connected(self) -> bool:
        return self.link is LinkState.CONNECTED

    @property
    def is_silent(self) -> bool:
        return self.link in (LinkState.SILENT, LinkState.UNREACHABLE)

    @property
    def is_open(self) -> bool:
        # A stop can take minutes, in which a job could have had any other node.
        return self.takes_jobs and self.room.millicpus > 0 and self.state is not NodeState.STOPPING

    @property
    def capacity(self) -> Resources:
        promised = self.offer.capacity
        return promised._replace(memory_bytes=self.memory_bytes) if self.memory_bytes else promised

    @property
    def is_booting(self) -> bool:
        return self.state in COMING_UP

    @property
    def is_serving(self) -> bool:
        return self.is_connected and self.state is NodeState.READY

    @property
    def takes_jobs(self) -> bool:
        is_leaving = self.is_retiring or self.state in (NodeState.TERMINATING, NodeState.GONE)
        return not (is_leaving or self.held_by or self.link is LinkState.UNREACHABLE)

    @property
    def has_attempts(self) -> bool:
        return any(slot.attempt for slot in self.slots)

    @property
    def allocations(self) -> list[tuple[Resources, float]]:
        return [(allocation.granted, allocation.since) for allocation in self.slots.values()]


@dataclass(slots=True, eq=False)
class Pool:
    policy: PoolPolicy
    nodes: dict[str, Node] = field(default_factory=dict)
    open: dict[str, Node] = field(default_factory=dict)  # take jobs, and have a cpu to spare
    freed: dict[str, Node] = field(default_factory=dict)  # gained room since the last round
    coming: dict[str, Node] = field(default_factory=dict)  # on their way up
    offers: list[Offer] | None = None
    offers_due_at: float = 0.0
    fetching: bool = False
    offers_problem: Reason | None = None
    offer_indexes: dict[tuple[str, TypeFilter, bool], OfferIndex] = field(default_factory=dict)
    memory_found: dict[str, int] = field(default_factory=dict)  # by type, where less than promised
    problem: Reason | None = None
    paused_at: float = 0.0
    paused_until: float = 0.0
    failed_rounds: int = 0
    failed_at: float = float("-inf")
    schedule: PoolSchedule = field(default_factory=PoolSchedule)

    @property
    def name(self) -> str:
        return self.policy.name

    @property
    def capabilities(self) -> Capabilities:
        return self.policy.capabilities

    @property
    def cap_pool(self) -> str:
        return self.policy.base or self.policy.name


@dataclass(slots=True, eq=False)
class PendingLaunch:
    record: LaunchRecord
    waiting_mark_s: float
    in_flight: bool = False
    uncertain: bool = False  # an earlier try may have launched machines
    sent_at: float | None = None  # first, of the tries that may have launched machines
    backoff: Backoff = field(default_factory=Backoff)
    problem: Reason | None = None


@dataclass(slots=True, eq=False)
class PowerLine:
    """Machines that wait for one kind of call, which goes out for many of them at once."""

    pace: Bucket
    waiting: dict[str, None] = field(default_factory=dict)
    in_flight: bool = False
    backoff: Backoff = field(default_factory=Backoff)


class Refusal(NamedTuple):
    until: float
    reason: Reason
    millicpus: int = 0  # of a quota


@dataclass(slots=True, eq=False)
class Site:
    """What one listing covers."""

    name: str
    capabilities: Capabilities
    nodes: dict[str, Node] = field(default_factory=dict)  # by instance id
    launches: dict[str, PendingLaunch] = field(default_factory=dict)
    launch_pace: Bucket = field(init=False)
    instance_pace: Bucket = field(init=False)
    launch_backoff: Backoff = field(default_factory=Backoff)
    power: dict[str, PowerLine] = field(init=False)
    list_at: float = float("inf")
    listing: bool = False
    stale_listing: bool = False
    poll_s: float = 0.0
    list_backoff: Backoff = field(default_factory=Backoff)
    blind: bool = False  # has machines that it has not looked at since a start or a sleep
    listed_at: float | None = None  # None unless the last listing worked
    connected_s: float = 0.0  # the time between listings that worked: deadlines count this
    problem: Reason | None = None
    power_problem: str = ""
    orphans: dict[str, float] = field(default_factory=dict)
    access_refreshed_at: float = float("-inf")
    set_aside: dict[tuple[object, ...], Refusal] = field(default_factory=dict)
    quotas: dict[tuple[str, str], Refusal] = field(default_factory=dict)  # by (market, quota live)
    used_millicpus: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        pacing = self.capabilities.pacing
        self.launch_pace, self.instance_pace = Bucket(pacing.launch_calls), Bucket(pacing.launched_machines)
        rates = {TERMINATE: pacing.terminate_calls, STOP: pacing.stop_calls, START: pacing.start_calls}
        self.power = {action: PowerLine(Bucket(rate)) for action, rate in rates.items()}

    def clock_s(self, now: float) -> float:
        return self.connected_s + (0.0 if self.listed_at is None else now - self.listed_at)


@dataclass(slots=True, eq=False)
class Spend:
    """Spending, by user; the empty name stands for the whole fleet."""

    committed_hourly_usd: float = 0.0  # with the nodes that are on their way up
    rates: dict[str, float] = field(default_factory=dict)  # being billed now, an hour
    ledger: dict[tuple[int, str], float] = field(default_factory=dict)  # by (day, user)
    closed: dict[str, tuple[float, float]] = field(default_factory=dict)  # today's and this month's
    since_closed: dict[str, float] = field(default_factory=dict)  # estimated from `rates`
    metered_to: float = 0.0
    closed_at: float = 0.0
    woke_at: float = 0.0
    deferred: dict[AttemptKey, tuple[AttemptEnded, float]] = field(default_factory=dict)  # and until when
    exhausted: dict[str, Reason] = field(default_factory=dict)
    funding: Fund | None = None
    needs_review: bool = True
    needs_closing: bool = True

    def commit(self, hourly_usd: float) -> None:
        """A negative amount is no longer committed."""
        total_usd = self.committed_hourly_usd + hourly_usd
        self.committed_hourly_usd = total_usd if total_usd > _ROUNDING_USD else 0.0
        self.needs_review |= bool(hourly_usd)


class State:
    def __init__(self, now: float, seed: int, timings: Timings) -> None:
        self.now = now
        self.timings = timings
        self.policy = Policy()
        self.random = random.Random(seed)
        self._seed = seed
        self._tokens_made = 0
        self.timers = Timers()
        self.changes = Changes()
        self.effects: list[Effect] = []

        self.jobs = LiveJobs()
        self.queue = JobQueue()

        self.pools: dict[str, Pool] = {}
        self.sites: dict[str, Site] = {}
        self.site_capabilities: dict[str, Capabilities] = {}  # also of sites that have left the config
        self.nodes: dict[str, Node] = {}
        self.held: dict[str, dict[int, Node]] = {}
        self.node_counts: Counter[str] = Counter()  # by the pool whose cap they count against
        self.nodes_ever = 0
        self.spend = Spend(metered_to=now)
        self.supply = 0  # grows whenever a purchase that was refused might now be possible
        self.closing = False
        self.reconciliation = Reconciliation()
        self.is_down = False  # from `down` until the next job

        # Left for the end of the step.
        self.reschedule = False
        self.touched_nodes: dict[str, Node] = {}
        self.touched_sites: dict[str, Site] = {}

    @property
    def is_blind(self) -> bool:
        """Until every site has been looked at, nobody knows what has been spent."""
        return any(site.blind for site in self.sites.values())

    def new_token(self) -> str:
        """32 hex digits, which say nothing of the ones before and after."""
        self._tokens_made += 1
        return hashlib.sha256(f"{self._seed}/{self._tokens_made}".encode()).hexdigest()[:32]

    def capabilities_of(self, site: str) -> Capabilities:
        return self.site_capabilities.get(site, CLOUD)

    def site(self, name: str) -> Site:
        if name not in self.sites:
            self.sites[name] = Site(name, self.capabilities_of(name))
        return self.sites[name]

    def pool_of(self, node: NodeRecord) -> Pool:
        """A node may outlive its pool's place in the config."""
        if node.pool not in self.pools:
            self.pools[node.pool] = Pool(
                PoolPolicy(node.pool, node.site, self.capabilities_of(node.site), max_nodes=0)
            )
        return self.pools[node.pool]

    def save_job(self, job: JobRecord) -> None:
        self.changes.jobs[job.id] = job

    def save_node(self, node: Node) -> None:
        self.changes.nodes[node.id] = node

    def note(self, kind: str, subject: str, text: Reason | str) -> None:
        self.changes.notes.append(Note(self.now, kind, subject, str(text)))

    def supply_grew(self) -> None:
        self.supply += 1
        self.reschedule = True

    def reschedule_at(self, at: float) -> None:
        self.timers.set_no_later(Alarm.SCHEDULE, "", at)

    def back_off(self, backoff: Backoff) -> None:
        timings = self.timings
        backoff.fail(self.now, timings.retry_first_s, timings.retry_longest_s, self.random.random())

    def list_soon(self, site: Site) -> None:
        """Something is changing there: look soon, and then less and less often."""
        site.poll_s = self.timings.poll_first_s
        site.list_at = min(site.list_at, self.now + site.poll_s)
        self.touched_sites[site.name] = site
