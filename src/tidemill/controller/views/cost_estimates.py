"""Which of the figures that people see are still estimates."""

from __future__ import annotations

from tidemill.core.money import billing, estimates
from tidemill.core.state import State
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

    def range_of(self, state: State, usd: float, since: float = 0.0) -> RangeView | None:
        """For a sum of all that was spent from `since` on. None if it is settled."""
        self._refresh(state)
        margin = estimates.margin(state, self._gone.values(), since)
        return RangeView(max(0.0, usd - margin.less_usd), usd + margin.more_usd) if margin else None

    def job_ids(self, state: State) -> set[str]:
        self._refresh(state)
        found = set(self._gone_jobs)
        for node in state.nodes.values():
            found.update(node.estimated_jobs)
            if node.shared_to is not None:
                found.update(slot.job_id for slot in billing.paying_slots(node))
        return found

    def periods(self, state: State) -> list[tuple[float, float]]:
        self._refresh(state)
        nodes = (*state.nodes.values(), *self._gone.values())
        return [period for node in nodes for period in estimates.periods(state, node)]

    def _refresh(self, state: State) -> None:
        if (gone_count := state.nodes_ever - len(state.nodes)) == self._gone_count:
            return
        ended = [node_id for node_id in self._were_live if node_id not in state.nodes]
        self._read_to, records = ledger.estimated_nodes(self._database, self._read_to, ended)
        self._were_live, self._gone_count = list(state.nodes), gone_count
        for record in records:
            self._gone[record.id] = record
            self._gone_jobs.update(record.estimated_jobs)
