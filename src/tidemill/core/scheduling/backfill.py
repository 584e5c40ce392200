"""Backfill without starvation, with no knowledge of how long jobs run.

Later jobs may pass a blocked one for as long as earlier jobs are in its way too. Once only later jobs are in
its way, the nodes that it could use are kept for it, so it waits for one round of them at the most. A gang
may wait a second round, if one of its nodes idles out while the others drain.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tidemill.core.cloud import limits, market
from tidemill.core.nodes import node_lifecycle, pool_health
from tidemill.core.nodes.records import STOPPING_OR_STOPPED, LiveNode
from tidemill.core.scheduling.records import Drain, JobClass, QueueEntry
from tidemill.core.state import Pool, State
from tidemill.model.nodes import NodeState
from tidemill.model.offers import Offer
from tidemill.model.reasons import Why
from tidemill.planner.fitting import copies_in

MAX_PROTECTED_JOB_CLASSES = 8  # in each pool; the others get their turn as these move
_MAX_OFFERS_TRIED = 16


class BackfillLimit:
    """The nodes of one pool that are owed to blocked jobs, during one round."""

    def __init__(self, state: State, pool: Pool) -> None:
        self._pool = pool
        self._protected: list[JobClass] = []
        self._drains = [d for each in state.pools.values() if (d := each.schedule.drain) and d.is_needed]
        self._users_are_capped = state.policy.budget.per_user.hourly_usd is not None
        self._gang_nodes: dict[JobClass, set[str]] = {}

    def protect(self, job_class: JobClass) -> None:
        if len(self._protected) < MAX_PROTECTED_JOB_CLASSES and job_class not in self._protected:
            self._protected.append(job_class)

    def allows(self, node: LiveNode, entry: QueueEntry) -> bool:
        if any(drain.entry < entry and self._would_undo(drain, node, entry) for drain in self._drains):
            return False
        return not any(
            job_class.entries and job_class.head < entry and self._owes(node, job_class)
            for job_class in self._protected
        )

    def allows_buying(self, job_class: JobClass) -> bool:
        return not any(
            drain.entry < job_class.head
            and (self._pool.name in drain.pools or self._shares_cap(drain, job_class.head))
            for drain in self._drains
        )

    def _would_undo(self, drain: Drain, node: LiveNode, entry: QueueEntry) -> bool:
        return node.id in drain.node_ids or (node.capabilities.costs_money and self._shares_cap(drain, entry))

    def _shares_cap(self, drain: Drain, entry: QueueEntry) -> bool:
        """On any rented node, a user's later job would spend the hourly budget that is being freed."""
        return self._users_are_capped and entry.job.submission.user == drain.job_class.requirements.user

    def _owes(self, node: LiveNode, job_class: JobClass) -> bool:
        if job_class.requirements.nodes == 1:
            return _ranks_owed(self._pool, node, job_class) > 0
        if job_class not in self._gang_nodes:
            self._gang_nodes[job_class] = _nodes_owed_to_gang(self._pool, job_class)
        return node.id in self._gang_nodes[job_class]


def make_room(state: State, pool: Pool, blocked: Sequence[JobClass]) -> None:
    """Where a cap keeps the first blocked job from the machines that it needs, gives up others for it."""
    former, pool.schedule.drain = pool.schedule.drain, None
    if not pool.capabilities.has_fixed_size and not pool_health.is_paused(state, pool):
        for job_class in _classes_to_drain_for(state, pool, blocked, former):
            if offer := _attainable_offer(state, pool, job_class):
                pool.schedule.drain = _start_drain(state, pool, job_class, offer, former)
                break
    if former and (pool.schedule.drain is None or former.node_ids - pool.schedule.drain.node_ids):
        state.reschedule = True


def gives_way(node: LiveNode, entry: QueueEntry) -> bool:
    """Whether pre-emption could empty the node for this job."""
    specs = (allocation.job.spec for allocation in node.slots.values())
    return all(spec.preemptible and spec.priority < entry.job.spec.priority for spec in specs)


def _classes_to_drain_for(
    state: State, pool: Pool, blocked: Sequence[JobClass], former: Drain | None
) -> Sequence[JobClass]:
    """A class is not blocked while it tries to buy with part of the room, and must not lose the rest then."""
    if former is None or not former.is_needed:
        return blocked
    job_class = former.job_class
    if pool.name not in job_class.pools or limits.out_of_money(state, pool, job_class.requirements.user):
        return blocked
    return sorted({*blocked, job_class}, key=lambda each: each.head)


def _ranks_owed(pool: Pool, node: LiveNode, job_class: JobClass) -> int:
    """How many of the job class's ranks would fit on the node, but for later jobs."""
    requirements, head = job_class.requirements, job_class.head
    if not _could_hold(pool, node, job_class):
        return 0
    if requirements.takes_whole_node(node.capabilities):
        return int(_has_only_later_jobs(node, head))
    room = node.room.copy()
    for slot, allocation in node.slots.items():
        if head.goes_before(allocation.job):
            room.give_back(allocation.granted, slot.devices)
    most = requirements.nodes if node.capabilities.ranks_share_nodes else 1
    return min(copies_in(room, requirements.need), most)


def _could_hold(pool: Pool, node: LiveNode, job_class: JobClass) -> bool:
    hold = job_class.requirements.hold
    if (
        hold
        and hold not in node.hold_ranks
        and any(hold in other.hold_ranks for other in pool.nodes.values())
    ):
        return False  # it waits for the hosts that have its folders
    is_large_enough = node.takes_jobs and node.capacity.holds(job_class.need)
    return is_large_enough and job_class.requirements.accepts(node.offer, pool.policy)


def _has_only_later_jobs(node: LiveNode, entry: QueueEntry) -> bool:
    return all(entry.goes_before(allocation.job) for allocation in node.slots.values())


def _nodes_owed_to_gang(pool: Pool, job_class: JobClass) -> set[str]:
    chosen: dict[tuple[str, str], set[str]] = {}
    ranks: Counter[tuple[str, str]] = Counter()
    for node in sorted(pool.nodes.values(), key=lambda node: len(node.slots)):
        if owed := _ranks_owed(pool, node, job_class):
            kind = node.offer.type_and_zone
            chosen.setdefault(kind, set()).add(node.id)
            ranks[kind] += owed
            if ranks[kind] >= job_class.requirements.nodes:
                return chosen[kind]
    return set()


def _attainable_offer(state: State, pool: Pool, job_class: JobClass) -> Offer | None:
    """What the job could have if nothing else ran. One that can have nothing must hold nobody up."""
    requirements, budget = job_class.requirements, state.policy.budget
    caps = [cap for cap in (budget.fleet.hourly_usd, budget.per_user.hourly_usd) if cap is not None]
    if requirements.nodes > limits.max_nodes(state, pool):
        return None
    for name in market.markets_for(state, pool, requirements):
        offers = market.offer_index(state, pool, name, requirements.types).holding(requirements.need)
        for offer in offers[:_MAX_OFFERS_TRIED]:
            quota = state.site_of(pool, offer).quotas.get(offer.quota_key)
            within_quota = quota is None or requirements.nodes * offer.capacity.millicpus <= quota.millicpus
            if within_quota and all(requirements.nodes * offer.total_hourly_usd <= cap for cap in caps):
                return offer
    return None


class _Shortfall:
    """What must be given up before some machines can be bought."""

    def __init__(self, state: State, pool: Pool, offer: Offer, count: int, user: str) -> None:
        self._cap_pool, self._site = pool.cap_pool, state.site_of(pool, offer)
        self._quota_key = offer.quota_key
        quota = self._site.quotas.get(self._quota_key)
        self.nodes = state.nodes.counts[pool.cap_pool] + count - limits.max_nodes(state, pool)
        self.hourly_usd = count * offer.total_hourly_usd - limits.fleet_hourly_left_usd(state)
        self._user = user
        self.user_usd = count * offer.total_hourly_usd - limits.user_hourly_left_usd(state, user)
        wanted_millicpus = self._site.used_millicpus[self._quota_key] + count * offer.capacity.millicpus
        self.millicpus = wanted_millicpus - quota.millicpus if quota else 0

    def __bool__(self) -> bool:
        return self.nodes > 0 or self.hourly_usd > 0 or self.user_usd > 0 or self.millicpus > 0

    def pools(self, state: State) -> frozenset[str]:
        return frozenset(
            pool.name
            for pool in state.pools.values()
            if (self.nodes > 0 and pool.cap_pool == self._cap_pool)
            or (self.hourly_usd > 0 and pool.capabilities.costs_money)
            or (self.millicpus > 0 and self._site.name in pool.policy.sites)
        )

    def subtract(self, node: LiveNode) -> bool:
        """Counts the node as gone, if that helps."""
        offer, hourly_usd = node.offer, node.usage.hourly_usd
        count = int(node.cap_pool == self._cap_pool)
        same_quota = node.site == self._site.name and offer.quota_key == self._quota_key
        millicpus = node.usage.millicpus if same_quota else 0
        user_usd = node.user_rates.get(self._user, 0.0)
        gains = [(self.nodes, count), (self.hourly_usd, hourly_usd), (self.millicpus, millicpus)]
        gains.append((self.user_usd, user_usd))
        if not any(short > 0 and gain > 0 for short, gain in gains):
            return False
        self.nodes -= count
        self.hourly_usd -= hourly_usd
        self.user_usd -= user_usd
        self.millicpus -= millicpus
        return True


def _start_drain(
    state: State, pool: Pool, job_class: JobClass, offer: Offer, former: Drain | None
) -> Drain | None:
    requirements, entry = job_class.requirements, job_class.head
    shortfall = _Shortfall(state, pool, offer, requirements.nodes, requirements.user)
    if not shortfall or requirements.hold in state.nodes.held:
        return None
    pools = shortfall.pools(state)
    # Busy nodes are drained only for a job that waiting for present nodes would never serve.
    takes_busy = not _could_run_on_present_nodes(pool, job_class) or _loses_its_nodes(pool, job_class, former)
    candidates = [
        node
        for node in state.nodes.values()
        if (not node.slots or (takes_busy and _has_only_later_jobs(node, entry)))
        and not (node.held_by or node.capabilities.has_fixed_size)
        and node.is_counted
        and (takes_busy or not _ranks_owed(pool, node, job_class) or node.state is NodeState.STOPPED)
    ]
    candidates.sort(
        key=lambda n: (
            n.state is not NodeState.TERMINATING,
            not gives_way(n, entry),
            len(n.slots),
            n.state not in STOPPING_OR_STOPPED,
        )
    )
    given_up = [node for node in candidates if shortfall and shortfall.subtract(node)]
    if shortfall:
        return None
    for node in given_up:
        if not node.slots and node.state is not NodeState.TERMINATING:
            node_lifecycle.retire(state, node, Why.MAKES_ROOM_FOR_JOB(job=entry.job.id))
    state.queue.last_drain_at = state.now
    return Drain(job_class, entry, frozenset(node.id for node in given_up), pools)


def _loses_its_nodes(pool: Pool, job_class: JobClass, former: Drain | None) -> bool:
    """A gang's nodes may each idle out before the next has drained, and later jobs would buy that room."""
    terminating = (node for node in pool.nodes.values() if node.state is NodeState.TERMINATING)
    return job_class.requirements.nodes > 1 and (
        (former is not None and former.entry == job_class.head)
        or any(node.capacity.holds(job_class.need) for node in terminating)
    )


def _could_run_on_present_nodes(pool: Pool, job_class: JobClass) -> bool:
    """Stops at the first proof, since a full pool is asked at every step."""
    kinds: Counter[tuple[str, str]] = Counter()
    for node in pool.nodes.values():
        if node.state is not NodeState.STOPPED and _could_hold(pool, node, job_class):
            kinds[node.offer.type_and_zone] += 1
            if kinds[node.offer.type_and_zone] >= job_class.requirements.nodes:
                return True
    return False
