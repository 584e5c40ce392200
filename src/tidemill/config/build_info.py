"""Which Tidemill this is. The version alone cannot say: it stays the same between releases."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from tidemill.version import __version__

HEADER = "Tidemill-Build"
_PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_SUFFIXES = (".py", ".sh", ".txt", ".js", ".css", ".html")
_HEADER_VALUE = re.compile(r"([0-9][\w.+]{0,40}) ([0-9a-f]{8}) ([0-9a-f]{8}) ([0-9]{1,20})( .*)?", re.ASCII)


class BuildInfo(NamedTuple):
    version: str
    checksum: str  # of the package's files
    folder: str  # a checksum of where they are installed
    modified_ns: int  # of the newest of them

    def header(self) -> str:
        return " ".join(map(str, self))


def parse_build(header: str | None) -> BuildInfo | None:
    """None for version 0.1, which sends no such header."""
    match = _HEADER_VALUE.fullmatch(header or "")
    return BuildInfo(match[1], match[2], match[3], int(match[4])) if match else None


def this_build(known: BuildInfo | None = None) -> BuildInfo:
    """As it is on the disk now. If `known` is of the very same files, they are not read."""
    files = sorted(_files(_PACKAGE), key=lambda entry: entry.path)
    folder = f"{zlib.crc32(os.fsencode(_PACKAGE)):08x}"
    modified_ns = max(entry.stat().st_ctime_ns for entry in files)  # installers may keep a file's mtime
    if known and (known.version, known.folder, known.modified_ns) == (__version__, folder, modified_ns):
        return known
    checksum = 0
    for entry in files:
        with open(entry, "rb") as file:
            checksum = zlib.crc32(os.fsencode(entry.name) + file.read(), checksum)
    return BuildInfo(__version__, f"{checksum:08x}", folder, modified_ns)


def release_of(version: str) -> tuple[int, ...]:
    """Its leading numbers, for comparing."""
    return tuple(map(int, re.findall(r"[0-9]+", version)[:3]))


def is_outdated(theirs: BuildInfo | None, ours: BuildInfo) -> bool:
    """For two builds on one machine. Of two with one version, the one that was installed last is newer."""
    if theirs is None:
        return True
    if release_of(theirs.version) != release_of(ours.version):
        return release_of(theirs.version) < release_of(ours.version)
    return theirs.checksum != ours.checksum and theirs.modified_ns < ours.modified_ns


def _files(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in os.scandir(folder):
        if entry.name.startswith((".", "__pycache__")):
            continue
        if entry.is_dir():
            yield from _files(entry.path)
        elif entry.name.endswith(_SUFFIXES):
            yield entry
