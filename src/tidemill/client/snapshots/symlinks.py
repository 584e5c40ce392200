"""Gives a snapshot's symlinks targets that mean the same in a job's copy, which lies somewhere else."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path
from typing import NamedTuple


class Symlink(NamedTuple):
    target: str  # as the job gets it
    inside: str = ""  # the path in the workdir that it leads to, if something is there
    outside: str = ""  # likewise, an absolute path beyond the workdir


def read_link(workdir: Path, path: str) -> Symlink:
    """A link into the workdir becomes relative, and one out of it absolute. Others stay as they are."""
    link = workdir / path
    target = os.readlink(link)
    above, name = os.path.split(os.path.join(link.parent, target).rstrip("/"))
    # One step only: if the place is a link too, that one is handled separately.
    place = Path(os.path.normpath(os.path.join(os.path.realpath(above or "/"), name)))
    spelled = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    stays_within = spelled.partition("/")[0] not in ("", "..")
    exists = os.path.exists(link)
    if place.is_relative_to(workdir):
        inside = place.relative_to(workdir).as_posix() if exists and place != workdir else ""
        return Symlink(target if stays_within else os.path.relpath(place, link.parent), inside)
    if not exists or stays_within:  # broken here too, or it leaves through another link
        return Symlink(target)
    absolute = target if os.path.isabs(target) else str(place)
    return Symlink(absolute, outside=absolute)
