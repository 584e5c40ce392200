"""Whether a job could ever run, and where it would run now. Changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tidemill.core.cloud import limits, market
from tidemill.core.scheduling.requirements import JobRequirements
from tidemill.core.state import Pool, State
from tidemill.model.offers import Offer
from tidemill.model.policy import Policy
from tidemill.model.reasons import Reason, Why
from tidemill.model.resources import MILLI, Resources
from tidemill.planner.fitting import copies_on

_BURSTABLE = ("t2.", "t3.", "t3a.", "t4g.")
# The objections that a smaller request would overcome.
_OF_SIZE = (
    *(Why.TOO_FEW_NODES, Why.TOO_FEW_RANKS, Why.TOO_FEW_GPUS, Why.TOO_FEW_CPUS, Why.TOO_LITTLE_MEMORY),
    *(Why.TOO_LITTLE_SCRATCH, Why.GPUS_TOO_SMALL, Why.GPU_MEMORY_UNKNOWN, Why.NO_MACHINE_HAS_ALL),
)


def routing_problem(policy: Policy, requirements: JobRequirements) -> Reason | None:
    if requirements.queue not in policy.queues:
        return Why.NO_SUCH_QUEUE(queue=requirements.queue, queues=list(policy.queues))
    if requirements.pool and requirements.pool not in policy.pools:
        return Why.NO_SUCH_POOL(pool=requirements.pool, pools=list(policy.pools))
    homes = [queue for queue, pools in policy.queues.items() if requirements.pool in pools]
    if homes and requirements.queue not in homes:
        return Why.POOL_NOT_IN_QUEUE(pool=requirements.pool, queue=requirements.queue, pools_queue=homes[0])
    return None


def objection(
    state: State, pool: Pool, requirements: JobRequirements, offers: Sequence[Offer]
) -> Reason | None:
    """Why the pool could never hold the job."""
    if reason := requirements.objection(pool.policy):
        return reason
    max_nodes = limits.max_nodes(state, pool)
    holder = next(
        (o for o in offers if o.capacity.holds(requirements.need) and requirements.accepts(o, pool.policy)),
        None,
    )
    if holder is None:
        accepted = [offer for offer in offers if requirements.accepts(offer, pool.policy)]
        return _nothing_of_its_kind(requirements, accepted) or _shortfall(requirements.need, accepted)
    if not max_nodes:
        return Why.NO_NODES_ALLOWED()
    if not pool.capabilities.ranks_share_nodes:
        return Why.TOO_FEW_NODES(max_nodes=max_nodes) if requirements.nodes > max_nodes else None
    ranks = max_nodes * min(copies_on(holder.capacity, requirements.need), requirements.nodes)
    return Why.TOO_FEW_RANKS(ranks=ranks, max_nodes=max_nodes) if ranks < requirements.nodes else None


def refusal(policy: Policy, requirements: JobRequirements, objections: Mapping[str, Reason]) -> str:
    """For a job that every pool of its queue objects to. Its size is blamed only where that is a cause."""
    reasons = " ".join(f"Pool {name}: {each}." for name, each in objections.items())
    has_cloud = any(pool.capabilities.costs_money for pool in policy.pools.values())
    other_cure = "change the config" if has_cloud else "run `tidemill init ec2`"
    if all(each.has(*_OF_SIZE) for each in objections.values()):
        return f"No pool can hold {describe_need(requirements)}. {reasons} Ask for less, or {other_cure}."
    stated = {
        f"--market {requirements.market}": requirements.market,
        f"--instance-type {requirements.instance_type}": requirements.instance_type,
        "--in-place": requirements.in_place,
        f"--pool {requirements.pool}": requirements.pool,
    }
    options = " ".join(option for option, is_stated in stated.items() if is_stated)
    if requirements.need.milligpus or any(each.has(*_OF_SIZE) for each in objections.values()):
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
        for node in pool.open.values() if requirements.is_packable else ():
            no_dearer = node.offer.hourly_usd <= offer.hourly_usd or not limits.may_rent(state, pool)
            if no_dearer and requirements.fits_on(node, pool.policy):
                return Placement(pool.name, node.offer, node.id)
        if limits.may_rent(state, pool) or (pool.capabilities.has_fixed_size and not state.jobs.running):
            return Placement(pool.name, offer)
    return Placement(places[0][0].name, places[0][1]) if places else None


def _nothing_of_its_kind(requirements: JobRequirements, offers: Sequence[Offer]) -> Reason | None:
    if not offers:
        return Why.NOT_ON_OFFER(
            wanted=[each for each in (requirements.market, requirements.instance_type) if each],
            archs=list(requirements.archs),
            is_burstable=requirements.instance_type.startswith(_BURSTABLE),
        )
    need, sizes = requirements.need, [offer.capacity for offer in offers]
    models = sorted({size.gpu_model for size in sizes if size.milligpus})
    if need.milligpus and not models:
        return Why.NO_GPUS(models=[], found=[])
    if not any(size.has_gpus_for(Resources(gpu_model=need.gpu_model)) for size in sizes):
        return Why.NO_GPUS(models=need.gpu_model.split(","), found=models if any(models) else [])
    return None


def _shortfall(need: Resources, offers: Sequence[Offer]) -> Reason:
    sizes = [offer.capacity for offer in offers]
    sizes = [size for size in sizes if size.has_gpus_for(Resources(gpu_model=need.gpu_model))]
    most_gpu_bytes = max(size.gpu_memory_bytes for size in sizes)
    if need.gpu_memory_bytes > most_gpu_bytes:
        if not most_gpu_bytes:
            return Why.GPU_MEMORY_UNKNOWN()
        return Why.GPUS_TOO_SMALL(model=need.gpu_model, size_bytes=most_gpu_bytes)
    sizes = [size for size in sizes if size.has_gpus_for(need)]
    if need.milligpus > (most := max(size.milligpus for size in sizes)):
        return Why.TOO_FEW_GPUS(gpus=most / MILLI)
    if need.millicpus > (most := max(size.millicpus for size in sizes)):
        return Why.TOO_FEW_CPUS(cpus=most / MILLI)
    if need.memory_bytes > (most := max(size.memory_bytes for size in sizes)):
        return Why.TOO_LITTLE_MEMORY(size_bytes=most)
    if need.scratch_bytes > (most := max(size.scratch_bytes for size in sizes)):
        return Why.TOO_LITTLE_SCRATCH(size_bytes=most)
    return Why.NO_MACHINE_HAS_ALL()
