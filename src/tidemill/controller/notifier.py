"""Calls the config's webhook. A slow or dead one never holds anything else up."""

from __future__ import annotations

import asyncio
import json
import logging
from collections import deque

from tidemill.controller.context import Context
from tidemill.controller.threads import in_thread
from tidemill.core.effects import Notify

log = logging.getLogger(__name__)

MAX_WAITING = 1000  # past this the oldest are dropped
RETRY_WAITS_S = (1.0, 4.0, 15.0)
CALL_TIMEOUT_S = 10.0
FLUSH_TIMEOUT_S = 3.0


class Notifier:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiting: deque[Notify] = deque(maxlen=MAX_WAITING)
        self._sender: asyncio.Task[None] | None = None

    def send(self, notice: Notify) -> None:
        if self._context.config.webhook:
            self._waiting.append(notice)
            if self._sender is None or self._sender.done():
                self._sender = self._context.spawn(self._send_all())

    async def flush(self) -> None:
        if self._sender:
            await asyncio.wait([self._sender], timeout=FLUSH_TIMEOUT_S)

    async def _send_all(self) -> None:
        while self._waiting and (url := self._context.config.webhook):
            notice = self._waiting.popleft()
            fields = {"event": notice.kind, "subject": notice.subject, "home": self._context.identity.home_id}
            # Chat services show `text`.
            await self._deliver(url, json.dumps({**fields, "text": f"Tidemill: {notice.text}"}).encode())

    async def _deliver(self, url: str, body: bytes) -> None:
        for wait_s in (0.0, *RETRY_WAITS_S):
            await asyncio.sleep(wait_s)
            problem, is_final = await in_thread(lambda: _post(url, body))
            if is_final:
                break
        if problem:
            log.warning("The webhook failed: %s", problem)
            self._context.problems["webhook"] = f"The last call of notify.webhook failed: {problem}."
        else:
            self._context.problems.pop("webhook", None)


def _post(url: str, body: bytes) -> tuple[str, bool]:
    """The problem, without the URL, which is often a secret; and whether to leave it at that."""
    import http.client
    import urllib.error
    import urllib.request

    from tidemill.config.tls import client_context

    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=CALL_TIMEOUT_S, context=client_context()):
            return "", True
    except urllib.error.HTTPError as error:
        error.close()
        return f"HTTP {error.code}", error.code < 500 and error.code not in (408, 429)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return type(getattr(error, "reason", error)).__name__, False
