"""The home's own folder under `storage`, in which each object is named by its digest."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace

from tidemill.aws.s3_listing import existing_objects
from tidemill.common.s3_address import S3Address
from tidemill.controller.buckets.destinations import Destination
from tidemill.controller.buckets.multipart import Target
from tidemill.controller.context import Context
from tidemill.protocol.objects import Location
from tidemill.store import objects


class Storage(Destination):
    """Its names are digests. The objects are kept for `keep_for_s`, even if no manifest names them."""

    def __init__(
        self, context: Context, folder: S3Address, sizes: Mapping[str, int], keep_for_s: float
    ) -> None:
        super().__init__(
            context, {name: Target(name, folder.child(name), sizes[name]) for name in sorted(sizes)}
        )
        self._folder, self._keep_for_s = folder, keep_for_s

    async def _look(self, names: list[str]) -> None:
        """Asks the bucket and not the rows, since its owner or a rule may have deleted an object."""
        targets = {self.pending[name].address.key: self.pending[name] for name in names}
        await self._context.buckets.wait_for_deletions()
        found = await self._context.buckets.call(existing_objects, self._folder.bucket, targets)
        present = {}
        for key, target in targets.items():
            if found.get(key) == target.size:
                present[target.digest] = Location(target.digest, str(target.address), target.size)
            elif key in found:
                self.pending[target.digest] = target._replace(may_replace=True)
        self._settle(present)

    def _record(self, locations: list[Location]) -> None:
        rows = (replace(each, etag="") for each in locations)
        objects.add(self._context.store.database, rows, keep_until=time.time() + self._keep_for_s)
