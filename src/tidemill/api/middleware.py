"""Every request passes here first: it is identified, paced, and cut off if its token is revoked."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidemill.api import limits, pages
from tidemill.api.access import Authenticator, Identity, owner_identity
from tidemill.api.replies import refusal
from tidemill.api.tokens import ADMIN
from tidemill.config import build_info
from tidemill.model.errors import ForbiddenError, StoreError, TidemillError, UnavailableError
from tidemill.schema.wire import API, SignInError, TooFastError

log = logging.getLogger(__name__)

PUBLIC_PATHS = ("/healthz", "/sign-in")
SAFE_METHODS = ("GET", "HEAD")
SIGN_OUT_PATH = f"{API}/sign-out"  # needs no key, so that a browser that lost its own can start again
LAST_UPDATES_S = 0.05  # for waits and logs to pass on what the controller's last step told them
LAST_WRITES_S = 3.0  # for requests that change something, such as `down`, to send their replies
LAST_DOWNLOADS_S = 3600.0
DOWNLOAD_GAP_S = 2.0  # between the batches of one fetch
_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
_SANDBOX_POLICY = (b"content-security-policy", b"default-src 'none'; frame-ancestors 'none'; sandbox")
_STOPPING = "The controller is stopping. Try again in a moment."


def cookie_name(connection: HTTPConnection) -> str:
    """With the port, so that two controllers on one machine do not sign each other out."""
    return f"tidemill_{connection.scope['server'][1]}"


class _OpenRequest:
    """One request, while it is open."""

    def __init__(
        self, scope: Scope, send: Send, build_header: tuple[bytes, bytes], sync_state: Callable[[], None]
    ) -> None:
        self.only_reads = scope.get("method", "GET") in SAFE_METHODS
        self.is_download = scope["path"].startswith(f"{API}/blobs/") and (
            self.only_reads or scope["path"].endswith("/download")
        )
        self.identity: Identity | None = None
        self.status = 0
        self.aborted_by: TidemillError | None = None
        self.task: asyncio.Task[Any] | None = asyncio.current_task()
        self._send = send
        self._build_header = build_header
        self._sync_state = sync_state

    async def send(self, message: Message) -> None:
        """For the routes. Nobody is told what a power cut could still undo."""
        try:
            self._sync_state()
        except StoreError as error:
            self.abort(error)  # a stream sends from a task of its own
            self.aborted_by = error
            raise asyncio.CancelledError from error  # no route can answer an error in its own reply
        await self.send_unsynced(message)

    async def send_unsynced(self, message: Message) -> None:
        if not self.status:
            self.status = message.get("status", 101)
            headers = [*message.get("headers", ()), *_HEADERS]
            if self.identity:
                headers.append(self._build_header)
            if all(name != _SANDBOX_POLICY[0] for name, _ in headers):
                headers.append(_SANDBOX_POLICY)
            message["headers"] = headers
        await self._send(message)

    @property
    def is_poll(self) -> bool:
        """A page reads for as long as it is on a screen, whether or not anybody looks."""
        return self.only_reads and (not self.identity or self.identity.browser)

    def abort(self, error: TidemillError) -> None:
        if self.task and self.task is not asyncio.current_task() and not self.aborted_by:
            self.aborted_by = error
            self.task.cancel()


class Middleware:
    def __init__(
        self, access: Authenticator, requests_per_s: float, sync_state: Callable[[], None], owner_name: str
    ) -> None:
        self.replies: Counter[int] = Counter()  # by status
        self._access, self._sync_state = access, sync_state
        self._owner = Identity(owner_name, ADMIN) if owner_name else owner_identity()
        self._rate = limits.RateLimit(requests_per_s)
        self._refusal_rate = limits.RateLimit(limits.REFUSALS_PER_S)
        self._open: set[_OpenRequest] = set()
        self._open_by_user: Counter[str] = Counter()
        self._tokens_seen: object = None
        self._turn = asyncio.Lock()
        self._downloaded_at = float("-inf")
        self._ended_at = {False: float("-inf"), True: float("-inf")}  # by whether it was a poll
        self._closing = False
        self._build_header = (build_info.HEADER.lower().encode(), build_info.this_build().header().encode())

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def last_request_at(self, is_poll: bool) -> float:
        """By the monotonic clock. It is now while one is open."""
        is_open = any(request.is_poll == is_poll for request in self._open)
        return time.monotonic() if is_open else self._ended_at[is_poll]

    def wrap(self, app: ASGIApp, *, trusted: bool) -> ASGIApp:
        """`trusted` is for the home's socket, which only its owner can open."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            # Routing on the quoted path lets a name hold a slash.
            scope["path"] = scope["raw_path"].decode("ascii")
            request = _OpenRequest(scope, send, self._build_header, self._sync_state)
            try:
                self.abort_revoked()
                scope["identity"] = request.identity = self._admit(HTTPConnection(scope), trusted)
                await self._pass_on(app, scope, receive, request)
            except TidemillError as error:
                if not request.status:
                    await _refusal_for(scope, error)(scope, receive, request.send_unsynced)
            finally:
                self.replies[request.status] += 1
                self._ended_at[request.is_poll] = time.monotonic()

        return guarded

    async def take_turn(self) -> None:
        """Lets callers on one at a time, with a look at the sockets in between.

        A submission holds the loop while it commits. Without turns, a read would wait for all of them.
        """
        async with self._turn:
            await asyncio.sleep(0)

    def abort_revoked(self) -> None:
        try:
            tokens = self._access.tokens.current()
        except StoreError:
            return  # every new request with a token is refused meanwhile
        if tokens is not self._tokens_seen:
            self._tokens_seen = tokens
            for request in self._open:
                if request.identity and not self._access.is_still_valid(request.identity):
                    request.abort(SignInError("This token was revoked."))

    async def let_downloads_end(self) -> None:
        """For a controller that ran out of work: `run` may still be bringing the last job's outputs back."""
        deadline = time.monotonic() + LAST_DOWNLOADS_S
        while (now := time.monotonic()) < deadline:
            if now > self._downloaded_at + DOWNLOAD_GAP_S and not any(one.is_download for one in self._open):
                return
            await asyncio.sleep(LAST_UPDATES_S)

    async def close(self) -> None:
        self._closing = True
        for grace_s, only_reads in ((LAST_UPDATES_S, True), (LAST_WRITES_S, False), (LAST_UPDATES_S, False)):
            if tasks := [request.task for request in self._open if request.task]:
                await asyncio.wait(tasks, timeout=grace_s)
            for request in self._open:
                if request.only_reads or not only_reads:
                    request.abort(UnavailableError(_STOPPING))

    async def _pass_on(self, app: ASGIApp, scope: Scope, receive: Receive, request: _OpenRequest) -> None:
        user = request.identity.user if request.identity else ""
        self._open.add(request)
        self._open_by_user[user] += 1
        try:
            with suppress(ClientDisconnect):
                await app(scope, receive, request.send)
        except asyncio.CancelledError:
            if request.aborted_by is None:
                raise
            raise request.aborted_by from None
        finally:
            self._open.remove(request)
            self._open_by_user[user] -= 1
            if request.is_download:
                self._downloaded_at = time.monotonic()

    def _admit(self, connection: HTTPConnection, trusted: bool) -> Identity | None:
        if self._closing:
            raise UnavailableError(_STOPPING)
        if trusted:
            return self._owner
        if connection.scope["path"] in PUBLIC_PATHS:
            if connection.scope["path"] != "/healthz":
                self._limit_refusals(connection)
            return None
        try:
            identity = self._identify(connection)
        except ForbiddenError:
            self._limit_refusals(connection)
            raise
        except StoreError as error:
            log.error("%s", error)
            raise StoreError("The server cannot read its tokens. Its log has the cause.") from None
        if not self._rate.allows(identity.user):
            raise TooFastError(
                f"A token may make {self._rate.per_s:g} requests a second. Slow down and resend."
            )
        if self._open_by_user[identity.user] >= limits.MAX_OPEN_REQUESTS:
            raise TooFastError(f"A token may have {limits.MAX_OPEN_REQUESTS:,} requests open. Close some.")
        return identity

    def _identify(self, connection: HTTPConnection) -> Identity:
        scheme, _, secret = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self._access.by_token(secret)
        cookie = connection.cookies.get(cookie_name(connection))
        if cookie and connection.scope["type"] == "http":
            is_safe = connection.scope["method"] in SAFE_METHODS or connection.scope["path"] == SIGN_OUT_PATH
            return self._access.by_cookie(cookie, connection.headers, needs_key=not is_safe)
        raise SignInError("This needs a token. Set TIDEMILL_TOKEN, or send `Authorization: Bearer TOKEN`.")

    def _limit_refusals(self, connection: HTTPConnection) -> None:
        if not self._refusal_rate.allows(connection.client.host if connection.client else ""):
            raise TooFastError(
                f"An address may make {limits.REFUSALS_PER_S} requests a second without a valid token."
            )


def _refusal_for(scope: Scope, error: TidemillError) -> Response:
    response = refusal(error)
    wants_page = scope["path"] == "/" and "text/html" in HTTPConnection(scope).headers.get("accept", "")
    if wants_page and isinstance(error, ForbiddenError):
        return pages.sign_in_page(response.status_code)
    return response
