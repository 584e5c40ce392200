"""Which of the figures that people see are still estimates."""

from __future__ import annotations

from tidemill.core.queries import Queries
from tidemill.model.nodes import NodeRecord
from tidemill.schema.views import RangeView
from tidemill.store import ledger
from tidemill.store.database import Database


class CostEstimates:
    """Remembers the former nodes whose cost is an estimate, so that each is read from the store once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._gone: dict[str, NodeRecord] = {}
        self._gone_jobs: set[str] = set()
        self._gone_count = 0
        self._read_to = 0  # the store's last node
        self._were_live: list[str] = []

    def range_of(self, queries: Queries, usd: float, since: float = 0.0) -> RangeView | None:
        """For a sum of all that was spent from `since` on. None if it is settled."""
        self._refresh(queries)
        margin = queries.cost_margin(self._gone.values(), since)
        return RangeView(max(0.0, usd - margin.less_usd), usd + margin.more_usd) if margin else None

    def job_ids(self, queries: Queries) -> set[str]:
        self._refresh(queries)
        return self._gone_jobs | queries.estimated_job_ids()

    def periods(self, queries: Queries) -> list[tuple[float, float]]:
        self._refresh(queries)
        return queries.estimated_periods(self._gone.values())

    def _refresh(self, queries: Queries) -> None:
        if (gone_count := queries.former_nodes) == self._gone_count:
            return
        ended = [node_id for node_id in self._were_live if node_id not in queries.nodes]
        self._read_to, records = ledger.estimated_nodes(self._database, self._read_to, ended)
        self._were_live, self._gone_count = list(queries.nodes), gone_count
        for record in records:
            self._gone[record.id] = record
            self._gone_jobs.update(record.estimated_jobs)
