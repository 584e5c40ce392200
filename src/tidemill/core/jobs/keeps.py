"""Failed jobs whose folders stay on their nodes for a time. See --keep-on-failure.

The job has ended, and takes no room. Its node is not given up for being idle, and while no job runs there the
kept jobs pay for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tidemill.core.effects import ReleaseAttempt
from tidemill.core.events import AgentReady, AttemptEnded, KeepEnded, KeepsCancelled
from tidemill.core.money import billing
from tidemill.core.money.records import FLEET
from tidemill.core.nodes import fleet
from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import State
from tidemill.core.timers import Timer
from tidemill.model.jobs import JobRecord, split_id
from tidemill.model.nodes import Keep

MAX_KEPT_PER_SUBMISSION = 3  # at a time, of an array's members or a gang's ranks
RELEASE_WAIT_S = 5.0


def all_kept(state: State) -> Iterator[tuple[LiveNode, Keep]]:
    return ((node, keep) for node in state.nodes.values() for keep in node.kept)


def add(state: State, job: JobRecord, event: AttemptEnded) -> None:
    """Just after the rank's end. Its agent has kept the folder, and may have let it go since."""
    node, ending = state.nodes[event.node_id], event.ending
    others = sum(split_id(keep.job_id)[0] == job.submission.number for _, keep in all_kept(state))
    if job.cancelling or others >= MAX_KEPT_PER_SUBMISSION:
        return
    ended_at = min(ending.ended_at, state.now)
    until = ended_at + min(event.kept_s, job.spec.keep_on_failure_s or 0.0)
    fleet.set_kept(
        state, node, [*node.kept, Keep(*event.key, job.submission.user, until, billed_to=ended_at)]
    )
    review(state, node)


def before_start(state: State, node: LiveNode, job: JobRecord) -> None:
    """An exclusive job shares its machine with nobody else's shell."""
    billing.charge_keeps(state, node)
    if (job.spec.exclusive or job.spec.hold) and node.capabilities.owns_machines:
        _end(state, node, lambda keep: keep.user != job.submission.user)


def end_of_job(state: State, job_id: str) -> None:
    """Of a job, or of all the members of an array."""
    for node in [node for node in state.nodes.values() if node.kept]:
        _end(state, node, lambda keep: f"{keep.job_id}.".startswith(f"{job_id}."))


def on_cancelled(state: State, event: KeepsCancelled) -> None:
    for job_id in event.ids:
        end_of_job(state, job_id)


def on_ended(state: State, event: KeepEnded) -> None:
    if node := state.nodes.get(event.node_id):
        _end(state, node, lambda keep: keep.key == event.key)
        _note_released(state, node, lambda keep: keep.key == event.key)


def on_agent_ready(state: State, event: AgentReady) -> None:
    """Either side may have given some up while the two were out of touch."""
    if (node := state.nodes.get(event.node_id)) and node.is_up:
        _end(state, node, lambda keep: keep.key not in event.kept)
        _note_released(state, node, lambda keep: keep.key not in event.kept)
        ours = {keep.key for keep in node.kept}
        unwanted = (key for key in event.kept if key not in ours and key not in event.known)
        state.effects += [ReleaseAttempt(node.id, key) for key in unwanted]


def needed_until(node: LiveNode) -> float:
    """Its agent must hear of a release, so that the lease ends the machine even if the provider will not."""
    return max([node.kept_until, *(keep.billed_to + RELEASE_WAIT_S for keep in node.unreleased)])


def review(state: State, node: LiveNode) -> None:
    exhausted = state.spend.exhausted if node.capabilities.costs_money else {}
    if not node.is_up:
        _end(state, node, lambda keep: True)
        return
    for keep in node.kept:
        if reason := exhausted.get(FLEET) or exhausted.get(keep.user):
            text = f"the folder of job {keep.job_id} is no longer kept: {reason}"
            state.note("node", node.id, text, [keep.job_id])
            _end(state, node, keep.__eq__)
    # While it is silent, one that is over still tells how long the machine's lease was renewed.
    if node.is_connected:
        _end(state, node, lambda keep: keep.until <= state.now)
    if ends := [keep.until for keep in node.kept if keep.until > state.now]:
        state.timers.set_no_later(Timer.NODE, node.id, min(ends))


def _end(state: State, node: LiveNode, is_meant: Callable[[Keep], bool]) -> None:
    if any(map(is_meant, node.kept)):
        ended = {keep.key: None for keep in node.kept if is_meant(keep)}
        billing.charge_keeps(state, node)
        given_up = [replace(keep, billed_to=state.now) for keep in node.kept if keep.key in ended]
        unreleased = [
            keep for keep in (*node.unreleased, *given_up) if keep.until > state.now or not node.is_connected
        ]
        fleet.set_unreleased(state, node, unreleased)
        fleet.set_kept(state, node, [keep for keep in node.kept if keep.key not in ended])
        state.effects += [ReleaseAttempt(node.id, key) for key in ended]


def _note_released(state: State, node: LiveNode, is_meant: Callable[[Keep], bool]) -> None:
    if any(map(is_meant, node.unreleased)):
        fleet.set_unreleased(state, node, [keep for keep in node.unreleased if not is_meant(keep)])
