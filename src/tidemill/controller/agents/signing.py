"""Decides which requests a rank may have signed, and signs them."""

from __future__ import annotations

from tidemill.controller.context import Context
from tidemill.protocol.signing import Sign, SigningError


async def sign_for_node(context: Context, node_id: str, message: Sign) -> list[str]:
    """A node speaks only for its own ranks, and reaches only what their jobs name. Raises SigningError."""
    slot = context.queries.running_slot(message.key)
    if slot is None or slot.node_id != node_id:
        raise SigningError(f"job {message.key.job_id} does not run on this node")
    raise SigningError(f"job {message.key.job_id} has no use for these addresses")
