"""Whether a job could ever run, and where it would run now. Changes nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tidemill.core.cloud import limits, market
from tidemill.core.money.records import ROUNDING_USD
from tidemill.core.scheduling.requirements import JobRequirements
from tidemill.core.state import Pool, State
from tidemill.model.offers import Offer
from tidemill.model.policy import Policy
from tidemill.model.reasons import Reason, Why, combined
from tidemill.model.resources import MILLI, Resources
from tidemill.planner.fitting import copies_on

MAX_HOSTS_SHOWN = 5
_BURSTABLE = ("t2.", "t3.", "t3a.", "t4g.")
# The mismatches that a smaller request would overcome.
_OF_SIZE = (
    Why.TOO_FEW_HOSTS,
    *(Why.TOO_FEW_NODES, Why.TOO_FEW_RANKS, Why.TOO_FEW_GPUS, Why.TOO_FEW_CPUS, Why.TOO_LITTLE_MEMORY),
    *(Why.TOO_LITTLE_SCRATCH, Why.GPUS_TOO_SMALL, Why.GPU_MEMORY_UNKNOWN, Why.NO_MACHINE_HAS_ALL),
)


def mismatch(
    state: State, pool: Pool, requirements: JobRequirements, offers: Sequence[Offer]
) -> Reason | None:
    """Why the pool could never hold the job."""
    if reason := requirements.mismatch(pool.policy):
        return reason
    if pool.capabilities.has_hosts and offers:
        return _hosts_mismatch(pool, requirements, offers)
    max_nodes = limits.max_nodes(state, pool)
    large_enough = (offer for offer in offers if offer.capacity.holds(requirements.need))
    fitting = next((offer for offer in large_enough if requirements.accepts(offer, pool.policy)), None)
    if fitting is None and not pool.capabilities.has_hosts:
        return _why_none_fits(pool, requirements, offers)
    if not max_nodes or fitting is None:
        return Why.NO_NODES_ALLOWED()
    if not pool.capabilities.ranks_share_nodes:
        return Why.TOO_FEW_NODES(max_nodes=max_nodes) if requirements.nodes > max_nodes else None
    ranks = max_nodes * min(copies_on(fitting.capacity, requirements.need), requirements.nodes)
    return Why.TOO_FEW_RANKS(ranks=ranks, max_nodes=max_nodes) if ranks < requirements.nodes else None


def _hosts_mismatch(pool: Pool, requirements: JobRequirements, offers: Sequence[Offer]) -> Reason | None:
    """A host that could not be asked again may still have a node that works."""
    working = {node.offer.host: node.offer for node in pool.nodes.values() if node.is_serving}
    offers = [working.get(offer.host, offer) if offer.problem else offer for offer in offers]
    known = [offer for offer in offers if offer.capacity.millicpus]
    fitting = sum(_suits(pool, requirements, offer) for offer in known)
    if fitting >= requirements.nodes:
        return None
    large_enough = [offer for offer in known if offer.capacity.holds(requirements.need)]
    lacking = [offer.host for offer in large_enough if requirements.has_image and not offer.runs_containers]
    causes = [Why.NO_CONTAINERS(hosts=lacking[:MAX_HOSTS_SHOWN])] if lacking else []
    if fitting:
        causes.insert(0, Why.TOO_FEW_HOSTS(hosts=fitting))
    elif known and not lacking:
        causes.append(_why_none_fits(pool, requirements._replace(has_image=False), known))
    unusable = [Why.HOST_UNUSABLE(host=x.host, cause=x.problem) for x in offers if not x.capacity.millicpus]
    return combined(*causes, *first_few(unusable))


def _suits(pool: Pool, requirements: JobRequirements, offer: Offer) -> bool:
    return offer.capacity.holds(requirements.need) and requirements.accepts(offer, pool.policy)


def first_few(host_problems: Sequence[Reason]) -> list[Reason]:
    more = len(host_problems[MAX_HOSTS_SHOWN:])
    return [*host_problems[:MAX_HOSTS_SHOWN], *([Why.MORE_HOSTS(count=more)] if more else [])]


def _why_none_fits(pool: Pool, requirements: JobRequirements, offers: Sequence[Offer]) -> Reason:
    any_disk = requirements._replace(shared_inputs=())
    sizes = [offer.capacity for offer in offers if any_disk.accepts(offer, pool.policy)]
    return _nothing_of_its_kind(requirements, sizes) or _shortfall(requirements.lone_need, sizes)


def needed_drained_host(state: State, pool: Pool, requirements: JobRequirements) -> str:
    """One of the drained hosts, if the pool could not hold the job without them."""
    if not (state.nodes.drains and pool.capabilities.has_hosts):
        return ""
    hosts = [offer.host for offer in pool.offers or () if _suits(pool, requirements, offer)]
    drained = [host for host in hosts if host in state.nodes.drains]
    return drained[0] if drained and len(hosts) - len(drained) < requirements.nodes else ""


def refusal(policy: Policy, requirements: JobRequirements, mismatches: Mapping[str, Reason]) -> str:
    """For a job that no pool of its queue suits. Its size is blamed only where that is a cause."""
    reasons = " ".join(f"Pool {name}: {each}." for name, each in mismatches.items())
    if any(each.has(Why.HOST_UNUSABLE, Why.NO_CONTAINERS) for each in mismatches.values()):
        return f"No pool can take {requirements.describe_need()} just now. {reasons}"
    has_cloud = any(pool.capabilities.costs_money for pool in policy.pools.values())
    other_cure = "change the config" if has_cloud else "run `tidemill init ec2`"
    if all(each.has(*_OF_SIZE) for each in mismatches.values()):
        return f"No pool can hold {requirements.describe_need()}. {reasons} Ask for less, or {other_cure}."
    stated = {
        f"--market {requirements.market}": requirements.market,
        f"--instance-type {requirements.instance_type}": requirements.instance_type,
        "--in-place": requirements.in_place,
        f"--pool {requirements.pool}": requirements.pool,
    }
    options = " ".join(option for option, is_stated in stated.items() if is_stated)
    if requirements.need.milligpus or any(each.has(*_OF_SIZE) for each in mismatches.values()):
        opening = f"No pool can hold {requirements.describe_need()}" + (f" with {options}" if options else "")
    else:
        opening = f"No pool allows a job with {options}" if options else "No pool can take this job"
    if options or requirements.need.milligpus:
        return f"{opening}. {reasons} Change the job's options, or {other_cure}."
    return f"{opening}. {reasons} Change that in the config."


def beyond_budget(state: State, requirements: JobRequirements) -> str:
    """Says so if the job alone costs more than an hourly budget, wherever it may run."""
    fleet_usd, user_usd = state.policy.budget.fleet.hourly_usd, state.policy.budget.per_user.hourly_usd
    pools = [state.pools[name] for name in requirements.pools(state.policy)]
    is_capped = fleet_usd is not None or user_usd is not None
    if not is_capped or any(pool.offers is None or not pool.capabilities.costs_money for pool in pools):
        return ""
    offers = [offer for pool in pools if (offer := market.cheapest(state, pool, requirements))]
    least_usd = requirements.nodes * min((offer.total_hourly_usd for offer in offers), default=0.0)
    own_usd, passed, unless = state.spend.controller_hourly_usd, {}, ""
    if user_usd is not None and least_usd > user_usd + ROUNDING_USD:
        passed["budget.per_user.hourly_usd"] = f"the budget of each user is ${user_usd:g}"
        unless = ", or it can share a machine with others' jobs" if requirements.is_packable else ""
    if fleet_usd is not None and least_usd + own_usd > fleet_usd + ROUNDING_USD:
        share = f", of which the controller's machine takes ${own_usd:.3f}" if own_usd else ""
        passed, unless = {"budget.hourly_usd": f"the budget is ${fleet_usd:g}{share}", **passed}, ""
    if not passed:
        return ""
    return (
        f"{requirements.describe_need()} costs ${least_usd:.2f} an hour at present, "
        f"and {', and '.join(passed.values())}. "
        f"The job waits until you raise {' and '.join(passed)} in the config{unless}."
    )


class Placement(NamedTuple):
    pool: str
    offer: Offer
    node_id: str | None = None  # None for a new node


def likely_placement(state: State, pools: Sequence[Pool], requirements: JobRequirements) -> Placement | None:
    """Among pools that could hold the job: the first that has or may rent a place, or else the first."""
    places = [(pool, offer) for pool in pools if (offer := market.cheapest(state, pool, requirements))]
    for pool, offer in places:
        if pool.capabilities.has_hosts:
            if found := _placement_on_hosts(state, pool, requirements):
                return found
            continue
        for node in pool.open.values() if requirements.is_packable else ():
            no_dearer = node.offer.hourly_usd <= offer.hourly_usd or not limits.may_rent(state, pool)
            if no_dearer and requirements.fits_on(node, pool.policy):
                return Placement(pool.name, node.offer, node.id)
        if limits.may_rent(state, pool) or (pool.capabilities.has_fixed_size and not state.jobs.running):
            return Placement(pool.name, offer)
    return Placement(places[0][0].name, places[0][1]) if places else None


def _placement_on_hosts(state: State, pool: Pool, requirements: JobRequirements) -> Placement | None:
    with_room = (node for node in pool.open.values() if requirements.fits_on(node, pool.policy))
    found = [Placement(pool.name, node.offer, node.id) for node in with_room]
    taken = {*state.nodes.drains, *(node.name for node in pool.nodes.values())}
    unused = (offer for offer in pool.offers or () if not (offer.problem or offer.host in taken))
    found += [Placement(pool.name, offer) for offer in unused if _suits(pool, requirements, offer)]
    return found[0] if len(found) >= requirements.nodes else None


def _nothing_of_its_kind(requirements: JobRequirements, sizes: Sequence[Resources]) -> Reason | None:
    if not sizes:
        return Why.NOT_ON_OFFER(
            wanted=[each for each in (requirements.market, requirements.instance_type) if each],
            archs=list(requirements.archs),
            is_burstable=requirements.instance_type.startswith(_BURSTABLE),
        )
    need = requirements.need
    models = sorted({size.gpu_model for size in sizes if size.milligpus})
    if need.milligpus and not models:
        return Why.NO_GPUS(models=[], found=[])
    if not any(size.has_gpus_for(Resources(gpu_model=need.gpu_model)) for size in sizes):
        return Why.NO_GPUS(models=need.gpu_model.split(","), found=models if any(models) else [])
    return None


def _shortfall(need: Resources, sizes: Sequence[Resources]) -> Reason:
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
