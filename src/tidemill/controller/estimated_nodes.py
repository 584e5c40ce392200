"""The former nodes whose cost is an estimate, each read from the store only once."""

from __future__ import annotations

from collections.abc import Collection

from tidemill.core.queries import Queries
from tidemill.model.nodes import NodeRecord
from tidemill.store import ledger
from tidemill.store.database import Database


class EstimatedNodes:
    def __init__(self) -> None:
        self._records: dict[str, NodeRecord] = {}
        self._former_count = 0
        self._read_to = 0  # the store's last node
        self._were_live: list[str] = []

    def read(self, database: Database, queries: Queries) -> Collection[NodeRecord]:
        if queries.former_nodes != self._former_count:
            ended = [node_id for node_id in self._were_live if node_id not in queries.nodes]
            self._read_to, records = ledger.estimated_nodes(database, self._read_to, ended)
            self._were_live, self._former_count = list(queries.nodes), queries.former_nodes
            self._records.update((record.id, record) for record in records)
        return self._records.values()
