"""Decides which of a node's files go through a bucket, and sees them there."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from tidemill.common.attempt_key import AttemptKey
from tidemill.common.outcome import Outcome
from tidemill.common.progress import DOWNLOAD, UPLOAD, Meter
from tidemill.common.s3_address import S3Address
from tidemill.controller.buckets import holdings
from tidemill.controller.buckets.destinations import Destination
from tidemill.controller.buckets.publishing import Publication
from tidemill.controller.buckets.rounds import BucketError, Patience, fill, send_from_home
from tidemill.controller.buckets.storage import Storage
from tidemill.controller.context import Context
from tidemill.controller.threads import in_thread
from tidemill.files.blobs import BlobError
from tidemill.files.manifest import Manifest, read_manifest
from tidemill.links.bucket_transfers import Collected, DownloadFailedError, ObjectSession
from tidemill.model.errors import ForbiddenError, StoreError
from tidemill.model.jobs import JobRecord
from tidemill.model.nodes import NodeRecord
from tidemill.model.reasons import Why
from tidemill.protocol.messages import Ended
from tidemill.protocol.objects import MAX_OBJECTS_AT_ONCE, Location
from tidemill.protocol.progress_reports import reporting
from tidemill.store import objects

log = logging.getLogger(__name__)

# The node is paid for meanwhile. A refusal may be of a policy that is just being changed.
FOR_OUTPUTS = Patience(outage_s=900.0, refusal_s=30.0)
# For what can as well go through the link, and for a job that was cancelled or whose machine is taken away.
BRIEFLY = Patience(outage_s=10.0, refusal_s=1.0)
FETCH_PATIENCE_S = 300.0
_OWN_ENDINGS = (
    *(Outcome.EXITED, Outcome.TIMED_OUT, Outcome.OUT_OF_MEMORY, Outcome.OUT_OF_DISK),
    *(Outcome.SETUP_FAILED, Outcome.ERROR, Outcome.STOPPED, Outcome.GPU_IDLE),
)


class NodeRoute:
    """A BucketRoute."""

    def __init__(self, context: Context, node: NodeRecord, is_outdated: Callable[[], bool]) -> None:
        self._context, self._node, self._is_outdated = context, node, is_outdated
        self._is_rented = context.queries.capabilities_of(node.site).costs_money

    @property
    def _storage(self) -> S3Address | None:
        return holdings.storage_folder(self._context) if self._is_rented else None

    async def deliver(
        self, session: ObjectSession, manifests: Collection[str], on_wait: Callable[[int], None]
    ) -> None:
        context, storage = self._context, self._storage
        marked = objects.in_bucket(context.store.database, manifests)
        if not (storage or marked):
            return
        sizes_by_manifest = await in_thread(
            lambda: {
                name: _sizes(read_manifest(context.blobs, name))
                for name in (manifests if storage else marked)
            }
        )
        sizes = {digest: size for each in sizes_by_manifest.values() for digest, size in each.items()}
        lacking = await session.keep(sizes) & sizes.keys()
        session.close()
        if not lacking:
            return
        session.authorities = await context.buckets.authorities()
        not_in_home = set(await in_thread(lambda: context.blobs.missing(lacking)))
        in_home = {digest: sizes[digest] for digest in lacking - not_in_home}
        if storage and in_home:
            try:
                await self._pass_on(session.key, storage, in_home)
                located = objects.locate(context.store.database, in_home)
                await self._fetch(session, located.values(), BRIEFLY.outage_s, on_wait)
                self._note_health("")
            except (BucketError, BlobError, StoreError) as error:
                self._note_health(str(error))
        located = {}
        for name in marked:
            located |= await holdings.locate(context, not_in_home.intersection(sizes_by_manifest[name]), name)
        try:
            await self._fetch(session, located.values(), FETCH_PATIENCE_S, on_wait)
        except BucketError as error:
            raise DownloadFailedError(str(error)) from None

    async def _pass_on(self, key: AttemptKey, storage: S3Address, sizes: Mapping[str, int]) -> None:
        """From the home to the bucket, once for all the nodes that want the same."""
        context, name = self._context, frozenset(sizes)
        if name not in context.buckets.sendings:
            meter = Meter(DOWNLOAD, "files", sum(sizes.values()))
            context.buckets.sendings[name] = (
                context.spawn(_store_from_home(context, storage, sizes, meter)),
                meter,
            )
            context.buckets.sendings[name][0].add_done_callback(lambda _: context.buckets.sendings.pop(name))
        task, meter = context.buckets.sendings[name]
        with self._reporting(key, meter):
            await asyncio.wait([task])
        if problem := "the controller is stopping" if task.cancelled() else task.result():
            raise BucketError(problem)

    async def _fetch(
        self,
        session: ObjectSession,
        found: Iterable[Location],
        patience_s: float,
        on_wait: Callable[[int], None],
    ) -> None:
        locations, sign = list(found), self._context.buckets.sign
        with self._reporting(session.key, Meter(DOWNLOAD, "files", sum(x.size for x in locations))) as meter:
            for first in range(0, len(locations), MAX_OBJECTS_AT_ONCE):
                batch = locations[first : first + MAX_OBJECTS_AT_ONCE]
                if problem := (await session.fetch(batch, patience_s, sign, meter, on_wait)).problem:
                    raise BucketError(problem)

    def collects(self, key: AttemptKey, ended: Ended | None) -> bool:
        if self._is_outdated():  # an older agent knows no buckets
            return False
        job = self._job_of(key)
        return job is None or self._storage is not None or _publishes(job, ended)

    async def collect(self, session: ObjectSession, manifest: str, ended: Ended | None) -> Collected:
        context, key, storage = self._context, session.key, self._storage
        listing = await in_thread(lambda: read_manifest(context.blobs, manifest))
        sizes, job = _sizes(listing), self._job_of(key)
        if job is None:  # its end is recorded already, and was only repeated
            return Collected(sizes)
        session.authorities = await context.buckets.authorities()
        await session.keep(sizes)
        try:
            with holdings.collecting(context, manifest, sizes):
                if _publishes(job, ended):
                    return await self._publish(session, job, manifest, listing)
                if storage:
                    return await self._store(session, storage, sizes, ended)
        except StoreError as error:
            return Collected(problem=str(error).rstrip("."))
        return Collected()

    async def _publish(
        self, session: ObjectSession, job: JobRecord, digest: str, manifest: Manifest
    ) -> Collected:
        context = self._context
        publication = await in_thread(
            lambda: Publication(context, job.submission, session.key, digest, manifest)
        )
        try:
            context.buckets.check_allowed(publication.folder, job.submission)
            await self._fill(session, publication, "outputs", FOR_OUTPUTS)
            problem = publication.refusal()
        except (BucketError, ForbiddenError) as error:
            problem = str(error).rstrip(".")
        finally:
            publication.release()
        note = "; ".join(publication.notes())
        return Collected(publication.stored, note, problem and _not_confirmed(publication.folder, problem))

    async def _store(
        self, session: ObjectSession, folder: S3Address, sizes: Mapping[str, int], ended: Ended | None
    ) -> Collected:
        storage = Storage(self._context, folder, sizes, self._context.buckets.grace_s)
        is_result = ended is not None and _has_succeeded(ended)
        try:
            await self._fill(
                session, storage, "outputs" if ended else "checkpoint", FOR_OUTPUTS if is_result else BRIEFLY
            )
        except BucketError as error:
            self._note_health(str(error))
            return Collected(storage.stored, problem=_not_confirmed(folder, str(error)) if is_result else "")
        self._note_health("")
        return Collected(storage.stored)

    async def _fill(
        self, session: ObjectSession, destination: Destination, what: str, usual: Patience
    ) -> None:
        context, key = self._context, session.key

        def patience() -> Patience:
            job, node = self._job_of(key), context.queries.nodes.get(self._node.id)
            is_leaving = node is None or (node.reason is not None and node.reason.has(Why.SPOT_NOTICE))
            return BRIEFLY if job is None or job.cancelling or is_leaving else usual

        def on_problem(problem: str) -> None:
            context.transfers.note_problem(key, what, problem)
            if problem:
                session.close()

        try:
            with self._reporting(key, Meter(UPLOAD, what, destination.total_bytes)) as meter:
                send = functools.partial(session.send, sign=context.buckets.sign, meter=meter)
                await fill(destination, send, meter, patience, on_problem)
        except BucketError:
            context.spawn(destination.abort_uploads())
            raise
        finally:
            on_problem("")
        await destination.abort_uploads()

    def _job_of(self, key: AttemptKey) -> JobRecord | None:
        """None unless the rank runs on this node: a node speaks only for its own."""
        slot = self._context.queries.running_slot(key)
        return self._context.queries.jobs[key.job_id] if slot and slot.node_id == self._node.id else None

    @contextlib.contextmanager
    def _reporting(self, key: AttemptKey, meter: Meter) -> Iterator[Meter]:
        with reporting(key, meter, functools.partial(self._context.transfers.note, self._node.id)):
            yield meter

    def _note_health(self, problem: str) -> None:
        problems = self._context.problems
        if not problem:
            problems.pop("storage", None)
            return
        warning = f"Files go through the controller, since the storage failed: {problem}."
        if "storage" not in problems:
            log.warning("%s", warning)
        problems["storage"] = f"{warning} `tidemill doctor` checks it."


async def _store_from_home(
    context: Context, folder: S3Address, sizes: Mapping[str, int], meter: Meter
) -> str:
    """Returns the problem, if there is one."""
    storage = Storage(context, folder, sizes, context.buckets.grace_s)
    try:
        with context.buckets.using(sizes):
            await fill(
                storage, lambda planned: send_from_home(context, planned, meter), meter, lambda: BRIEFLY
            )
    except (BucketError, BlobError) as error:
        return str(error)
    return ""


def _sizes(manifest: Manifest) -> dict[str, int]:
    return {entry.digest: entry.size for entry in manifest.entries if entry.digest}


def _has_succeeded(ended: Ended) -> bool:
    return ended.outcome == Outcome.EXITED and ended.exit_code == 0


def _publishes(job: JobRecord, ended: Ended | None) -> bool:
    """Not for a job that will run again: whoever reads the bucket would take its files for a result."""
    if ended is None or not job.spec.output_to:
        return False
    is_last = ended.outcome in _OWN_ENDINGS and job.failures >= job.spec.retries and not _lost_a_rank(job)
    if ended.outcome == Outcome.STOPPED:  # or else by a move, or by the home that a backup has replaced
        is_last &= any(slot.stop_asked for slot in job.slots if slot.key == ended.key)
    if job.move and job.move.is_stopping:  # it goes on later, unless it had already ended by itself
        is_last &= job.spec.nodes == 1
    return _has_succeeded(ended) or is_last or job.cancelling or ended.outcome == Outcome.UNFUNDED


def _lost_a_rank(job: JobRecord) -> bool:
    """Its other ranks are then stopped, and all run again. An elastic job only replaces a worker."""
    return any(
        slot.ending.outcome not in (*_OWN_ENDINGS, Outcome.UNFUNDED)
        or (slot.ending.outcome is Outcome.STOPPED and not slot.stop_asked)
        for slot in job.slots[: 1 if job.spec.max_nodes else None]
        if slot.ending
    )


def _not_confirmed(folder: S3Address, problem: str) -> str:
    return f"not all of its outputs reached {folder}: {problem}"
