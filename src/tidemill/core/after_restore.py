"""Holding a restored store against a fleet that went on without it.

A job that the store calls queued may be running on a machine that the store knows nothing of. So nothing is
started or rented at a site until all its machines and attempts are either on record or known to be dead.
The same signs can mean that a second home has this one's id, and then one of the two stands down.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence

from tidemill.core.cloud.records import SiteState
from tidemill.core.effects import TERMINATE, StandDown
from tidemill.core.events import AgentReady, AttemptEnded, SiteCleared, Submitted, Superseded
from tidemill.core.jobs.kinds import kind_of
from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import AfterRestore, State
from tidemill.model.changes import Stored
from tidemill.model.jobs import AttemptKey, JobRecord, Outcome, Slot
from tidemill.model.machines import UP, Machine, MachineState
from tidemill.model.reasons import Reason, Why
from tidemill.model.restores import SKIPPED_NUMBERS, epoch_of

_OFF = (MachineState.STOPPED, MachineState.TERMINATED)


def load(state: State, stored: Stored) -> None:
    state.after_restore = AfterRestore(stored.restore, stored.last_job, stored.launch_ids)
    if stored.restore.reconciling:
        _begin(state)


def blocking_site(state: State, sites: Sequence[str], pools: Iterable[str] = ()) -> str:
    """Why work that may use `pools` cannot start at these sites yet: the one to wait for. Empty if it can."""
    progress = state.after_restore
    if progress.superseded:
        return sites[0]
    if not progress.sites:
        return ""
    if awaited := next((name for name in sites if name in progress.sites), ""):
        return awaited
    # Only a job from before the restore can have been started elsewhere.
    if all(live.submission.number >= progress.restore.first_job for live in state.jobs.submissions.values()):
        return ""
    others = (site for name in pools if name in state.pools for site in state.pools[name].policy.sites)
    # A site that no pool has now may have been one of theirs.
    former = sorted(progress.sites.keys() - {x for pool in state.policy.pools.values() for x in pool.sites})
    return next((name for name in (*others, *former) if name in progress.sites), "")


def blocks_start(state: State, job: JobRecord, site_name: str) -> bool:
    """Likewise, for a job that has its place."""
    is_reconciling = bool(state.after_restore.sites)
    pools = state.jobs.requirements_of(job).pools(state.policy) if is_reconciling else ()
    return bool(blocking_site(state, [site_name], pools))


def reason_to_wait(state: State, site_name: str) -> Reason:
    return Why.AWAITS_RESTORE(site=site_name, cause=state.site(site_name).problem)


def predates_restore(state: State, slot: Slot) -> bool:
    """If its agent no longer knows such an attempt, it may have run and been collected since."""
    return (slot.started_at or 0.0) <= state.after_restore.restore.at or bool(state.after_restore.sites)


def was_stopped_by_lost_home(state: State, job: JobRecord) -> bool:
    """Of an attempt that has ended, and that this store has neither cancelled nor moved.

    This store stops a rank only for another's failure, so never before the first failure.
    """
    ended = [(slot, slot.ending) for slot in kind_of(job.spec).deciding_slots(job.slots) if slot.ending]
    failures = (x.ended_at for _, x in ended if not x.succeeded and x.outcome is not Outcome.STOPPED)
    failed_at = min(failures, default=math.inf)
    return any(
        not slot.stop_asked or (x.ended_at < failed_at and predates_restore(state, slot))
        for slot, x in ended
        if x.outcome is Outcome.STOPPED
    )


def on_submitted(state: State, event: Submitted) -> None:
    progress = state.after_restore
    progress.last_job = max([progress.last_job, *(each.number for each in event.submissions)])


def on_agent_ready(state: State, event: AgentReady) -> None:
    progress, node = state.after_restore, state.nodes.get(event.node_id)
    if node is None:
        return
    unrecorded = set(event.known) - {slot.key for slot in node.slots}
    progress.unrecorded_attempts[node.id] = unrecorded
    signs = (key for key in unrecorded if not _fits_power_cut(state, node, key, event))
    if node.site not in progress.sites and any(_is_newer_than_the_store(state, key) for key in signs):
        _notice_rollback(state, f"{node.id} has run a job that this home has no record of starting")
    for key in sorted(unrecorded):
        if (job := state.jobs.get(key.job_id)) and key.attempt > job.attempts:
            job.attempts = key.attempt  # so that the next one has a name and a log of its own
            state.save_job(job)


def on_attempt_ended(state: State, event: AttemptEnded) -> None:
    state.after_restore.unrecorded_attempts.get(event.node_id, set()).discard(event.key)


def on_listed(state: State, site: SiteState, machines: Sequence[Machine], watched_s: float) -> None:
    """After a listing that worked. `watched_s` is the site's watched time at the one before."""
    progress = state.after_restore
    for node_id in progress.unrecorded_attempts.keys() - state.nodes.keys():
        del progress.unrecorded_attempts[node_id]
    for machine in machines:
        if machine.instance_id in site.orphans and machine.launch_id not in progress.launch_ids:
            _explain_launch(state, site, machine, machines, watched_s)
    if site.name in progress.sites:
        progress.sites[site.name] = machines
        site.list_at = min(site.list_at, state.now + site.poll_s)


def on_superseded(state: State, event: Superseded) -> None:
    _stand_down(state, f"another controller of this home's id has {event.node_id}")


def on_site_cleared(state: State, event: SiteCleared) -> None:
    if event.site in state.after_restore.sites:
        _finish(state, event.site)


def review(state: State) -> None:
    """Ends the machines that are not on record, and opens the sites where nothing unrecorded is left."""
    progress = state.after_restore
    for name, listed in list(progress.sites.items()):
        if listed is None or progress.superseded:
            continue
        nodes = {each: node for site in state.sites.values() for each, node in site.nodes.items()}
        alive = [machine for machine in listed if machine.state is not MachineState.TERMINATED]
        unknown = [machine for machine in alive if machine.instance_id not in nodes]
        up = [nodes[m.instance_id] for m in alive if m.instance_id in nodes and m.state not in _OFF]
        # An agent may yet answer that the fleet is another controller's. Failing that, the sweep acts later.
        if all(node.is_connected for node in up):
            _terminate(state, state.site(name), unknown)
        if not unknown and all(_is_on_record(state, node) for node in up):
            _finish(state, name)


def _is_on_record(state: State, node: LiveNode) -> bool:
    if not node.is_connected:
        return node.id in state.after_restore.forgotten_hosts
    return not state.after_restore.unrecorded_attempts.get(node.id)


def _fits_power_cut(state: State, node: LiveNode, key: AttemptKey, event: AgentReady) -> bool:
    """One can erase the last starts on the controller's own machine, but nothing else, and it ends them."""
    return node.capabilities.is_controller_host and key in event.ended_at and bool(state.jobs.get(key.job_id))


def _is_newer_than_the_store(state: State, key: AttemptKey) -> bool:
    """An attempt is committed before it is sent, so an agent that knows more shows a rollback."""
    if job := state.jobs.get(key.job_id):
        return key.attempt > job.attempts
    number = key.job_id.partition(".")[0]
    return number.isdecimal() and int(number) > state.after_restore.last_job


def _explain_launch(
    state: State, site: SiteState, machine: Machine, listed: Sequence[Machine], watched_s: float
) -> None:
    """A controller with this home's id rented it: one that the store has forgotten, or one that lives."""
    progress, epoch = state.after_restore, epoch_of(machine.launch_id)
    if epoch is None or site.capabilities.is_controller_host:
        return
    progress.launch_ids.add(machine.launch_id)
    sign = f"{machine.instance_id} was rented under this home's id, but not by this home"
    is_older = epoch < progress.restore.epoch
    may_be_listed_late = watched_s <= state.timings.visibility_s and (is_older or progress.began)
    if epoch > progress.restore.epoch:
        _stand_down(state, f"{machine.instance_id} was rented by a home restored from this one's backup")
    elif site.name in progress.sites or may_be_listed_late or (is_older and machine.state not in UP):
        progress.sites.setdefault(site.name, None)
    elif _keeps_the_fleet(state, site, listed, against_older=is_older):
        _notice_rollback(state, sign)
    else:
        _stand_down(state, sign)


def _keeps_the_fleet(
    state: State, site: SiteState, listed: Sequence[Machine], *, against_older: bool
) -> bool:
    """An older home gives way to any machine of ours. Among equals, agents say who came first."""
    up = {machine.instance_id for machine in listed if machine.state in UP}
    for node in state.nodes.values():
        if node.instance_id and not node.capabilities.is_controller_host:
            is_up = node.is_connected or (node.site == site.name and node.instance_id in up)
            if against_older or (node.has_been_ready and is_up):
                return True
    return False


def _notice_rollback(state: State, sign: str) -> None:
    progress = state.after_restore
    state.note("config", "home", f"{sign}, so its state is taken to be an older copy")
    state.changes.rolled_back_at, state.changes.reconciled = state.now, False
    state.nodes.last_number += SKIPPED_NUMBERS
    progress.restore = progress.restore._replace(at=state.now, first_job=sys.maxsize, reconciling=True)
    _begin(state)


def _begin(state: State) -> None:
    """Also where the backup knew of no launch yet."""
    state.after_restore.began = True
    configured = (site for pool in state.policy.pools.values() for site in pool.sites)
    for name in sorted({*state.sites, *configured}):
        state.after_restore.sites[name] = None
        state.touch_site(name).list_at = state.now


def _terminate(state: State, site: SiteState, unknown: Sequence[Machine]) -> None:
    asked = state.after_restore.unrecorded_machines
    for instance_id in (machine.instance_id for machine in unknown):
        if instance_id in site.orphans and instance_id not in asked:
            asked.add(instance_id)
            state.note("orphan", instance_id, "it was started after the backup, and is terminated")
            site.calls[TERMINATE].waiting[instance_id] = None
            state.list_soon(site)


def _finish(state: State, site_name: str) -> None:
    progress = state.after_restore
    del progress.sites[site_name]
    if not progress.sites:
        progress.unrecorded_machines.clear()
        progress.forgotten_hosts.clear()
        state.changes.reconciled = True
    for node in state.nodes.values():
        state.queue.startable.update(
            {slot.job_id: each.job for slot, each in node.slots.items() if not slot.attempt}
        )
    state.supply_grew()


def _stand_down(state: State, reason: str) -> None:
    if not state.after_restore.superseded:
        state.after_restore.superseded = state.is_going_down = True
        state.effects[:] = [StandDown(reason)]
