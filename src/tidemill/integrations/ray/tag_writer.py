"""Gathers tag changes from many threads into few calls. A change that fails is kept for the next batch."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future

from tidemill.integrations.ray.nodes import to_ec2
from tidemill.providers.ec2.aws.session import Aws
from tidemill.providers.ec2.instances.batch_calls import act_on_each
from tidemill.providers.ec2.tags import tag_list

GATHER_S = 1.0


class TagWriter:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws
        self._lock = threading.Lock()
        self._writing = threading.Lock()  # keeps batches in order
        self._pending: dict[str, dict[str, str]] = {}
        self._gathering: Future[None] | None = None

    def write(self, node_id: str, tags: Mapping[str, str]) -> None:
        """Returns when its batch has been sent."""
        with self._lock:
            self._pending.setdefault(node_id, {}).update(tags)
            is_first = self._gathering is None
            batch = self._gathering = self._gathering or Future()
        if is_first:
            try:
                try:
                    time.sleep(GATHER_S)
                finally:
                    with self._lock:
                        self._gathering = None
                self._flush()
            except BaseException as error:
                batch.set_exception(error)
                raise
            batch.set_result(None)
        batch.result()

    def write_now(self, node_ids: Collection[str], tags: Mapping[str, str]) -> None:
        with self._lock:
            for node_id in node_ids:
                self._pending.setdefault(node_id, {}).update(tags)
        self._flush()

    def flush_pending(self, alive_ids: Collection[str]) -> None:
        """Sends what earlier batches could not."""
        with self._lock:
            if self._gathering:
                return
            self._pending = {node_id: tags for node_id, tags in self._pending.items() if node_id in alive_ids}
            if not self._pending:
                return
        self._flush()

    def _flush(self) -> None:
        with self._writing:
            with self._lock:
                unsent, self._pending = self._pending, {}
            try:
                for node_ids, tags in _calls(unsent).items():
                    refused = act_on_each(
                        self._aws, "CreateTags", node_ids, "Resources", Tags=tag_list(to_ec2(tags))
                    )
                    for node_id in set(node_ids) - set(refused):
                        unsent[node_id] = {k: v for k, v in unsent[node_id].items() if k not in tags}
            finally:
                with self._lock:
                    for node_id, tags in unsent.items():
                        if tags:
                            self._pending[node_id] = tags | self._pending.get(node_id, {})


def _calls(changes: Mapping[str, Mapping[str, str]]) -> dict[tuple[str, ...], dict[str, str]]:
    """A call for each set of nodes that share some changes."""
    nodes_by_tag: dict[tuple[str, str], list[str]] = {}
    for node_id, tags in changes.items():
        for tag in tags.items():
            nodes_by_tag.setdefault(tag, []).append(node_id)
    calls: dict[tuple[str, ...], dict[str, str]] = {}
    for (key, value), node_ids in nodes_by_tag.items():
        calls.setdefault(tuple(node_ids), {})[key] = value
    return calls
