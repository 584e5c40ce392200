"""A tree of files as a list, which is itself stored as a blob."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tidemill.files.blobs import BlobStore, digest_of, is_digest

MANIFEST_VERSION = 1
MAX_ENTRIES = 500_000
MAX_MANIFEST_BYTES = 128 << 20
MAX_PATH_BYTES = 4096
MAX_NAME_BYTES = 255
MODE_BITS = 0o777  # never setuid, setgid or sticky

FILE = "file"
FOLDER = "folder"
SYMLINK = "symlink"
# Among a manifest's deletions, in place of a content: whatever is there, with all below it.
ANYTHING = "*"
_TIMES_NS = range(-(1 << 63), 1 << 63)
_HEX_DIGITS = b"0123456789abcdef"
_DIGEST_LENGTH = 64
_CHECKED_AT_ONCE = 500
# A snapshot is read several times on its way to a job, so the last few are kept, unless they are larger.
_MAX_CACHED_BYTES = 2 << 20


class ManifestError(ValueError):
    """A manifest is damaged, unsafe, too large or of an unknown version."""


class Entry(NamedTuple):
    path: str  # relative, with "/"; bytes that are not UTF-8 are held as by surrogateescape
    kind: str = FILE
    mode: int = 0o644
    size: int = 0  # of a file, in bytes
    digest: str = ""  # of a file
    target: str = ""  # of a symlink; never followed
    modified_ns: int | None = None  # None if it was not recorded

    @property
    def content(self) -> str:
        """Equal for two entries that hold the same."""
        return FOLDER if self.kind == FOLDER else self.digest or f"-> {self.target}"


def _check_text(text: str, what: str) -> bytes:
    try:
        raw = text.encode("utf-8", "surrogateescape")
    except (AttributeError, UnicodeError):
        raw = b""
    # Two spellings of the same bytes would be two entries for one file.
    if not raw or b"\0" in raw or raw.decode("utf-8", "surrogateescape") != text:
        raise ManifestError(f"{text!r:.200} cannot be {what}")
    if len(raw) > MAX_PATH_BYTES:
        raise ManifestError(f"{text!r:.200} is longer than {MAX_PATH_BYTES} bytes")
    return raw


def _are_plain_paths(paths: Sequence[str]) -> bool:
    """Most paths are short and ASCII, and need no closer look."""
    text = "/".join(("", *paths, ""))
    is_odd = "\0" in text or "//" in text or "/./" in text or "/../" in text
    return text.isascii() and not is_odd and max(map(len, paths)) <= MAX_NAME_BYTES


def check_path(path: str) -> None:
    """Refuses a path that could lead out of its folder."""
    if isinstance(path, str) and _are_plain_paths([path]):
        return
    for name in _check_text(path, "a file's path").split(b"/"):
        if name in (b"", b".", b".."):
            raise ManifestError(f"{path!r:.200} is not a plain relative path")
        if len(name) > MAX_NAME_BYTES:
            raise ManifestError(f"{path!r:.200} has a name of more than {MAX_NAME_BYTES} bytes")


def _checked_time(time_ns: int | None) -> int | None:
    if time_ns is not None and (type(time_ns) is not int or time_ns not in _TIMES_NS):
        raise ManifestError(f"{time_ns!r:.40} is not a file's time")
    return time_ns


def _checked(entry: Entry) -> Entry:
    path, kind, mode, size, digest, target, time_ns = entry
    check_path(path)
    _checked_time(time_ns)
    if type(mode) is not int or type(size) is not int or size < 0:
        raise ManifestError(f"{path!r} has no valid mode and size")
    if kind == FILE and is_digest(digest):
        is_plain = 0 <= mode <= MODE_BITS and target == ""
        return entry if is_plain else Entry(path, FILE, mode & MODE_BITS, size, digest, "", time_ns)
    if entry.kind == FOLDER:
        return Entry(entry.path, FOLDER, entry.mode & MODE_BITS, modified_ns=time_ns)
    if entry.kind == SYMLINK:
        _check_text(entry.target, "a symlink's target")
        return Entry(entry.path, SYMLINK, MODE_BITS, target=entry.target, modified_ns=time_ns)
    raise ManifestError(f"{entry.path!r} is not a folder, a symlink, or a file with a digest")


def _are_plain_files(files: Sequence[Entry]) -> bool:
    """Whether `_checked` would return each as it is. Whole columns are several times quicker to check."""
    paths, _, modes, sizes, digests, targets, times = zip(*files)
    return (
        set(map(type, (*paths, *digests, *targets))) == {str}
        and set(map(type, (*modes, *sizes, *times))) == {int}
        and min(*modes, *sizes) >= 0
        and max(modes) <= MODE_BITS
        and min(times) in _TIMES_NS
        and max(times) in _TIMES_NS
        and not any(targets)
        and set(map(len, digests)) == {_DIGEST_LENGTH}
        and not "".join(digests).encode("ascii", "replace").translate(None, _HEX_DIGITS)
        and _are_plain_paths(paths)
    )


def _all_checked(entries: Iterable[Entry]) -> Iterator[Entry]:
    rest = iter(entries)
    while batch := list(itertools.islice(rest, _CHECKED_AT_ONCE)):
        files = [entry for entry in batch if entry.kind == FILE]
        if files and _are_plain_files(files):
            yield from files
            batch = [entry for entry in batch if entry.kind != FILE]
        yield from map(_checked, batch)


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """Each folder comes just before its content."""
    return sorted(entries, key=lambda entry: entry.path.replace("/", "\0"))


class Manifest:
    """Checked entries, each folder before its content. Folders that hold something need not be listed.

    A job's outputs also have `deleted`, the content of each path that the job removed, and `as_of_ns`, the
    newest time in the snapshot that it ran.
    """

    def __init__(
        self,
        entries: Iterable[Entry] = (),
        *,
        deleted: Mapping[str, str] | None = None,
        as_of_ns: int | None = None,
    ) -> None:
        self.as_of_ns = _checked_time(as_of_ns)
        self.deleted = dict(sorted((deleted or {}).items()))
        for path, content in self.deleted.items():
            check_path(path)
            if not isinstance(content, str):
                raise ManifestError(f"{path!r} is deleted, but has no valid content")
        self.entries = tuple(in_order(_all_checked(itertools.islice(entries, MAX_ENTRIES + 1))))
        if len(self.entries) > MAX_ENTRIES:
            raise ManifestError(f"there are more than {MAX_ENTRIES:,} files; pack them into an archive")
        self.by_path = {entry.path: entry for entry in self.entries}
        for before, entry in zip(self.entries, self.entries[1:]):
            if not entry.path.startswith(before.path):
                continue
            if entry.path == before.path:
                raise ManifestError(f"{entry.path!r} is listed twice")
            if before.kind != FOLDER and entry.path.startswith(before.path + "/"):
                raise ManifestError(f"{entry.path!r} lies below {before.path!r}, which is not a folder")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Manifest) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Manifest({list(self.entries)!r})"

    def digests(self) -> set[str]:
        """Of the files; not the manifest's own."""
        return {entry.digest for entry in self.entries if entry.kind == FILE}

    @property
    def total_bytes(self) -> int:
        return sum(entry.size for entry in self.entries)

    def to_bytes(self) -> bytes:
        """The same tree always gives the same bytes."""
        document = {"manifest": MANIFEST_VERSION, "entries": [entry[:-1] for entry in self.entries]}
        # These stand beside the rows, where a reader that does not know them passes them over.
        if any(entry.modified_ns is not None for entry in self.entries):
            document["times"] = [entry.modified_ns for entry in self.entries]
        if self.deleted:
            document["deleted"] = self.deleted
        if self.as_of_ns is not None:
            document["as_of"] = self.as_of_ns
        data = json.dumps(document, separators=(",", ":")).encode("ascii")
        _check_size(len(data))
        return data

    @classmethod
    def from_bytes(cls, data: bytes) -> Manifest:
        _check_size(len(data))
        try:
            document = json.loads(data)
            version = document["manifest"]
            rows = document["entries"] if version == MANIFEST_VERSION else []
            times = document.get("times", [None] * len(rows))
            entries = [Entry._make((*row, times[index])) for index, row in enumerate(rows)]
            deleted = {**document.get("deleted", {})}
        except (ValueError, LookupError, TypeError, RecursionError):
            raise ManifestError("this is not a manifest of files") from None
        if version != MANIFEST_VERSION:
            raise ManifestError(f"this manifest is of version {version!r:.20}; upgrade Tidemill to read it")
        return cls(entries, deleted=deleted, as_of_ns=document.get("as_of"))


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_MANIFEST_BYTES:
        raise ManifestError(f"the list of files is over {MAX_MANIFEST_BYTES >> 20} MiB; use fewer files")


def read_manifest(store: BlobStore, digest: str) -> Manifest:
    """Raises FileNotFoundError if the store lacks it."""
    path = store.path(digest)
    _check_size(path.stat().st_size)
    data = path.read_bytes()
    if digest_of([data]) != digest:
        raise ManifestError(f"the list of files {digest} does not match its digest")
    return (_parse_cached if len(data) <= _MAX_CACHED_BYTES else Manifest.from_bytes)(data)


_parse_cached = functools.lru_cache(maxsize=2)(Manifest.from_bytes)
