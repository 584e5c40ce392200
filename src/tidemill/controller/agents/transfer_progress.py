"""The latest word on each transfer to or from a node. Nothing is decided by it, so the core never sees it."""

from __future__ import annotations

from tidemill.common.attempt_key import AttemptKey
from tidemill.common.progress import Progress
from tidemill.model.jobs import JobRecord
from tidemill.model.reasons import Reason, Why
from tidemill.protocol.messages import Transferring

# Of a large gang, a reason names only the first few.
MAX_SHOWN = 2


class TransferProgress:
    def __init__(self) -> None:
        self._by_node: dict[str, dict[AttemptKey, dict[tuple[str, str], Progress]]] = {}
        self._problems: dict[AttemptKey, tuple[str, str]] = {}

    def note(self, node_id: str, message: Transferring) -> None:
        of_node, progress = self._by_node.setdefault(node_id, {}), message.progress
        transfers = of_node.setdefault(message.key, {})
        transfers[progress.direction, progress.what] = progress
        if message.is_over:
            del transfers[progress.direction, progress.what]
        if not transfers:
            del of_node[message.key]

    def note_problem(self, key: AttemptKey, what: str, problem: str) -> None:
        """Why an upload to a bucket waits. Without a problem, it no longer does."""
        if problem:
            self._problems[key] = what, problem
        else:
            self._problems.pop(key, None)

    def forget(self, node_id: str) -> None:
        """Each connection reports its own."""
        self._by_node.pop(node_id, None)

    def reasons(self, job: JobRecord) -> list[Reason]:
        for slot in job.slots if self._problems else ():
            if problem := self._problems.get(slot.key):
                return [Why.AWAITS_BUCKET(node=slot.node_id, what=problem[0], detail=problem[1])]
        found = [
            (slot.node_id, progress)
            for slot in job.slots
            for progress in self._by_node.get(slot.node_id, {}).get(slot.key, {}).values()
        ]
        return [_reason(node_id, progress) for node_id, progress in found[:MAX_SHOWN]]


def _reason(node_id: str, progress: Progress) -> Reason:
    return Why.TRANSFERRING(
        node=node_id,
        direction=progress.direction,
        what=progress.what,
        done_bytes=progress.done_bytes,
        total_bytes=progress.total_bytes,
        bytes_per_s=progress.bytes_per_s,
    )
