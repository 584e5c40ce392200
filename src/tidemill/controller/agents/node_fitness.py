"""Judges from an agent's greeting whether its node can run jobs as promised."""

from __future__ import annotations

from tidemill.core.state import Node
from tidemill.model.resources import MILLI
from tidemill.protocol.gpus import describe_missing_gpus
from tidemill.protocol.messages import Hello


def node_problem(node: Node | None, hello: Hello) -> str:
    """Empty if it can. Missing GPUs do not matter to jobs that asked for none."""
    if (
        node is None
        or node.capabilities.has_fixed_size
        or not any(granted.milligpus for granted, _ in node.allocations)
    ):
        return hello.problem
    if hello.gpus < node.offer.capacity.milligpus // MILLI:
        return describe_missing_gpus(f"a {node.offer.instance_type}", hello.gpus)
    return hello.problem
