"""Why a job waits or has ended, why a node leaves, and why a pool cannot launch: a code with fields.

Programs read the code. Words are made only for people, from the one table here.
"""

from __future__ import annotations

import json
import re
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from tidemill.common.formatting import describe_bytes, duration, utc_time

# `[A]` is left out if a field in A is empty, and `[A|B]` then gives B.
_OPTIONAL_PART = re.compile(r"\[([^]|]*)\|?([^]]*)\]")
_FIELD_NAME = re.compile(r"\{(\w+)")
_FORMATS: dict[str, Callable[[float], str]] = {
    "bytes": describe_bytes,
    "duration": duration,
    "time": utc_time,
}
_HOME_IS_FULL = (
    "the home's disk has no room for {size_bytes:bytes}; "
    "free some space there, since a cancel gives up what does not fit"
)


@dataclass(frozen=True)
class Reason:
    """Its fields are plain JSON. One that is a reason itself is an object with `code` and `fields`."""

    code: str
    fields: dict[str, Any]

    def __str__(self) -> str:
        return self._words

    @cached_property
    def _words(self) -> str:
        def choose(part: re.Match[str]) -> str:
            return part[1 if all(self.fields[name] for name in _FIELD_NAME.findall(part[1])) else 2]

        template = _OPTIONAL_PART.sub(choose, _BY_CODE[self.code].template)
        return _Formatter().vformat(template, (), self.fields)

    @cached_property
    def as_json(self) -> str:
        return json.dumps(_plain(self), separators=(",", ":"))

    def has(self, *wanted: Why) -> bool:
        """Whether it, or a reason within it, is one of these."""
        return any(self.code == why.code for why in wanted) or any(r.has(*wanted) for r in self._inner())

    def _inner(self) -> Iterator[Reason]:
        for value in self.fields.values():
            items = value if isinstance(value, list) else [value]
            yield from (Reason(**item) for item in items if isinstance(item, dict))


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, list):  # the spec is what stands between its items
            return format_spec.join(self.format_field(item, "") for item in value)
        if isinstance(value, dict):
            return str(Reason(**value))
        if value is None or format_spec == "?":  # such a field only decides on its optional part
            return ""
        return _FORMATS[format_spec](value) if format_spec in _FORMATS else format(value, format_spec)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return {"code": value.code, "fields": value.fields} if isinstance(value, Reason) else value


class Why(Enum):
    """Each code with its words. `Why.NODE_IDLE()` makes a reason, whose code is "node-idle".

    Codes and fields are stored and published, so none may be renamed or removed. The words may change.
    """

    def __new__(cls, template: str) -> Why:
        member = object.__new__(cls)
        member._value_ = len(cls._member_names_)  # codes that have the same words stay apart
        return member

    def __init__(self, template: str) -> None:
        self.code, self.template = self.name.lower().replace("_", "-"), template

    def __call__(self, **fields: object) -> Reason:
        return Reason(self.code, {name: _plain(value) for name, value in fields.items()})

    TEXT = "{text}"  # from a store of format 1, which has only words
    SEVERAL = "{reasons:; }"

    # How an attempt ended: one for each Outcome. `detail` is in the words of its agent.
    EXITED = "it exited with code {exit_code}[: {detail}]"
    COMMAND_NOT_FOUND = "it exited with code {exit_code}, which means that a command was not found"
    TIMED_OUT = "[{detail}|it ran past its timeout]"
    GPU_IDLE = "it was ended as idle[: {detail}]"
    OUT_OF_MEMORY = "it was killed for using too much memory[: {detail}]"
    OUT_OF_DISK = "it ran out of disk space[: {detail}]"
    NODE_FULL = "its node's disk was full[: {detail}]"
    TAKEN = "it could not start[, as {detail}]"
    SETUP_FAILED = "its setup failed[: {detail}]"
    ERROR = "Tidemill could not complete it[: {detail}]"
    STOPPED = "it was stopped[: {detail}]"
    USER_GONE = "it is interactive, and the command that started it is gone"
    EXPIRED = "it was left idle, and expired[: {detail}]"
    UNFUNDED = "[{detail}|the budget ran out]"
    INTERRUPTED = "[{detail}|its spot machine was reclaimed][: {cause}]"
    LOST = "its node was lost[: {detail}][: {cause}]"
    AGENT_REPLACED = "its node's agent is being replaced"
    RESULT_NOT_IN_BACKUP = "it ended after the backup was made, and its result was not in it"
    STOPPED_AFTER_BACKUP = "it was stopped after the backup was made"
    UNFUNDED_BY_MISTAKE = "its node took the budget for spent, and it was not"
    IN_RANK = "rank {rank}: {cause}"

    # Why a job ended, or runs again
    CANCELLED = "{user} cancelled it"
    RELEASED = "it was released"
    DOWN = "`tidemill down` was run"
    HOME_IS_COPY = "this home is a copy of the home {home_id}, which keeps its jobs and machines"
    QUEUE_TIMEOUT = "it did not start within its queue timeout of {timeout_s:g}s"
    DEPENDENCY_FAILED = "job {job}, which it comes after, failed"
    DEPENDENCY_CANCELLED = "job {job}, which it comes after, was cancelled"
    TOO_MANY_BOOT_FAILURES = "{count} machines in a row failed to come up for it; the last: {cause}"
    TOO_MANY_INTERRUPTIONS = "it was interrupted {count} times; the last time, {cause}"
    MEMBERS_ENDED = "{count} of {size} members {state}; {first}: {cause}"
    RETRY = "retry {retry} of {retries}, since {cause}"
    RERUN = "it runs again, since {cause}"
    DAILY_BUDGET_SPENT = (
        "[{user}'s|the] daily budget of ${cap_usd:g} is spent; "
        "raise {key}.daily_usd, or wait for midnight UTC"
    )
    MONTHLY_BUDGET_SPENT = (
        "[{user}'s|the] monthly budget of ${cap_usd:g} is spent; "
        "raise {key}.monthly_usd, or wait for the next month"
    )

    # Why a resumable job is stopped
    CANNOT_RESUME = (
        "it cannot go on from its checkpoint, since {detail}; "
        "submit it again, as `tidemill retry` would go on regardless"
    )
    RESUMES = "it was stopped to go on from its checkpoint, since {cause}"
    AWAITS_DESTINATION = "it moves to {nodes:, } once that is ready, since {cause}"
    SAVING = "it was told to save its checkpoint and stop, since {cause}"
    NODE_UNDERUSED = "its node's jobs cost less on other machines"
    CHEAPER_ON_SPOT = "spot in {zone} costs ${hourly_usd:g}/h, and its machine ${former_usd:g}/h"
    PREEMPTED = "job {job} has a higher priority"

    # What is amiss with a running job
    BEING_STOPPED = "it is being stopped: {cause}"
    NODE_AWAY = "{node} is {cause}"
    GIVEN_UP_AFTER = "it is taken for lost if the silence lasts {wait_s}s from when it was noticed"
    AWAITS_SILENT_HOST = (
        "it may still be running there, so it waits"
        "[{is_too_late:?}, as the host has not heard of lost_after]. "
        "If that host is off, run `tidemill nodes forget {node}`"
    )
    NO_DISK_TO_START = "it waits for {size_bytes:bytes} of free space on the disk of {node}"
    TRANSFERRING = (
        "{node} is {direction}ing the {what}: {done_bytes:bytes} of {total_bytes:bytes} "
        "at {bytes_per_s:bytes}/s"
    )
    AWAITS_BUCKET = "{node} cannot upload the {what} just now, and tries again: {detail}"
    RESULTS_WAIT = "it has ended, and its results wait on {node}: " + _HOME_IS_FULL
    FILES_WAIT = "its log or checkpoint waits on {node}: " + _HOME_IS_FULL

    # Why a job waits
    MAX_PARALLEL = "waiting for its turn: at most {max_parallel} members run at once"
    MAX_WORKERS = "waiting for its turn: its executor runs at most {max_parallel} jobs at once"
    AWAITS_JOBS = "waiting for job {jobs:, }[ and {more} more] to end"
    AWAITS_RESTORE = (
        "this home was restored, and whatever was started in {site} after the backup must end first"
        "[: {cause}]"
    )
    AWAITS_UPGRADE = "waiting for the jobs on {node}, which an earlier version of Tidemill started"
    AWAITS_LOCAL_NODE = "waiting for a local node to start[ ({detail})]"
    AWAITS_HOST = "waiting for {host} {step}[: {cause}]"
    AWAITS_NODE = (
        "waiting for {node} ({instance_type}, {market}, ${hourly_usd:g}/h) {step}[: {cause}]"
        "[; the one before it failed: {earlier}]"
    )
    TO_LAUNCH = "to be launched"
    TO_BOOT = "to boot"
    TO_PREPARE = "to finish the pool's setup"
    TO_RESUME = "to be started again"
    TO_RESTART = "to finish stopping, and start again"
    TO_ANSWER = "to answer"
    NO_SUCH_QUEUE = "There is no queue {queue!r}. The config has: {queues:, }."
    NO_SUCH_POOL = "There is no pool {pool!r}. The config has: {pools:, }."
    POOL_NOT_IN_QUEUE = "The pool {pool!r} is not in the queue {queue!r}. Add --queue {pools_queue}."
    IN_POOL = "pool {pool}: {cause}"
    AWAITS_PAUSED_POOL = "it is paused: {cause}"
    AWAITS_OFFERS = "looking up its machines and prices"
    CANNOT_HOLD = "it cannot hold {need}: {cause}"
    AWAITS_ROOM = "waiting for {need} to come free[: {cause}][; {draining}]"
    AWAITS_OVERFLOW = "the job tries it after waiting {wait_s:duration} for {pools: and } (overflow_after)"
    AWAITS_REPORT = "waiting a moment to hear from {node}, which may have room"
    AT_MAX_NODES = (
        "waiting for room, as the pool may have {max_nodes} nodes (max_nodes)"
        "[; machines held as {holds:, } count until they are terminated][; {draining}]"
    )
    GPUS_BUSY = "{gpus:; }[; and so are {more} more GPUs]"
    GPU_BUSY = "GPU {gpu} of {node} is busy: {detail}"
    AWAITS_RESUME = "it needs a host that is drained; run `tidemill nodes resume {host}`"
    NODE_DRAINING = "{node} takes no new job, since {cause}"
    SOLD_OUT = "every machine that fits is sold out or refused, and will be tried again: {cause}"
    AWAITS_SPOT = (
        "its deadline leaves it time to wait for cheap spot, until {until:time} at the latest[: {cause}]"
    )
    MEMORY_FALLS_SHORT = "its machines come up with less memory than the job needs"
    QUOTA = "it is held back by a vCPU quota: {cause}"
    HOURLY_BUDGET = (
        "it is held back by [{user}'s|the] budget of ${cap_usd:g} an hour: "
        "{instance_type} would add ${hourly_usd:.3f}/h with its disk and address"
    )
    PROBING = "trying one machine first, since the last failed: {cause}"
    ROOM_RESERVED = "room is being kept for an earlier job"
    CHOOSING = "choosing a machine"

    # Why a pool could never hold a job
    NO_SHARED_FILES = "--in-place needs a local pool or a shared file system (efs)"
    REMOTE_NOT_ALLOWED = "a local pool takes jobs from tokens only with `allow_remote: true`"
    LOCAL_IS_OFF = "it is local, and so is off until `tidemill controller move --to here`"
    LOCAL_LACKS_TYPE = "it is local, and has no {instance_type}"
    LOCAL_LACKS_SPOT = "it is local, and has no spot market"
    HOSTS_ARE_NOT_RENTED = "it has machines of your own, and no {wanted}"
    TOO_FEW_HOSTS = "only {hosts} of its hosts could take a rank, and each rank needs its own"
    NO_CONTAINERS = (
        "--image needs a container engine, and the login may use no Docker or Podman on {hosts:, }. "
        "Ask for Podman or for a place in the docker group, and then run `tidemill doctor`"
    )
    OTHER_MARKET = "its market is {market}; set `market: spot-first` to allow {wanted} too"
    NO_NODES_ALLOWED = "its max_nodes is 0"
    TOO_FEW_NODES = "its max_nodes is {max_nodes}"
    TOO_FEW_RANKS = "it has room for {ranks} such ranks, with max_nodes {max_nodes}"
    NOT_ON_OFFER = (
        "it has no [{wanted: }|machine][ for {archs: or }, which the job's packages need,] on offer; "
        "see its instance_types[{is_burstable:?} (burstable types must be named there)], zones and max_price"
    )
    NO_GPUS = "it has no [{models: or } ]GPUs[, only {found:, }]"
    GPU_MEMORY_UNKNOWN = "the memory of its GPUs is not known"
    GPUS_TOO_SMALL = "[{model:?}such|its] GPUs have at most {size_bytes:bytes} each"
    TOO_FEW_GPUS = "its machines have at most {gpus:g} GPUs"
    TOO_FEW_CPUS = "its machines have at most {cpus:g} cpus"
    TOO_LITTLE_MEMORY = "its machines have at most {size_bytes:bytes} of memory for jobs"
    TOO_LITTLE_SCRATCH = "its machines have at most {size_bytes:bytes} of scratch space"
    NO_MACHINE_HAS_ALL = "none of its machines has all of that at once"

    # Why a pool cannot launch, or a node did not come up
    PROVIDER_FAILED = "{message}"
    PAUSED = "paused: {cause}"
    REGION_LEFT_OUT = "{region} is left out for now: {cause}"
    HOST_UNUSABLE = "host {host}: {cause}"
    MORE_HOSTS = "{count} more cannot be used, which `tidemill doctor` explains"
    JUST_RECLAIMED = "a spot machine was just reclaimed there"
    LAUNCH_UNANSWERED = "a launch went unanswered for too long: {cause}"
    LAUNCH_FELL_SHORT = "the provider launched fewer machines than were asked for"
    ORDERED_BEFORE_BACKUP = "it was ordered before the backup was made"
    AGENT_FAILED = "{detail}"
    BOOT_TIMEOUT = "it did not answer within the boot_timeout of {timeout_s:g}s[ ({detail})]"
    SETUP_TIMEOUT = "the pool's setup did not finish within the setup_timeout of {timeout_s:g}s"
    OFF_DURING_BOOT = "it powered off before its agent answered"
    LESS_MEMORY_THAN_OFFERED = (
        "{instance_type} came up with {found_bytes:bytes} of memory, "
        "less than the {needed_bytes:bytes} that the job needs"
    )
    START_DELAYED = "it cannot be started yet: {cause}"
    START_FAILED = "it could not be started: {cause}"

    # Why a node stops, starts or leaves
    NODE_IN_STATE = "{state}[ ({cause})]"
    NOT_ANSWERING = "not answering[ ({detail})]"
    NODE_IDLE = "it was idle"
    EMPTIED_BY_MOVE = "its jobs have moved"
    NOT_WANTED = "it is not wanted any more"
    KEEP_STOPPED_OVER = "it stayed stopped for keep_stopped"
    HOLD_NOT_RUNNING = "the hold {hold} is not running"
    HOLD_RELEASED = "the hold {hold} was released"
    SPOT_NOTICE = "EC2 is reclaiming this spot machine"
    AGENT_OUTDATED = "its agent is of another version; it leaves when its jobs have ended"
    DISK_FULL = "its disk is full"
    HOLDS_RESULTS = "its results wait for room in the home"
    COLLECTING_RESULTS = "it is started again to collect its results"
    KEEPS_GOING_DOWN = "it went down {count} times before its agent answered"
    DRAINED = "{user} drained it"
    POOL_REMOVED = "the pool {pool} is no longer in the config"
    POOL_CHANGED = "the settings of the pool {pool} have changed"
    HOST_REMOVED = "{host} is no longer among the pool's hosts"
    HOST_CHANGED = "the entry or the hardware of {host} has changed"
    OFFER_EXCLUDED = "it is outside the pool's instance_types, zones or max_price"
    MAX_NODES_LOWERED = "max_nodes was lowered"
    OVER_HOURLY_BUDGET = "the hourly budget has no room for it"
    MAKES_ROOM_FOR_JOB = "it makes room for job {job}"
    MAKES_ROOM_FOR_WARM_NODE = "it makes room for a cheaper warm node"
    MAKES_ROOM_FOR_LARGER_NODE = "a larger machine takes its place, as the pool is at max_nodes"
    STARTED_OUTSIDE = "it was started from outside Tidemill"
    STOPPED_OUTSIDE = "it stopped while the controller was away"
    MACHINE_TERMINATED = "its machine was terminated[ ({message})]"
    NOT_LISTED = "the provider no longer lists it"
    SILENT = "it was silent for {silent_s:g}s[ ({detail})]"
    SILENT_TOO_LONG = "it was silent for longer than lost_after[ ({detail})]"
    FORGOTTEN = "{user} said that its host is off"
    STOP_OVERDUE = "it took too long to stop"
    TERMINATION_OVERDUE = "it is still {state}, {minutes} minutes after it was terminated"
    TERMINATION_UNCONFIRMED = "it is off, and will be terminated when its region answers: {cause}"
    LEFT_TO_PROVIDER = "it was still shutting down after a day, and is left to the provider"


_BY_CODE = {why.code: why for why in Why}


def combined(*reasons: Reason | None) -> Reason | None:
    present = [reason for reason in reasons if reason]
    return Why.SEVERAL(reasons=present) if len(present) > 1 else next(iter(present), None)
