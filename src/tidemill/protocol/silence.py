"""The times that keep a job on a silent host from running twice. The agent and the controller share them.

The agent stamps each Hello and Pong with its own clock, and the link sends the stamp back in a Renew. The
agent counts from that stamp. The controller counts from when it noticed the silence, which is later, however
long any message was under way.
"""

from __future__ import annotations

PING_EVERY_S = 10.0
# A job that is cut off has at most this long from SIGTERM to SIGKILL.
GRACE_S = 10.0
# After that, the watchdog kills what the agent has not.
WATCHDOG_DELAY_S = 2.0
KILLING_S = 8.0
# The controller takes a step of its clock for time that has passed, if it is no longer than this.
CLOCK_STEP_S = 20.0
CLOCK_DRIFT = 0.001


def ping_every_s(renewed_s: float) -> float:
    """Where each ping renews a lease, or a `lost_after`, of this length."""
    return min(PING_EVERY_S, renewed_s / 4)


def ends_after_s(lost_after_s: float) -> float:
    """From a stamp to the SIGTERM. The link may have been sound until the next ping."""
    return lost_after_s + ping_every_s(lost_after_s)


def dead_after_s(lost_after_s: float) -> float:
    """From the start of a silence until the host's attempts are surely dead."""
    margin_s = GRACE_S + WATCHDOG_DELAY_S + KILLING_S + CLOCK_STEP_S
    return ends_after_s(lost_after_s) * (1 + CLOCK_DRIFT) + margin_s
