"""What a provider declares about its machines. Decisions ask this, and never which provider it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Rate(NamedTuple):
    """Of a token bucket."""

    burst: int
    per_s: float


@dataclass(frozen=True, slots=True)
class Pacing:
    """How often a provider may be called. None is no limit."""

    launch_calls: Rate | None = None
    launched_machines: Rate | None = None
    start_calls: Rate | None = None
    stop_calls: Rate | None = None
    terminate_calls: Rate | None = None
    console_read_gap_s: float = 0.0  # for each of the few readers


@dataclass(frozen=True, slots=True)
class Capabilities:
    # Its machines count against the budgets, and a forgotten one must be found.
    costs_money: bool = False
    # Its machines are given, so there are no instance types or markets for the planner to choose from.
    has_fixed_size: bool = False
    # Each of its offers is one named machine, which is always on, and has one node whether or not jobs wait.
    has_hosts: bool = False
    # An on-demand machine can be stopped with its disk, and started again.
    can_stop: bool = False
    # The ranks of one job may be on one node, and no job gets a node to itself.
    ranks_share_nodes: bool = False
    # A node is a whole machine that boots for Tidemill and that nobody else uses.
    owns_machines: bool = False
    # A machine powers itself off when the controller stays away.
    has_lease: bool = False
    # Its nodes are on the controller's host, with the files, variables and programs of the home's owner.
    is_controller_host: bool = False
    # A new machine may be unknown to calls and listings for a while.
    lists_late: bool = False
    # Its machines admit only the controller's address, which may change.
    has_firewall: bool = False
    # A machine is billed for at least this long at each start.
    minimum_billed_s: float = 0.0
    pacing: Pacing = Pacing()


# The careful guess, for a site of which nothing else is known.
CLOUD = Capabilities(
    costs_money=True,
    can_stop=True,
    owns_machines=True,
    has_lease=True,
    lists_late=True,
    has_firewall=True,
    minimum_billed_s=60.0,
)
