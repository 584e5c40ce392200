"""Deletes a checkpoint's files from the home soon after newer ones have replaced it."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import defaultdict

from tidemill.controller.context import Context, RecordedCheckpoint
from tidemill.controller.home.pruning import digests_in_use, manifests_in_use
from tidemill.controller.threads import in_thread
from tidemill.files.blobs import BlobStore
from tidemill.model.errors import StoreError

log = logging.getLogger(__name__)

# Of a running job. The one before the last stays, since a `fetch --checkpoint` may be reading it.
KEPT_WHILE_RUNNING = 2
# Finding what is in use reads every manifest in the home, so it gets at most this share of the time.
MAX_SHARE_OF_TIME = 0.05


class CheckpointPruning:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._not_before = 0.0

    def tick(self) -> None:
        context = self._context
        if context.recorded_checkpoints and time.monotonic() >= self._not_before and not context.prunings:
            superseded, kept = self._take_superseded()
            if superseded:
                context.spawn(self._delete(superseded, kept))

    def _take_superseded(self) -> tuple[list[RecordedCheckpoint], set[str]]:
        context = self._context
        by_rank = defaultdict(list)
        for each in context.recorded_checkpoints:
            by_rank[each.key.job_id, each.key.rank].append(each)
        is_short = bool(context.queries.disk_waits())
        superseded, context.recorded_checkpoints = [], []
        for (job_id, _), history in by_rank.items():
            is_live = job_id in context.queries.jobs
            count = KEPT_WHILE_RUNNING if is_live and not is_short else 1
            superseded += history[:-count]
            context.recorded_checkpoints += history[-count:] if is_live else []
        return superseded, {each.manifest for each in context.recorded_checkpoints}

    async def _delete(self, superseded: list[RecordedCheckpoint], kept: set[str]) -> None:
        context, began = self._context, time.monotonic()
        try:
            manifests = manifests_in_use(context.store.database) | kept
            with context.pruning():
                await in_thread(lambda: _delete_unused(context.blobs, superseded, manifests))
        except (StoreError, OSError) as error:
            log.warning("Cannot delete old checkpoints: %s", error)
        self._not_before = began + (time.monotonic() - began) / MAX_SHARE_OF_TIME


def _delete_unused(blobs: BlobStore, superseded: list[RecordedCheckpoint], manifests: set[str]) -> None:
    """A blob that was asked for after its checkpoint was recorded is part of some other transfer."""
    keep = digests_in_use(blobs, manifests)
    recorded_at = {
        digest: each.at for each in superseded for digest in digests_in_use(blobs, {each.manifest}) - keep
    }
    for digest, at in recorded_at.items():
        with contextlib.suppress(FileNotFoundError):
            if blobs.path(digest).stat().st_mtime <= at:
                blobs.path(digest).unlink()
