"""Counts the nodes that a set of resource requests would fill."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Amounts = Mapping[str, float]
_SLACK = 1e-6


class Request(NamedTuple):
    amounts: Amounts
    copies: int = 1
    apart: str = ""  # requests with the same text each need a node of their own


def nodes_to_add(requests: Iterable[Request], free: Sequence[Amounts], shape: Amounts, limit: int) -> int:
    """First fit, largest first, up to `limit`. What no new node could hold asks for none."""
    nodes = [dict(amounts) for amounts in free]
    possible = [request for request in requests if _copies_that_fit(request, shape)]
    for request in sorted(possible, key=lambda request: _copies_that_fit(request, shape)):
        left = request.copies
        for node in nodes:
            left -= _place(request, left, node)
        while left and len(nodes) < len(free) + limit:
            nodes.append(dict(shape))
            left -= _place(request, left, nodes[-1])
    return len(nodes) - len(free)


def _copies_that_fit(request: Request, node: Amounts) -> int:
    counts = [node.get(name, 0.0) / amount for name, amount in request.amounts.items() if amount > 0]
    if request.apart:
        counts.append(0 if f"apart:{request.apart}" in node else 1)
    return max(0, int(min(counts, default=request.copies) + _SLACK))


def _place(request: Request, most: int, node: dict[str, float]) -> int:
    copies = min(most, _copies_that_fit(request, node))
    for name, amount in request.amounts.items():
        node[name] = node.get(name, 0.0) - amount * copies
    if request.apart and copies:
        node[f"apart:{request.apart}"] = 0.0
    return copies
