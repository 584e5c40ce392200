"""A job's machines, as the controller holds them: finding them, stopping them and giving them back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from tidemill.client.client import Client
from tidemill.client.following import LIVE_STATES
from tidemill.client.sessions import Session
from tidemill.cluster.errors import ClusterError
from tidemill.cluster.pools import host_pools, shared_pools
from tidemill.cluster.progress import report
from tidemill.cluster.settings import LEAST_NEED
from tidemill.common.waiting import Backoff, polls
from tidemill.model.errors import NotFoundError, TidemillError, UnavailableError
from tidemill.model.reasons import Reason, Why
from tidemill.protocol.sessions import EraseTask
from tidemill.protocol.wire import Done
from tidemill.schema.views import HoldView, JobView, NodeView

END_TIMEOUT_S = 600.0  # for machines to stop or go
ERASE_TIMEOUT_S = 10.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.02, 1.0


def hold_name(user: str, job_name: str) -> str:
    return f"{user}/{job_name}"


class HeldMachines:
    def __init__(self, client: Client, user: str, job_name: str) -> None:
        self.client, self.user, self.job_name = client, user, job_name
        self.name = hold_name(user, job_name)
        self._ending_nodes: set[str] = set()  # nodes that were told to stop or go

    def view(self) -> HoldView | None:
        try:
            return self.client.hold(self.name)
        except NotFoundError:
            return None

    def cloud_nodes(self, view: HoldView | None) -> list[NodeView]:
        nodes = [task.node for task in view.tasks if task.node] if view else []
        shared = shared_pools(self.client) if nodes else set()
        return [node for node in nodes if node.pool not in shared]

    def stop(self) -> None:
        if view := self.view():
            self._ending_nodes |= {node.id for node in self.cloud_nodes(view)}
            self.client.cancel(view.job.id)

    def release(self) -> None:
        if view := self.view():
            self._ending_nodes |= {node.id for node in self.cloud_nodes(view)}
            try:
                # With no code, as from 0.1.0, the folders are erased again, which does no harm.
                if view.pool in shared_pools(self.client) and not has_reason(view.job, Why.RELEASED):
                    self._erase_folders(view)
            except TidemillError as error:
                report(self.job_name, f"its folders are not removed: {error}")
            finally:
                self.client.release_hold(self.name)

    def _erase_folders(self, view: HoldView) -> None:
        """Only an agent can, so a hold that is not running is started for a moment."""
        machines = len(view.tasks) if view.pool in host_pools(self.client) else 1
        if not is_live(view):
            bounds = {"idle_expiry": ERASE_TIMEOUT_S, "queue_timeout": ERASE_TIMEOUT_S}
            names = {"hold": self.name, "name": self.job_name, "pool": view.pool, "nodes": machines}
            self.client.submit_many([{**names, **LEAST_NEED, **bounds}])
        elif view.job.state == "queued":
            return
        erased: set[int] = set()
        for _ in polling(ERASE_TIMEOUT_S):
            view = self.client.hold(self.name)
            for rank in [task.rank for task in view.tasks if task.running and task.rank not in erased][
                :machines
            ]:
                with (
                    suppress(UnavailableError),
                    Session(self.client.connection, view.job.id, rank) as session,
                ):
                    session.ask(EraseTask(), Done)
                    erased.add(rank)
            if len(erased) == machines:
                return
        raise ClusterError(view.job.reason or "a task did not answer")

    def wait_until_ended(self, *, may_be_stopped: bool) -> None:
        """Waits until the provider has confirmed a stop or a release."""
        late: list[str] = []
        for _ in polling():
            view = self.view()
            late = [
                f"{node.id} is {node.state}"
                for node in (self.client.nodes() if self._ending_nodes else ())
                if node.id in self._ending_nodes
                and not (may_be_stopped and (node.state == "stopped" or not node.held_by))
            ]
            if view and is_live(view):
                late.append(f"job {view.job.id} is {view.job.state}")
            if not late:
                self._ending_nodes.clear()
                return
        raise ClusterError(
            f"{self.job_name} has not ended after {END_TIMEOUT_S:g} s: {', '.join(late)}. "
            "The controller keeps trying; see `tidemill nodes`."
        )


def is_live(view: HoldView | None) -> bool:
    return view is not None and view.job.state in LIVE_STATES


def has_reason(job: JobView, *wanted: Why) -> bool:
    return Reason(job.reason_code or "", job.reason_fields or {}).has(*wanted)


def polling(timeout_s: float = END_TIMEOUT_S) -> Iterator[None]:
    return polls(timeout_s, Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S, growth=1.3))
