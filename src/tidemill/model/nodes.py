"""Nodes, the launches that make them, and the changes of state that they may go through."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from tidemill.model.machines import LaunchOrder
from tidemill.model.offers import Offer
from tidemill.model.reasons import Reason


class NodeState(str, Enum):
    REQUESTED = "requested"  # its launch has not been answered
    BOOTING = "booting"  # waiting for its agent
    PREPARING = "preparing"  # the pool's setup is running
    READY = "ready"
    DRAINING = "draining"  # takes no new job, and leaves when it is empty
    STOPPING = "stopping"
    STOPPED = "stopped"
    RESUMING = "resuming"  # a start is wanted, and has not been accepted
    TERMINATING = "terminating"
    GONE = "gone"  # the provider said so


_N = NodeState
_LEAVING = {_N.STOPPING, _N.TERMINATING, _N.GONE}  # by our choice, its own lease, or the provider's
NODE_CHANGES: dict[NodeState, set[NodeState]] = {
    _N.REQUESTED: {_N.BOOTING, _N.GONE},
    _N.BOOTING: {_N.PREPARING, _N.READY, _N.DRAINING, *_LEAVING},
    _N.PREPARING: {_N.READY, _N.DRAINING, *_LEAVING},
    _N.READY: {_N.DRAINING, *_LEAVING},
    _N.DRAINING: _LEAVING,
    _N.STOPPING: {_N.STOPPED, _N.TERMINATING, _N.GONE},
    _N.STOPPED: {_N.RESUMING, *_LEAVING},  # stopping again, if someone else started it
    _N.RESUMING: {_N.BOOTING, _N.STOPPED, _N.TERMINATING, _N.GONE},
    _N.TERMINATING: {_N.GONE},
    _N.GONE: set(),
}


class Estimate(NamedTuple):
    """One run of a machine, whose end the provider did not time."""

    since: float
    off_at: float  # as the ledger has it
    found_at: float  # when it was known to be off
    less_usd: float  # how far below and above the ledger the true cost may lie
    more_usd: float


@dataclass(slots=True, eq=False)
class NodeRecord:
    """What is stored of a node."""

    id: str
    pool: str
    site: str
    offer: Offer
    launch_id: str
    proof: str
    config_hash: str
    created_at: float
    cap_pool: str = ""  # the pool whose max_nodes it counts against
    state: NodeState = NodeState.REQUESTED
    state_since: float = 0.0
    reason: Reason | None = None
    instance_id: str = ""
    address: str = ""
    private_address: str = ""
    memory_bytes: int = 0  # what its agent found, where that is less than the offer's
    has_been_ready: bool = False
    doomed: bool = False  # must not be kept or reused
    stopped_itself: bool = False  # it is stopping by a listing's word alone, which may be stale
    overdue_as: str = ""  # how it is listed, once it has been terminating for too long
    held_by: str = ""  # the name of a hold
    held_rank: int = 0
    idle_since: float | None = None
    powered_since: float | None = None  # billed as running
    billed_to: float = 0.0
    usd_per_share: float = 0.0  # what one unit of a job's share of it has cost so far
    cost_usd: float = 0.0
    ended_at: float | None = None
    lease_s: float | None = None  # its pool's, when it was launched
    hold_results_s: float = 0.0
    listed_at: float = 0.0  # last; while it is billed as running, only as running
    started_at: float | None = None  # by the provider's clock
    powered_on_at: float = 0.0  # the last start that was billed
    powered_off_at: float = 0.0
    jobs_changed_at: float = 0.0  # the last start or end among the jobs that pay for it
    finished: list[str] = field(default_factory=list)  # attempts that have ended, and are not collected yet
    estimates: list[Estimate] = field(default_factory=list)
    estimated_jobs: list[str] = field(default_factory=list)  # that were lost with it, at an estimated time
    prepaid_usd: float = 0.0  # the part of this start's minimum charge that it has not run for yet
    released_at: float | None = None  # the last release of a result, if its agent may have missed it
    # While its agent is out of touch:
    shared_to: float | None = None  # how far its jobs have been billed; None while it is in touch
    heard_at: float = 0.0  # when the controller last renewed its lease
    renewed_by: float = 0.0  # a connection that was never recorded may have renewed it up to then
    running_until: float = 0.0  # it is billed as running no further
    attempts_died_at: float | None = None  # its first power-off since


@dataclass(slots=True)
class LaunchRecord:
    """A launch that has not been settled. It is stored before the provider hears of it."""

    order: LaunchOrder
    site: str
    node_ids: list[str]
    created_at: float
