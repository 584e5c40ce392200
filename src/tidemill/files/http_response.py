"""http.client's response, without the e-mail parser that is most of the work of fetching a small object."""

from __future__ import annotations

import http.client
import re
from collections.abc import Iterator
from typing import Any

MAX_LINE_BYTES = 64 << 10
MAX_HEAD_LINES = 200
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) ([1-5][0-9][0-9])\b")
_BODILESS_STATUSES = (204, 304)


class Response(http.client.HTTPResponse):
    """Only `getheader` gives its headers."""

    _method: str

    def begin(self) -> None:
        lines = iter(range(MAX_HEAD_LINES))
        self.status, is_old = 100, False
        while self.status < 200:
            if not (line := self.fp.readline(MAX_LINE_BYTES)):
                raise http.client.RemoteDisconnected("the server closed the connection")
            if not (found := _STATUS_LINE.match(line)):
                raise http.client.BadStatusLine("")
            self.status, is_old = int(found[2]), found[1] == b"0"
            self._fields = self._read_fields(lines)
        self.chunked, self.chunk_left = self.getheader("transfer-encoding", "").lower() == "chunked", None
        length = self.getheader("content-length", "")
        self.length = int(length) if length.isdecimal() and not self.chunked else None
        if self.status in _BODILESS_STATUSES or self._method == "HEAD":
            self.length, self.chunked = 0, False
        is_last = is_old or "close" in self.getheader("connection", "").lower()
        self.will_close = is_last or (self.length is None and not self.chunked)

    def _read_fields(self, lines_left: Iterator[int]) -> dict[str, str]:
        fields: dict[str, str] = {}
        for _number in lines_left:
            line = self.fp.readline(MAX_LINE_BYTES).decode("latin-1")
            if line in ("\r\n", "\n"):
                return fields
            if not line.endswith("\n"):
                raise http.client.IncompleteRead(b"")
            name, _, value = line.partition(":")
            fields[name.lower()] = value.strip()
        raise http.client.HTTPException

    def getheader(self, name: str, default: Any = None) -> Any:
        return self._fields.get(name.lower(), default)
