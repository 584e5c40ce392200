"""HTTP to a controller: over the home's socket, through ssh after a move, or to a server with a token."""

from __future__ import annotations

import copy
import http.client
import json
import os
import socket
import ssl
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from tidemill.client import moved_controller, unfinished_move
from tidemill.client.local_controller import starting, versions
from tidemill.client.local_controller.starting import StoppedError
from tidemill.common.progress import Meters
from tidemill.common.ssh_agent import note_ssh_agent
from tidemill.common.waiting import Backoff
from tidemill.config import build_info
from tidemill.config.controller_record import PlaceAddress, moved_to
from tidemill.config.home import Home
from tidemill.model.errors import InputError, StoreError, TidemillError, UnavailableError
from tidemill.schema import wire

CONNECT_TIMEOUT_S = 10.0
REPLY_TIMEOUT_S = 60.0
RECONNECT_FOR_S = 30.0  # with a controller that was there and is away
FOLLOWER_RECONNECT_FOR_S = 900.0
RESTART_GRACE_S = 1.0  # for whoever stopped the controller to start it again, before a follower does
MAX_IDLE_CHANNELS = 4
MAX_IDLE_S = 30.0
MAX_ERROR_BYTES = 1 << 20
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 2.0
_JSON = "application/json"
_API_STATUSES = (200, 201, 400, 404, 409, 422)

_T = TypeVar("_T")


class LinkError(UnavailableError):
    """The controller could not be reached, or its reply broke off."""


class NoLinkError(LinkError):
    """ssh cannot reach the machine that the controller has moved to. The message is whole."""


class MovedError(TidemillError):
    """The controller has left this computer, and the request was only for one here."""


def escape(text: object) -> str:
    """For one part of a path, or a query's value."""
    return quote(str(text), safe="", errors="surrogateescape")


class Reply:
    """A body that is being read. Only faults of the link become LinkError, never those of the caller."""

    def __init__(self, response: http.client.HTTPResponse) -> None:
        self._response = response
        self.status = response.status

    def read(self, size_bytes: int | None = None) -> bytes:
        """Exactly that many bytes, or all that is left."""
        with _link_faults():
            data = self._response.read(size_bytes)
            if size_bytes is not None and len(data) < size_bytes:
                raise http.client.IncompleteRead(b"")
            return data

    def read_line(self, max_bytes: int) -> bytes:
        with _link_faults():
            if not (line := self._response.readline(max_bytes)).endswith(b"\n"):
                raise http.client.IncompleteRead(b"")
            return line

    def chunks(self, max_bytes: int = 256 << 10) -> Iterator[bytes]:
        """The rest, as it arrives."""
        with _link_faults():
            while chunk := self._response.read1(max_bytes):
                yield chunk
            if self._response.length:
                raise http.client.IncompleteRead(b"")
            self._response.close()


@contextmanager
def _link_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        cause = "it hung up" if isinstance(error, http.client.HTTPException) else error.strerror or error
        raise LinkError(str(cause)) from error


class Connection:
    """Safe to share between threads. With no arguments, the environment says which controller is meant."""

    def __init__(
        self,
        home: Home | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        ca_file: str | None = None,
        autostart: bool = True,
    ) -> None:
        self.home = home or Home.from_env()
        self.url = (url or ("" if home else os.environ.get("TIDEMILL_URL", ""))).strip().rstrip("/")
        self.autostart = autostart
        self.hidden_variables: set[str] = set()  # kept from a controller that this starts
        self.headers: dict[str, str] = {}
        self.prefix = wire.API
        self.meters = Meters()
        self._ca_file = ca_file or os.environ.get("TIDEMILL_CA_FILE") or None
        self._tls: ssl.SSLContext | None = None
        self._idle: list[tuple[int, float, http.client.HTTPConnection]] = []  # with process id and time
        self._reached = False
        self.build: build_info.BuildInfo | None = None  # of the controller that last replied
        self._is_build_checked = False
        self._dialled_place: PlaceAddress | None = None
        self._following_since: float | None = None
        weakref.finalize(self, _close_all, self._idle)
        if self.url:
            self._parse_url((token or os.environ.get("TIDEMILL_TOKEN", "")).strip())
        else:
            note_ssh_agent(self.home.path)

    def _parse_url(self, token: str) -> None:
        try:
            parts = urlsplit(self.url)
            self._address = (parts.hostname or "", parts.port or {"http": 80, "https": 443}[parts.scheme])
            valid = parts.scheme in ("http", "https") and parts.hostname and "@" not in parts.netloc
        except (ValueError, KeyError):
            valid = False
        if not valid or not self.url.isascii() or not self.url.isprintable() or " " in self.url:
            raise InputError("TIDEMILL_URL must look like https://HOST:PORT, with no user or password.")
        if not (token.isascii() and token.isprintable()):
            raise InputError("TIDEMILL_TOKEN is not a token. Use what `tidemill token create` printed.")
        if token:
            self.headers["Authorization"] = f"Bearer {token}"
        self.prefix = parts.path.removesuffix(wire.API) + wire.API
        if parts.scheme == "https":
            from tidemill.config.tls import client_context

            try:
                self._tls = (
                    ssl.create_default_context(cafile=self._ca_file) if self._ca_file else client_context()
                )
            except OSError as error:
                raise InputError(f"TIDEMILL_CA_FILE must name a PEM certificate: {error.strerror}.") from None

    @property
    def place(self) -> PlaceAddress | None:
        """Where the home's controller has moved to. That can change at any time."""
        return None if self.url else moved_to(self.home)

    @property
    def is_local(self) -> bool:
        """Whether the controller is on this machine, with its files and variables."""
        if not self.url:
            unfinished_move.settle(self.home)
        return not (self.url or self.place)

    def follower(self) -> Connection:
        """A copy for a long wait: it is more patient, and does not undo a `down` that comes after now."""
        other = copy.copy(self)
        other._following_since = self._following_since or time.time()
        return other

    def without_autostart(self) -> Connection:
        other = copy.copy(self)
        other.autostart = False
        return other

    def close(self) -> None:
        _close_all(self._idle)

    def get(self, path: str, **query: object) -> Any:
        return self.call("GET", path, query=query)

    def post(self, path: str, body: Any = None) -> Any:
        return self.call("POST", path, body)

    def delete(self, path: str) -> Any:
        return self.call("DELETE", path)

    def call(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, object] | None = None,
        timeout_s: float = REPLY_TIMEOUT_S,
        resend: bool = True,
        idempotency_key: str = "",
        only_here: bool = False,
    ) -> Any:
        """One JSON call below /api/v1. Each resending carries the same idempotency key.

        With `only_here` it never follows a controller that moves, and raises MovedError.
        """
        data = None if body is None else wire.dumps(body)
        if data and len(data) > wire.MAX_JSON_BYTES:
            raise InputError(f"The request is over {wire.MAX_JSON_BYTES >> 20} MiB. Submit it in parts.")
        headers = {"Content-Type": _JSON, "Idempotency-Key": idempotency_key or os.urandom(16).hex()}

        def exchange() -> Any:
            with self.open(
                method, path, data, query=query, headers=headers, timeout_s=timeout_s, only_here=only_here
            ) as reply:
                text = reply.read()
            try:
                return json.loads(text) if text else None
            except ValueError:
                raise TidemillError(f"{self.url} is not a Tidemill server. Check TIDEMILL_URL.") from None

        return self.retrying(exchange) if resend else exchange()

    def retrying(self, action: Callable[[], _T]) -> _T:
        """Repeats `action` while the controller is away or busy, for a bounded time."""
        reconnect_for_s = FOLLOWER_RECONNECT_FOR_S if self._following_since else RECONNECT_FOR_S
        deadline, backoff = None, Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        while True:
            try:
                return action()
            except (StoreError, StoppedError):
                raise
            except UnavailableError as error:
                has_waited = isinstance(error.__cause__, TimeoutError) and not self._following_since
                deadline = deadline or time.monotonic() + reconnect_for_s
                is_link = isinstance(error, LinkError)
                is_far = (is_link and self.url) or isinstance(error, NoLinkError)
                if has_waited or time.monotonic() > deadline or (is_far and not self._reached):
                    raise (self.unreachable(error) if is_link else error) from None
            backoff.sleep()

    def unreachable(self, error: Exception) -> LinkError:
        if self.url:
            return LinkError(f"Cannot reach {self.url}: {error}. Check TIDEMILL_URL and the server.")
        if isinstance(error, NoLinkError):
            return error
        if place := self.place:
            log = f"{place.home}/{self.home.controller_log.name}"
            return LinkError(f"The controller on {place.name} does not answer: {error}. See {log} there.")
        return LinkError(f"The controller does not answer: {error}. See {self.home.controller_log}.")

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        body: bytes | Iterable[bytes] | None = None,
        *,
        query: Mapping[str, object] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float = REPLY_TIMEOUT_S,
        only_here: bool = False,
    ) -> Iterator[Reply]:
        """One try at a request whose body or reply is streamed."""
        channel = self._take_channel()
        try:
            if only_here and (place := self.place):  # only now, since the dial may have waited for a move
                raise MovedError(f"The controller has just moved to {place.name}. Try again.")
            with _link_faults():
                channel.sock.settimeout(timeout_s)
                with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may precede the body's end
                    channel.request(
                        method, self.target(path, query), body, {**self.headers, **(headers or {})}
                    )
                response = channel.getresponse()
                self._reached = True
                self._note_build(response)
                if response.status >= 300:
                    raise wire.error_from_response(response.status, response.read(MAX_ERROR_BYTES))
            yield Reply(response)
        except BaseException:
            channel.close()
            raise
        if response.isclosed() and channel.sock and len(self._idle) < MAX_IDLE_CHANNELS:
            self._idle.append((os.getpid(), time.monotonic(), channel))
        else:
            channel.close()

    def _note_build(self, response: http.client.HTTPResponse) -> None:
        self.build = build_info.parse_build(response.getheader(build_info.HEADER))
        # Other replies may be a proxy's, or to a stranger.
        is_from_api = response.status in _API_STATUSES and response.getheader("Content-Type") == _JSON
        if self.url and is_from_api:
            versions.name_server(self.url, self.build)
        elif self._dialled_place and is_from_api and self.autostart:
            moved_controller.name_other_build(self.home, self._dialled_place.name, self.build)

    def _ask_build(self) -> build_info.BuildInfo | None:
        with closing(Connection(self.home, autostart=False)) as probe:
            probe.call("GET", "/me", resend=False)
        return probe.build

    def target(self, path: str, query: Mapping[str, object] | None = None) -> str:
        pairs = [
            f"{key}={escape(str(value).lower() if isinstance(value, bool) else value)}"
            for key, value in (query or {}).items()
            if value is not None
        ]
        return self.prefix + path + ("?" + "&".join(pairs) if pairs else "")

    def _take_channel(self) -> http.client.HTTPConnection:
        while True:
            try:
                pid, idle_since, channel = self._idle.pop()
            except IndexError:
                break
            if pid == os.getpid() and time.monotonic() - idle_since < MAX_IDLE_S:
                return channel
            channel.close()
        channel = http.client.HTTPConnection(*(self._address if self.url else ("localhost", 80)))
        channel.sock = self.dial()
        return channel

    def dial(self) -> socket.socket:
        """A new socket to the controller, with TLS set up: for protocols other than plain HTTP too."""
        if self.url:
            return self._dial_server()
        unfinished_move.settle(self.home)
        self._dialled_place = self.place
        try:
            return self._dial_moved() if self._dialled_place else self._dial_here()
        except TidemillError:
            if unfinished_move.is_handing_over(self.home) or self.place != self._dialled_place:
                raise LinkError("it has just moved") from None
            raise

    def _dial_here(self) -> socket.socket:
        if self.autostart and not self._is_build_checked:
            # Before the first request, since an older controller may not know what it asks for.
            with suppress(StoppedError):
                versions.update_controller(self.home, self.hidden_variables, self._ask_build)
            self._is_build_checked = True
        with _link_faults():
            sock = starting.dial(self.home, CONNECT_TIMEOUT_S)
        if sock is None and self.autostart:
            self._start()
            with _link_faults():
                sock = starting.dial(self.home, CONNECT_TIMEOUT_S)
        if sock is None:
            raise (LinkError if self.autostart else StoppedError)("No controller is running")
        return sock

    def _start(self) -> None:
        if self._following_since:
            starting.refuse_if_down(self.home, self._following_since)
            if self._reached:
                time.sleep(RESTART_GRACE_S)
                starting.refuse_if_down(self.home, self._following_since)
                if not self.home.store_file.exists():
                    raise StoppedError(f"The controller is gone, and so is its state in {self.home.path}.")
        starting.start_controller(self.home, self.hidden_variables)

    def _dial_moved(self) -> socket.socket:
        if self._following_since:
            starting.refuse_if_down(self.home, self._following_since)
        try:
            with _link_faults():
                return moved_controller.dial(self.home, self.autostart, self.hidden_variables)
        except moved_controller.SshFailedError as error:
            raise NoLinkError(str(error)) from None

    def _dial_server(self) -> socket.socket:
        with _link_faults():
            sock = socket.create_connection(self._address, CONNECT_TIMEOUT_S)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                return self._tls.wrap_socket(sock, server_hostname=self._address[0]) if self._tls else sock
            except ssl.SSLCertVerificationError as error:
                raise TidemillError(
                    f"The certificate of {self.url} is not trusted: {error.verify_message.rstrip('.')}. "
                    "For a private CA, set TIDEMILL_CA_FILE."
                ) from None


def _close_all(idle: list[tuple[int, float, http.client.HTTPConnection]]) -> None:
    while idle:
        idle.pop()[2].close()
