"""What a job pays to carry its checkpoint from one region to another."""

from __future__ import annotations

from tidemill.core.money import billing
from tidemill.core.nodes.records import LiveNode
from tidemill.core.state import State
from tidemill.model.jobs import JobRecord
from tidemill.model.resources import GIB


def on_attempt_started(state: State, job: JobRecord, node: LiveNode) -> None:
    """For its first rank. The checkpoint is taken to be where the attempt before ran."""
    former, region = job.checkpoint_region, node.offer.region
    if not region or region == former:
        return
    job.checkpoint_region = region
    state.save_job(job)
    usd = state.pool_of(node).policy.transfer_usd_per_gib * job.checkpoint_bytes / GIB
    if former and usd:
        billing.charge_transfer(state, node, job, usd)
