"""Modification times, carried between machines whose clocks differ.

Tools such as `make` compare times, so their order is always kept. The values are kept too, unless that would
date a file later than a moment that it must precede.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tidemill.files.manifest import Entry

# Coarse enough to survive being read as a float of seconds.
STEP_NS = 1000


def _earlier_times(entries: Iterable[Entry], moment_ns: int) -> dict[int, int]:
    """A new value for each time that has to move, for all to lie before the moment in the same order."""
    moved = {}
    for time_ns in sorted({e.modified_ns for e in entries if e.modified_ns is not None}, reverse=True):
        if time_ns < moment_ns:
            break
        moment_ns = moved[time_ns] = moment_ns - STEP_NS
    return moved


def _redated(entries: Iterable[Entry], moved: dict[int, int]) -> list[Entry]:
    return [e._replace(modified_ns=moved[e.modified_ns]) if e.modified_ns in moved else e for e in entries]


def dated_before(entries: Collection[Entry], moment_ns: int) -> list[Entry]:
    return _redated(entries, _earlier_times(entries, moment_ns))


def newest_time(entries: Iterable[Entry]) -> int | None:
    return max((entry.modified_ns for entry in entries if entry.modified_ns is not None), default=None)


class ClockShift:
    """Dates the files that an attempt is given before `now_ns` on the node's clock, and undoes that later.

    What the attempt writes is thus newer than all that it was given, both on the node and afterwards.
    """

    def __init__(self, given: Iterable[Entry] = (), now_ns: int = 0) -> None:
        self._now_ns = now_ns
        self._moved = _earlier_times(given, now_ns)
        self._originals = {new: old for old, new in self._moved.items()}
        self._behind_ns = max(self._moved) - now_ns + STEP_NS if self._moved else 0

    def to_node(self, entries: Iterable[Entry]) -> list[Entry]:
        return _redated(entries, self._moved)

    def from_node(self, time_ns: int) -> int:
        if time_ns >= self._now_ns:
            return time_ns + self._behind_ns
        return self._originals.get(time_ns, time_ns)
