"""Ends every machine of one home at one site, and takes only the provider's word that they are gone."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tidemill.controller.down.down_progress import DownProgress
from tidemill.controller.provider_calls import as_failure
from tidemill.model.machines import Fault, Machine, MachineState, off_times
from tidemill.providers.base import Provider, ProviderError

T = TypeVar("T")

CONFIRM_DEADLINE_S = 600.0  # large machines take minutes to terminate
_POLL_FIRST_S = 0.5
_POLL_LONGEST_S = 15.0
_ASK_AGAIN_S = 30.0
_RETRY_WAITS_S = {Fault.THROTTLED: (1, 2, 4, 8, 15, 15, 15), Fault.UNKNOWN: (0.5, 1, 2, 4)}


@dataclass
class Leads:
    """What the store knows of a site, where it can be read."""

    # By instance id: until when its absence from a listing proves nothing.
    expected: dict[str, float] = field(default_factory=dict)
    # By launch id: requests that were stored, and may have been sent, but were never answered.
    unanswered: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass
class Swept:
    terminated: list[str] = field(default_factory=list)
    off_at: dict[str, float] = field(default_factory=dict)
    started_at: dict[str, float] = field(default_factory=dict)
    listed_at: dict[str, float] = field(default_factory=dict)
    machines_are_gone: bool = False
    unconfirmed: list[str] = field(default_factory=list)


def sweep(
    site_key: str, provider: Provider, leads: Leads, visibility_s: float, progress: DownProgress | None = None
) -> Swept:
    swept, note_left = Swept(), functools.partial((progress or DownProgress()).note_left, site_key)
    try:
        machines = _persist(lambda: provider.machines(list(leads.expected)))
        swept.off_at = off_times(machines, time.time())
        swept.started_at = {each.instance_id: each.started_at for each in machines if each.started_at}
        doubts = _settle_launches(provider, leads, machines, visibility_s)
        left = _terminate_all(provider, leads, machines, swept, note_left)
        swept.unconfirmed = [f"{site_key}: {doubt}" for doubt in (*doubts, *left)]
        swept.machines_are_gone = not swept.unconfirmed
        if swept.machines_are_gone:
            swept.unconfirmed = [f"{site_key}: {item}" for item in _persist(provider.clean_up)]
    except Exception as error:
        known = sorted(leads.expected.keys() - set(swept.terminated))
        hint = f" Machines that may be left: {', '.join(known)}." if known else ""
        swept.unconfirmed.append(f"{site_key}: {as_failure(error).message}{hint}")
    return swept


def _settle_launches(
    provider: Provider, leads: Leads, machines: list[Machine], visibility_s: float
) -> list[str]:
    """Only its own token, sent again, tells whether a launch that is not listed yet made machines."""
    doubts = []
    for launch_id, parameters in leads.unanswered.items():
        try:
            launched = _persist(lambda: provider.launch(parameters))  # noqa: B023 - called at once
        except ProviderError as error:
            unsettled = error.failure.fault in (Fault.UNKNOWN, Fault.THROTTLED, Fault.DENIED)
            if unsettled and not any(machine.launch_id == launch_id for machine in machines):
                doubts.append(f"a launch was never answered, and may have made machines: {error}")
            continue
        leads.expected.update({machine.instance_id: time.time() + visibility_s for machine in launched})
    return doubts


def _terminate_all(
    provider: Provider,
    leads: Leads,
    machines: list[Machine],
    swept: Swept,
    note_left: Callable[[dict[str, str]], None],
) -> list[str]:
    deadline, wait_s = time.monotonic() + CONFIRM_DEADLINE_S, _POLL_FIRST_S
    asked_at: dict[str, float] = {}
    while True:
        states = {machine.instance_id: machine.state for machine in machines}
        for instance_id in states:
            leads.expected[instance_id] = 0.0  # seen once, so it can no longer be merely late
        unseen = [each for each, until in leads.expected.items() if until > time.time()]
        alive = [each for each, state in states.items() if state is not MachineState.TERMINATED]
        swept.listed_at.update(dict.fromkeys(alive, time.time()))
        swept.terminated = sorted(asked_at.keys() - {*alive, *unseen})
        left = {each: states[each].value if each in states else "unlisted" for each in alive + unseen}
        note_left(left)
        if not left or time.monotonic() > deadline:
            return [f"{each} is still {state}" for each, state in left.items()]
        due = [
            each
            for each in alive + unseen
            if each not in asked_at
            or (states.get(each) is not MachineState.SHUTTING_DOWN and time.monotonic() > asked_at[each])
        ]
        if due:
            _persist(lambda: provider.terminate(due))  # noqa: B023 - called at once
            # A machine that is not visible yet may not have heard.
            asked_at.update(
                {each: time.monotonic() + (_ASK_AGAIN_S if each in states else 0) for each in due}
            )
        if len(due) < len(alive + unseen) or wait_s > _POLL_FIRST_S or unseen:
            time.sleep(wait_s)
        wait_s = min(2 * wait_s, _POLL_LONGEST_S)
        machines = _persist(lambda: provider.machines(list(leads.expected)))


def _persist(call: Callable[[], T]) -> T:
    tries = 0
    while True:
        try:
            return call()
        except ProviderError as error:
            waits_s = _RETRY_WAITS_S.get(error.failure.fault, ())
            if tries >= len(waits_s):
                raise
            time.sleep(waits_s[tries])
            tries += 1
