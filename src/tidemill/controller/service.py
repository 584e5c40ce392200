"""All that can be asked of a controller. Call it on the controller's event loop.

Every method raises the errors of `tidemill.model.errors`. A `ref` is a job's id, an array's id, or a name.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

from tidemill.config.loader import register_pool
from tidemill.controller.agents.environments import pool_environments
from tidemill.controller.config_watch import ConfigWatch
from tidemill.controller.home import home_disk
from tidemill.controller.jobs import large_arrays, log_reader
from tidemill.controller.jobs.outputs import outputs_of
from tidemill.controller.jobs.submissions import SubmissionHandler
from tidemill.controller.stepper import Stepper
from tidemill.controller.views import fleet_views
from tidemill.controller.views.job_views import JobViews, is_array, iso, resolve
from tidemill.core import events
from tidemill.links.interface import Stream
from tidemill.model.errors import ConflictError, ForbiddenError, InputError, NotFoundError, UnavailableError
from tidemill.model.jobs import AttemptKey, Submission
from tidemill.model.nodes import NodeRecord
from tidemill.model.reasons import Why
from tidemill.model.spec import Caller, JobRequest, JobSpec
from tidemill.schema import views
from tidemill.schema.environments import PoolEnvironments
from tidemill.store.history import Search
from tidemill.store.store import Store

# Reasons and an array's counts change with no signal, or with too many.
_LOOK_AGAIN_S = 0.5
_LEDGER_FRESH_S = 10.0  # for charts, which ask often
MAX_COST_REPORT_WAIT_S = 10.0  # from the start or the waking, so that only the first questions wait
_COST_REPORT_POLL_S = 0.05


class Service:
    def __init__(
        self, stepper: Stepper, watch: ConfigWatch, down: Callable[[], Awaitable[views.DownReport]]
    ) -> None:
        self._stepper, self._context, self._watch, self._down = stepper, stepper.context, watch, down
        self._submissions = SubmissionHandler(stepper)
        self._ledger_closed_at = float("-inf")
        self.blobs, self.space = stepper.context.blobs, stepper.context.space

    async def submit(
        self,
        caller: Caller,
        requests: Sequence[JobRequest],
        idempotency_key: str,
        inherited: Mapping[str, str] | None = None,
    ) -> views.Receipt:
        """Accepts all or none, and returns once they are durable. `after` may name other entries."""
        self._watch.check()
        return await self._submissions.submit(caller, requests, idempotency_key, inherited)

    async def place(self, caller: Caller, request: JobRequest) -> views.PlacementView:
        """A dry run: refuses what `submit` would."""
        self._watch.check()
        return await self._submissions.place(caller, request)

    def pool_environments(self, caller: Caller, spec: JobSpec) -> PoolEnvironments:
        self._watch.check()
        self._stepper.flush()
        return pool_environments(self._context, caller, spec)

    async def cancel(self, caller: Caller, refs: Sequence[str]) -> list[str]:
        """Returns the ids that were still live."""
        live = [job_id for job_id in self._own_ids(caller, refs) if self._is_live(job_id)]
        await large_arrays.cancel(self._stepper, live, Why.CANCELLED(user=caller.user))
        return live

    async def retry(self, caller: Caller, refs: Sequence[str]) -> list[str]:
        """Returns the ids of the jobs that were queued again."""
        self._watch.check()
        return await self._submissions.retry(self._own_ids(caller, refs))

    def job(self, ref: str) -> views.JobView:
        return JobViews(self._context).one(*resolve(self._context, ref))

    def jobs(
        self,
        *,
        cursor: str | None = None,
        limit: int = 100,
        state: str | None = None,
        user: str | None = None,
        name: str | None = None,
        array_id: str | None = None,
        fold: bool = False,
        newest_first: bool = False,
    ) -> views.JobPage:
        """`fold` gives an array one row instead of one for each member. `name` matches a part."""
        number = resolve(self._context, array_id)[0].number if array_id else None
        return JobViews(self._context).page(
            Search(state, user, name, number, fold, newest_first), cursor, limit
        )

    async def wait(self, ref: str, timeout_s: float, *, until_change: bool = False) -> views.JobView:
        """Returns when it has ended, or at the timeout; with `until_change`, also when it has moved on."""
        submission, job_id = resolve(self._context, ref)
        deadline = time.monotonic() + timeout_s
        before = self._progress(submission, job_id) if until_change else None
        while self._is_live(job_id) and (left_s := deadline - time.monotonic()) > 0:
            await self._context.job_changes.wait(
                job_id, min(left_s, _LOOK_AGAIN_S) if until_change else left_s
            )
            if until_change and self._is_live(job_id) and self._progress(submission, job_id) != before:
                break
        return JobViews(self._context).one(submission, job_id)

    def log(
        self,
        ref: str,
        stream: str,
        *,
        attempt: int | None = None,
        rank: int = 0,
        offset: int = 0,
        follow: bool = False,
    ) -> AsyncIterator[bytes]:
        """One attempt's "stdout" or "stderr": by default the latest. Following ends with that rank."""
        if stream not in log_reader.STREAMS:
            raise InputError(f"There is no stream {stream!r:.50}. Use stdout or stderr.")
        key = log_reader.find_attempt(self._context, ref, attempt, rank, may_come=follow)
        return log_reader.read(self._context, key, stream, offset, follow)

    def outputs(
        self, ref: str, find: Callable[[Store, str], list[views.OutputView]] = outputs_of
    ) -> list[views.OutputView]:
        submission, job_id = resolve(self._context, ref)
        if self._context.store.history.is_pruned(submission.number):
            raise NotFoundError(
                f"The files of job {job_id} are past the config's retention, and were deleted."
            )
        return find(self._context.store, job_id)

    def trace(self) -> list[views.TraceRow]:
        return JobViews(self._context).trace()

    def timeline(self, since_s: float, limit: int = 2000) -> list[views.SpanView]:
        return JobViews(self._context).timeline(since_s, limit)

    def nodes(self) -> list[views.NodeView]:
        queries = self._context.queries
        return [fleet_views.node_view(queries, node) for node in queries.nodes.values()]

    def status(self) -> views.StatusView:
        self._watch.check()
        self._stepper.tick()
        home_disk.watch(self._context)
        return fleet_views.status(self._context, self._stepper.ended_counts)

    async def catch_up(self) -> None:
        """After a start or a sleep, a question about money waits a moment for news of the fleet."""
        self._stepper.tick()  # it may have slept
        for _ in range(round(MAX_COST_REPORT_WAIT_S / _COST_REPORT_POLL_S)):
            queries = self._context.queries
            if time.time() > queries.woke_at + MAX_COST_REPORT_WAIT_S or not queries.expects_cost_reports:
                return
            await asyncio.sleep(_COST_REPORT_POLL_S)

    def cost(self, by: str = "job") -> views.CostView:
        self._close_ledger(0.0)
        return fleet_views.cost(self._context, by)

    def spend(self, since_s: float) -> list[views.SpendView]:
        """By hour, over the last `since_s` seconds."""
        self._close_ledger(_LEDGER_FRESH_S)
        return fleet_views.spend(self._context, since_s)

    def events(self, limit: int = 100) -> list[views.EventView]:
        return [views.EventView(iso(note.at), *note[1:]) for note in self._context.store.history.notes(limit)]

    def register_pool(self, caller: Caller, name: str, settings: Mapping[str, Any]) -> None:
        """Adds or replaces a pool that is in no queue, and is reached by a job's `pool`."""
        register_pool(self._context.home, name, settings, trusted=caller.admin)
        self._watch.check()

    def hold(self, name: str) -> views.HoldView:
        queries, submission = self._context.queries, self._newest_hold(name)
        job = queries.jobs.get(submission.id)
        live = {slot.rank: slot for slot in job.slots if not slot.ending} if job else {}
        tasks = []
        for rank in range(submission.spec.nodes):
            node = queries.nodes[live[rank].node_id] if rank in live else queries.held_nodes(name).get(rank)
            running = rank in live and bool(live[rank].attempt) and not live[rank].stop_asked
            view = fleet_views.node_view(queries, node) if node else None
            tasks.append(views.HoldTaskView(rank, running, view, self._ssh_user(node)))
        pool = next((task.node.pool for task in tasks if task.node), submission.spec.pool)
        return views.HoldView(name, self.job(submission.id), pool, submission.spec.instance_type, tasks)

    def revive_hold(self, caller: Caller, name: str) -> None:
        _require_owner(caller, self._newest_hold(name))
        self._stepper.apply([events.HoldRevived(name)])

    def release_hold(self, caller: Caller, name: str) -> None:
        _require_owner(caller, self._newest_hold(name))
        self._stepper.apply([events.HoldReleased(name)])

    async def open_session(self, caller: Caller, target: str, rank: int = 0) -> Stream:
        """A byte stream to the agent of a node, or of a running job's rank."""
        node, key = self._session_place(caller, target, rank)
        pool = self._context.queries.policy.pools.get(node.pool)
        if self._is_controller_host(node) and caller.remote and not (pool and pool.allow_remote):
            raise ForbiddenError(f"{node.id} is the server itself, and its pool has no `allow_remote: true`.")
        if not (status := self._context.queries.node_status(node.id)).is_linked:
            raise UnavailableError(f"{node.id} is {status.condition}. Try again when it is ready.")
        return await self._stepper.links.open_session(node.id, key)

    async def down(self) -> views.DownReport:
        """Then the controller exits."""
        return await self._down()

    def _is_live(self, job_id: str) -> bool:
        return self._context.queries.is_live(job_id)

    def _progress(self, submission: Submission, job_id: str) -> tuple[object, ...]:
        view = JobViews(self._context).one(submission, job_id)
        return view.state, view.reason, view.attempts, view.members, len(view.nodes)

    def _own_ids(self, caller: Caller, refs: Sequence[str]) -> list[str]:
        found = [resolve(self._context, ref, caller.user) for ref in refs]
        for submission, _ in found:
            _require_owner(caller, submission)
        return list(dict.fromkeys(job_id for _, job_id in found))

    def _close_ledger(self, unless_within_s: float) -> None:
        if time.monotonic() - self._ledger_closed_at >= unless_within_s:
            self._ledger_closed_at = time.monotonic()
            with contextlib.suppress(UnavailableError):  # the figures are then as of the last commit
                self._stepper.apply([events.CostAsked()])

    def _newest_hold(self, name: str) -> Submission:
        history = self._context.store.history
        if (number := history.newest_hold(name)) is None:
            raise NotFoundError(f"There is no hold {name!r:.200}.")
        return history.submission(number)

    def _is_controller_host(self, node: NodeRecord) -> bool:
        return self._context.queries.capabilities_of(node.site).is_controller_host

    def _ssh_user(self, node: NodeRecord | None) -> str | None:
        if node is None or self._is_controller_host(node) or not node.instance_id:
            return None
        return self._context.store.node_settings(node.launch_id).get("ssh_user")

    def _session_place(self, caller: Caller, target: str, rank: int) -> tuple[NodeRecord, AttemptKey | None]:
        queries = self._context.queries
        if node := next(
            (n for n in queries.nodes.values() if target and target in (n.id, n.instance_id)), None
        ):
            if not caller.admin:
                raise ForbiddenError(
                    "Only an admin may enter a node by its name. Name one of your jobs instead."
                )
            return node, None
        try:
            submission, job_id = resolve(self._context, target, caller.user)
        except NotFoundError:
            raise NotFoundError(
                f"There is no node or job {target!r:.200}. See `tidemill nodes` and `jobs`."
            ) from None
        _require_owner(caller, submission)
        if is_array(submission, job_id):
            raise InputError(f"Job {job_id} is an array. Name a member, such as {job_id}.0.")
        job = queries.jobs.get(job_id)
        for slot in job.slots if job else ():
            if slot.rank == rank and slot.is_running:
                return queries.nodes[slot.node_id], slot.key
        which = f"Rank {rank} of job" if rank else "Job"
        raise ConflictError(f"{which} {job_id} is not running. `tidemill show {job_id}` says why.")


def _require_owner(caller: Caller, submission: Submission) -> None:
    if not caller.admin and submission.user != caller.user:
        raise ForbiddenError(
            f"Job {submission.id} is {submission.user}'s. Only they or an admin may do that."
        )
