"""What `down` is waiting for, as a line for people. Threads write it, and any other may read it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from tidemill.common.formatting import counted

_MAX_IDS_SHOWN = 3


class DownProgress:
    def __init__(self) -> None:
        self.step = ""  # shown while no machine is awaited
        self._left_by_site: dict[str, Mapping[str, str]] = {}

    def note_left(self, site_key: str, states: Mapping[str, str]) -> None:
        """`states` has each machine of the site that is not gone yet."""
        self._left_by_site = {**self._left_by_site, site_key: states}

    def describe(self) -> str:
        left = {each: state for states in self._left_by_site.values() for each, state in states.items()}
        if not left:
            return self.step
        if len(left) <= _MAX_IDS_SHOWN:
            which = ", ".join(f"{each} is {state}" for each, state in sorted(left.items()))
        else:
            which = ", ".join(f"{count} are {state}" for state, count in Counter(left.values()).items())
        return f"waiting for {counted(len(left), 'machine')} to end: {which}"
