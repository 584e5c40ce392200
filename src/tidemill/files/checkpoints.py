"""A saved checkpoint is one manifest, so that its parts are always of the same moment.

The content of $TIDEMILL_CHECKPOINT lies at its top, and the --checkpoint paths below one reserved folder.
"""

from __future__ import annotations

from typing import NamedTuple

from tidemill.files.manifest import Manifest

_RESERVED = ".tidemill-paths-of-rank-"


class CheckpointParts(NamedTuple):
    folder: Manifest  # $TIDEMILL_CHECKPOINT
    paths: Manifest  # a layer for the working copy; it first deletes whatever is at each path
    prefix: str  # where the paths lay; empty if there are none


def paths_prefix(rank: int) -> str:
    return f"{_RESERVED}{rank}/"


def split_checkpoint(manifest: Manifest) -> CheckpointParts:
    prefix = next((path.partition("/")[0] + "/" for path in manifest.deleted), "")
    if not prefix:
        return CheckpointParts(manifest, Manifest(), "")
    paths = Manifest(
        (e._replace(path=e.path.removeprefix(prefix)) for e in manifest.entries if e.path.startswith(prefix)),
        deleted={path.removeprefix(prefix): content for path, content in manifest.deleted.items()},
    )
    return CheckpointParts(
        Manifest(e for e in manifest.entries if not e.path.startswith(prefix)), paths, prefix
    )
