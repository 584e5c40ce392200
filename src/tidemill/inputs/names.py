"""Matches names as people type them, and words the message when none matches."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tidemill.common.formatting import some_of

MAX_SHOWN_CHARS = 60
MAX_LISTED = 12
_SPACING = re.compile(r"[\s_\-\u200b\ufeff]+")


def fold(name: str) -> str:
    """The same for names that differ only in letter case, spaces, hyphens or underscores."""
    return _SPACING.sub("", name).casefold()


def shown(value: object) -> str:
    """A value for a message: quoted, short, and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= MAX_SHOWN_CHARS else text[:MAX_SHOWN_CHARS] + "...")


def closest(name: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    import difflib

    by_folded = {fold(candidate): candidate for candidate in known}
    matches = difflib.get_close_matches(fold(name[:MAX_SHOWN_CHARS]), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the likely meant name, or else the choices."""
    choices = list(known)
    if match := closest(name, choices):
        return f"Did you mean {shown(match)}?"
    return f"Choose from: {listing(choices)}." if choices else "There are none."


def listing(names: Iterable[str]) -> str:
    return some_of([shown(name)[1:-1] for name in names], MAX_LISTED)
