"""How a deadline is written: as a time from now, or as a date."""

from __future__ import annotations

import re
from datetime import date, datetime, timezone

from tidemill.config.units import duration
from tidemill.config.value_types import BadValue, ValueType, expected
from tidemill.inputs.names import shown
from tidemill.model.deadlines import after_submit

_DATE = re.compile(r"(\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d)?)?)(?:\.\d+)? ?(Z|UTC|[-+]\d\d:?\d\d)?", re.I)
_FORMS = "a time from now, such as 36h, or a date, such as 2030-01-31T09:00"


def _read(value: object) -> str:
    text = value.isoformat() if isinstance(value, date) else value.strip() if isinstance(value, str) else ""
    if found := _DATE.fullmatch(text):
        return _read_date(found[1], found[2], text)
    if re.fullmatch(r"[\d:]+:\d\d", text):
        raise BadValue(f"{shown(text)} may be a time of day or a length of time. Give {_FORMS}.")
    try:
        seconds = duration().read(value)
    except BadValue:
        if text.startswith("-") or (isinstance(value, int | float) and value < 0):
            raise BadValue(f"{shown(value)} is in the past. Give {_FORMS}.") from None
        raise expected(_FORMS, value) from None
    return after_submit(seconds)


def _read_date(moment: str, offset: str | None, typed: str) -> str:
    """Without an offset it is this machine's local time, which is fixed here, since a server has its own."""
    if offset and "T" not in moment.upper().replace(" ", "T"):
        moment += "T00:00"
    offset = "+00:00" if offset and offset.isalpha() else offset and f"{offset[:3]}:{offset[-2:]}"
    try:
        read = datetime.fromisoformat(moment + (offset or ""))
        read.astimezone(timezone.utc)  # as it will be shown
        return (read if offset else read.astimezone()).isoformat()
    except (ValueError, OverflowError, OSError):
        raise BadValue(f"{shown(typed)} is not a real date and time. Give {_FORMS}.") from None


DEADLINE = ValueType(_read, {"type": ["string", "number"]})
