"""The core's own deadlines, intervals and bounds. Those that users set are in the pool's policy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    # Buying
    batch_quiet_s: float = 1.0
    batch_longest_s: float = 10.0
    inline_plan_shapes: int = 4  # larger plans are made off the loop
    inline_plan_jobs: int = 64
    offers_fresh_s: float = 3600.0
    offers_retry_s: float = 15.0
    host_retry_first_s: float = 5.0  # for a host that cannot be used
    host_retry_longest_s: float = 120.0
    sold_out_s: float = 180.0
    unsupported_s: float = 86400.0
    quota_memory_s: float = 60.0
    denied_pause_s: float = 30.0
    long_pause_s: float = 600.0  # after an invalid launch, or machines that keep failing to come up
    least_pause_s: float = 30.0  # new work lifts a pause that is older than this

    # Moving a job
    restart_s: float = 60.0  # assumed, for it to save, start again and load
    transfer_bytes_per_s: float = 100e6  # assumed, for its checkpoint and its inputs

    # Calls to a provider
    retry_first_s: float = 1.0
    retry_longest_s: float = 30.0
    launch_deadline_s: float = 900.0  # of watched time, for a launch to be answered
    region_patience_s: float = 20.0  # calls fail for this long before a pool turns to its other regions
    poll_first_s: float = 1.0
    poll_longest_s: float = 30.0
    sweep_s: float = 120.0
    empty_sweep_s: float = 600.0
    access_refresh_s: float = 20.0

    # Believing a provider
    visibility_s: float = 300.0  # a machine may be missing from listings for this long
    stale_state_s: float = 30.0  # and be listed in its former state for this long
    orphan_grace_s: float = 60.0
    stopping_deadline_s: float = 900.0
    terminating_deadline_s: float = 1800.0
    resume_deadline_s: float = 86400.0  # for a node that holds results, to stop and be started again
    reconnect_grace_s: float = 30.0  # a silent node still counts as capacity for this long

    ledger_s: float = 300.0  # divides an hour, so that the ledger closes each hour and day
    heartbeat_share: float = 0.02  # of an idle node's run: how stale the record of its lease may be
