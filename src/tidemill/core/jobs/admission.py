"""Whether a job could ever run, and where it would run now. Changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tidemill.core.cloud import limits, market
from tidemill.core.scheduling.waiting_jobs import JobRequirements
from tidemill.core.state import Pool, State
from tidemill.model.offers import Offer
from tidemill.model.policy import Policy
from tidemill.model.resources import MILLI, Resources, describe_bytes
from tidemill.planner.fitting import copies_on

_BURSTABLE = ("t2.", "t3.", "t3a.", "t4g.")


def routing_problem(policy: Policy, requirements: JobRequirements) -> str:
    if requirements.queue not in policy.queues:
        return f"There is no queue {requirements.queue!r}. The config has: {', '.join(policy.queues)}."
    if requirements.pool and requirements.pool not in policy.pools:
        return f"There is no pool {requirements.pool!r}. The config has: {', '.join(policy.pools)}."
    homes = [queue for queue, pools in policy.queues.items() if requirements.pool in pools]
    if homes and requirements.queue not in homes:
        pool, queue = requirements.pool, requirements.queue
        return f"The pool {pool!r} is not in the queue {queue!r}. Add --queue {homes[0]}."
    return ""


class Objection(NamedTuple):
    reason: str
    is_size: bool = True  # a smaller request would do


def objection(state: State, pool: Pool, requirements: JobRequirements, offers: Sequence[Offer]) -> str:
    """Why the pool could never hold the job; empty if it could."""
    found = find_objection(state, pool, requirements, offers)
    return found.reason if found else ""


def find_objection(
    state: State, pool: Pool, requirements: JobRequirements, offers: Sequence[Offer]
) -> Objection | None:
    if reason := requirements.objection(pool.policy):
        return Objection(reason, is_size=False)
    max_nodes = limits.max_nodes(state, pool)
    holder = next(
        (o for o in offers if o.capacity.holds(requirements.need) and requirements.accepts(o, pool.policy)),
        None,
    )
    if holder is None:
        accepted = [offer for offer in offers if requirements.accepts(offer, pool.policy)]
        if reason := _nothing_of_its_kind(requirements, accepted):
            return Objection(reason, is_size=False)
        return Objection(_shortfall(requirements.need, accepted))
    if not max_nodes:
        return Objection("its max_nodes is 0", is_size=False)
    if not pool.capabilities.ranks_share_nodes:
        return Objection(f"its max_nodes is {max_nodes}") if requirements.nodes > max_nodes else None
    ranks = max_nodes * min(copies_on(holder.capacity, requirements.need), requirements.nodes)
    if ranks < requirements.nodes:
        return Objection(f"it has room for {ranks} such ranks, with max_nodes {max_nodes}")
    return None


def refusal(policy: Policy, requirements: JobRequirements, objections: Mapping[str, Objection]) -> str:
    """For a job that every pool of its queue objects to. Its size is blamed only where that is a cause."""
    reasons = " ".join(f"Pool {name}: {each.reason}." for name, each in objections.items())
    has_cloud = any(pool.capabilities.costs_money for pool in policy.pools.values())
    other_cure = "change the config" if has_cloud else "run `tidemill init ec2`"
    if all(each.is_size for each in objections.values()):
        return f"No pool can hold {describe_need(requirements)}. {reasons} Ask for less, or {other_cure}."
    stated = {
        f"--market {requirements.market}": requirements.market,
        f"--instance-type {requirements.instance_type}": requirements.instance_type,
        "--in-place": requirements.in_place,
        f"--pool {requirements.pool}": requirements.pool,
    }
    options = " ".join(option for option, is_stated in stated.items() if is_stated)
    if requirements.need.milligpus or any(each.is_size for each in objections.values()):
        opening = f"No pool can hold {describe_need(requirements)}" + (f" with {options}" if options else "")
    else:
        opening = f"No pool allows a job with {options}" if options else "No pool can take this job"
    if options or requirements.need.milligpus:
        return f"{opening}. {reasons} Change the job's options, or {other_cure}."
    return f"{opening}. {reasons} Change that in the config."


def beyond_budget(state: State, requirements: JobRequirements) -> str:
    """Says so if the job alone costs more than the hourly budget, wherever it may run."""
    cap_usd = state.policy.budget.fleet.hourly_usd
    pools = [state.pools[name] for name in requirements.pools(state.policy)]
    if cap_usd is None or any(pool.offers is None or not pool.capabilities.costs_money for pool in pools):
        return ""
    offers = [offer for pool in pools if (offer := market.cheapest(state, pool, requirements))]
    least_usd = requirements.nodes * min((offer.total_hourly_usd for offer in offers), default=0.0)
    if least_usd <= cap_usd:
        return ""
    return (
        f"{describe_need(requirements)} costs ${least_usd:.2f} an hour at present, "
        f"and the budget is ${cap_usd:g}. "
        "The job waits until you raise budget.hourly_usd in the config."
    )


def describe_need(requirements: JobRequirements) -> str:
    return requirements.need.describe() + (
        f" on each of {requirements.nodes} nodes" if requirements.nodes > 1 else ""
    )


class Placement(NamedTuple):
    pool: str
    offer: Offer
    node_id: str | None = None  # None for a new node


def likely_placement(state: State, pools: Sequence[Pool], requirements: JobRequirements) -> Placement | None:
    """Among pools that could hold the job: the first that has or may rent a place, or else the first."""
    places = [(pool, offer) for pool in pools if (offer := market.cheapest(state, pool, requirements))]
    for pool, offer in places:
        for node in pool.open.values() if requirements.is_plain else ():
            no_dearer = node.offer.hourly_usd <= offer.hourly_usd or not limits.may_rent(state, pool)
            if (
                no_dearer
                and node.room.fits(requirements.need)
                and requirements.accepts(node.offer, pool.policy)
            ):
                return Placement(pool.name, node.offer, node.id)
        if limits.may_rent(state, pool) or (pool.capabilities.has_fixed_size and not state.running):
            return Placement(pool.name, offer)
    return Placement(places[0][0].name, places[0][1]) if places else None


def _nothing_of_its_kind(requirements: JobRequirements, offers: Sequence[Offer]) -> str:
    if not offers:
        wanted = " ".join(filter(None, [requirements.market, requirements.instance_type])) or "machine"
        if requirements.archs:
            wanted += f" for {' or '.join(requirements.archs)}, which the job's packages need,"
        hint = " (burstable types must be named there)" * requirements.instance_type.startswith(_BURSTABLE)
        return f"it has no {wanted} on offer; see its instance_types{hint}, zones and max_price"
    need, sizes = requirements.need, [offer.capacity for offer in offers]
    models = sorted({size.gpu_model for size in sizes if size.milligpus})
    if need.milligpus and not models:
        return "it has no GPUs"
    if not any(size.has_gpus_for(Resources(gpu_model=need.gpu_model)) for size in sizes):
        found = f", only {', '.join(models)}" if any(models) else ""
        return f"it has no {need.gpu_model.replace(',', ' or ')} GPUs{found}"
    return ""


def _shortfall(need: Resources, offers: Sequence[Offer]) -> str:
    sizes = [offer.capacity for offer in offers]
    sizes = [size for size in sizes if size.has_gpus_for(Resources(gpu_model=need.gpu_model))]
    most_gpu_bytes = max(size.gpu_memory_bytes for size in sizes)
    if need.gpu_memory_bytes > most_gpu_bytes:
        if not most_gpu_bytes:
            return "the memory of its GPUs is not known"
        return (
            f"{'such' if need.gpu_model else 'its'} GPUs have at most {describe_bytes(most_gpu_bytes)} each"
        )
    sizes = [size for size in sizes if size.has_gpus_for(need)]
    most_milligpus = max(size.milligpus for size in sizes)
    most_millicpus = max(size.millicpus for size in sizes)
    most_memory_bytes = max(size.memory_bytes for size in sizes)
    most_scratch_bytes = max(size.scratch_bytes for size in sizes)
    for is_short, most in (
        (need.milligpus > most_milligpus, f"{most_milligpus / MILLI:g} GPUs"),
        (need.millicpus > most_millicpus, f"{most_millicpus / MILLI:g} cpus"),
        (need.memory_bytes > most_memory_bytes, f"{describe_bytes(most_memory_bytes)} of memory for jobs"),
        (need.scratch_bytes > most_scratch_bytes, f"{describe_bytes(most_scratch_bytes)} of scratch space"),
    ):
        if is_short:
            return f"its machines have at most {most}"
    return "none of its machines has all of that at once"
