"""`--output-to`: gives each output a key under the user's prefix, and replaces nobody else's object."""

from __future__ import annotations

import asyncio
import hashlib
import mimetypes
import os
from collections import Counter
from typing import TYPE_CHECKING

from tidemill.aws.s3_errors import MISSING_CODES, S3Error
from tidemill.aws.s3_listing import existing_objects
from tidemill.common.attempt_key import AttemptKey
from tidemill.common.formatting import counted
from tidemill.common.s3_address import MAX_KEY_BYTES, S3Address, is_storage_key, key_problem, output_prefix
from tidemill.controller.buckets.destinations import Destination
from tidemill.controller.buckets.multipart import Target
from tidemill.controller.context import Context
from tidemill.controller.jobs.outputs import folder_of
from tidemill.files.extract import MAX_NAMES_TRIED, tagged_name
from tidemill.files.manifest import FILE, SYMLINK, Manifest
from tidemill.model.jobs import Submission, split_id
from tidemill.protocol.objects import Location
from tidemill.store import objects

if TYPE_CHECKING:
    from tidemill.aws.s3 import S3

MAX_HEADS_AT_ONCE = 8
# With room for the tag that a name gets if it is taken.
MAX_OUTPUT_KEY_BYTES = MAX_KEY_BYTES - len(".job-1000000000-1000")


class Publication(Destination):
    """One rank's outputs. Its names are their paths."""

    def __init__(
        self, context: Context, submission: Submission, key: AttemptKey, digest: str, manifest: Manifest
    ) -> None:
        prefix = output_prefix(submission.spec.output_to, submission.id)
        self.folder = prefix.child(folder_of(submission, split_id(key.job_id)[1] or 0, key.rank)).folder()
        self._manifest, self._digest, self._tag = manifest, digest, f"job-{submission.id}"
        self._names_tried: Counter[str] = Counter()
        self._claimed: set[str] = set()
        self._refused: dict[str, str] = {}  # by path: why it can have no key
        rank = repr((context.identity.home_id, key.job_id, submission.submitted_at, key.rank))
        pending = {}
        for entry in manifest.entries:
            address = self.folder.child(entry.path)
            if entry.kind == FILE and (problem := _problem_with(address.key)):
                self._refused[entry.path] = problem
            elif entry.kind == FILE:
                owner = hashlib.sha256(f"{rank}{entry.path}".encode()).hexdigest()[:32]
                pending[entry.path] = Target(
                    entry.digest, address, entry.size, owner, _content_type(entry.path)
                )
        super().__init__(context, pending)

    def notes(self) -> list[str]:
        """Where the bucket differs from what the job wrote."""
        notes = []
        if renamed := [path for path in self._names_tried if path not in self.pending]:
            others = f", and {counted(len(renamed) - 1, 'other output')} likewise" if renamed[1:] else ""
            notes.append(
                f"{self.folder.child(renamed[0])} was there already, "
                f"so the output is {self._path_tried(renamed[0])}{others}"
            )
        if links := [entry.path for entry in self._manifest.entries if entry.kind == SYMLINK]:
            notes.append(
                f"a bucket holds no symlinks, so only `tidemill fetch` brings {links[0]!r:.200}"
                + (f" and {len(links) - 1} more" if links[1:] else "")
            )
        return notes

    def refusal(self) -> str:
        """Why some outputs can have no key, if that is so."""
        for path, problem in self._refused.items():
            others = f", as for {len(self._refused) - 1} more" if len(self._refused) > 1 else ""
            return f"the key for {path!r:.200} {problem}{others}"
        return ""

    def release(self) -> None:
        for url in self._claimed:
            self._context.buckets.claims.pop(url, None)
        self._claimed.clear()

    async def _look(self, names: list[str]) -> None:
        buckets, heads = self._context.buckets, asyncio.Semaphore(MAX_HEADS_AT_ONCE)

        async def whose(target: Target) -> tuple[str, Location] | None:
            async with heads:
                return await buckets.call(_owner_and_location, target.address)

        while names:
            targets = {path: self._claim(path) for path in names}
            keys = [target.address.key for target in targets.values()]
            listed = await buckets.call(existing_objects, self.folder.bucket, keys)
            present = [
                p for p, t in targets.items() if t.address.key in listed or str(t.address) in self._taken
            ]
            found = await asyncio.gather(*(whose(targets[path]) for path in present))
            stored, names = {}, []
            for path, (owner, location) in ((p, f) for p, f in zip(present, found, strict=True) if f):
                target = targets[path]
                if owner != target.owner:
                    self._try_next_name(path)
                    names.append(path)
                elif (location.digest, location.size) == (target.digest, target.size):
                    stored[path] = location
                else:  # an earlier attempt of this job wrote it
                    self.pending[path] = target._replace(may_replace=True)
            self._settle(stored)

    def _claim(self, path: str) -> Target:
        """Not every store can refuse to replace an object, so jobs that end together must not race."""
        claims = self._context.buckets.claims
        self.pending[path] = self.pending[path]._replace(may_replace=False)
        while (
            claims.setdefault(url := str((target := self.pending[path]).address), target.owner)
            != target.owner
        ):
            self._try_next_name(path)
        self._claimed.add(url)
        return target

    def _try_next_name(self, path: str) -> None:
        while self._names_tried[path] < MAX_NAMES_TRIED:
            self._names_tried[path] += 1
            if (beside := self._path_tried(path)) not in self._manifest.by_path:
                self.pending[path] = self.pending[path]._replace(address=self.folder.child(beside))
                return
        raise S3Error(f"There is no free name for {self.folder.child(path)}.", "NoFreeName")

    def _path_tried(self, path: str) -> str:
        folder, slash, name = path.rpartition("/")
        return folder + slash + tagged_name(name, self._tag, self._names_tried[path])

    def _record(self, locations: list[Location]) -> None:
        objects.add(self._context.store.database, locations, self._digest)


def _problem_with(key: str) -> str:
    if len(os.fsencode(key)) > MAX_OUTPUT_KEY_BYTES:
        return f"is longer than {MAX_OUTPUT_KEY_BYTES:,} bytes"
    return "is a name that `storage` uses" if is_storage_key(key) else key_problem(key)


def _content_type(path: str) -> str:
    """So that a browser shows a report or a plot. A compressed file has none."""
    kind, compression = mimetypes.guess_type(f"/{path}")
    return kind if kind and not compression else ""


def _owner_and_location(s3: S3, address: S3Address) -> tuple[str, Location] | None:
    try:
        reply = s3.call("HeadObject", address.bucket, Key=address.key)
    except S3Error as error:
        if error.code in MISSING_CODES:
            return None
        if error.status == 403:  # such as one that is encrypted with another's key
            return "", Location("", str(address), 0)
        raise
    metadata = {name.lower(): value for name, value in reply.get("Metadata", {}).items()}
    version = reply.get("VersionId", "null")
    location = Location(
        metadata.get("sha256", ""),
        str(address),
        reply["ContentLength"],
        reply["ETag"],
        "" if version == "null" else version,
    )
    return metadata.get("tidemill-output", ""), location
