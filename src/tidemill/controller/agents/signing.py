"""Decides which requests a rank may have signed, and signs them."""

from __future__ import annotations

from tidemill.controller.context import Context
from tidemill.controller.inputs.access import addresses_of_input
from tidemill.controller.threads import in_thread
from tidemill.protocol.signing import Sign, SigningError


async def sign_for_node(context: Context, node_id: str, message: Sign) -> list[str]:
    """A node speaks only for its own ranks, and reaches only what their jobs name. Raises SigningError."""
    slot = context.queries.running_slot(message.key)
    if slot is None or slot.node_id != node_id:
        raise SigningError(f"job {message.key.job_id} does not run on this node")
    job = context.queries.jobs[message.key.job_id]
    if message.input_id:
        return await in_thread(lambda: addresses_of_input(context, job, message))
    raise SigningError(f"job {message.key.job_id} has no use for these addresses")
