"""Tells a file's encoding, with chardet."""

from __future__ import annotations

import contextlib
import hashlib

from tidemill.common.caches import CACHE_FOLDER, home_from_env, load_cache, save_cache

WINDOWS_1252 = "cp1252"
MAX_CACHED = 300
_MARKED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
UNMARKED = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")  # with no byte-order mark


def encoding_of(data: bytes, *, needs_mark: bool = False) -> str:
    """With `needs_mark`, whatever has no byte-order mark is UTF-8.

    Answers are cached, as chardet takes 80 ms and 28 MiB to load.
    """
    path = home_from_env() / CACHE_FOLDER / "encodings"
    key = f"{hashlib.sha256(data).hexdigest()} {needs_mark}"
    known: dict[str, str] = load_cache(path)
    if key not in known:
        known[key] = _detect(data, _MARKED if needs_mark else (*_MARKED, *UNMARKED, WINDOWS_1252))
        with contextlib.suppress(OSError):  # reading makes no folder, so a dry run leaves nothing
            save_cache(path, dict(list(known.items())[-MAX_CACHED:]))
    return known[key]


def _detect(data: bytes, candidates: tuple[str, ...]) -> str:
    import chardet

    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=candidates,
        no_match_encoding=WINDOWS_1252 if WINDOWS_1252 in candidates else None,
        compat_names=False,
    )
    return found["encoding"] or "utf-8"  # decoding then shows the line that is wrong
