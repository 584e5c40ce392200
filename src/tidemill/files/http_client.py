"""HTTP requests over connections that stay open. An address may be signed, so no error here quotes one."""

from __future__ import annotations

import base64
import contextlib
import functools
import http.client
import os
import re
import socket
import ssl
import urllib.parse
import urllib.request
from collections.abc import Iterable, Mapping

from tidemill.files.http_response import Response

SILENCE_S = 30.0
MAX_REDIRECTS = 10
MAX_ERROR_BYTES = 8 << 10
USER_AGENT = "tidemill"
_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = ("RequestTimeout", "SlowDown", "InternalError")
_ADDRESS = re.compile(r"(https?)://(?:([^/?#]*)@)?([^/?#@]+)([^#]*)", re.IGNORECASE)
_ERROR_CODE = re.compile(rb"<Code>(\w{1,64})</Code>")


class HttpError(OSError):
    """A request that failed. Without a status, no answer came."""

    def __init__(self, problem: str, status: int = 0, code: str = "", *, may_pass: bool = False) -> None:
        super().__init__(problem)
        self.status = status
        self.code = code  # an object store's name for the error
        self.may_pass = may_pass


def error_of(response: http.client.HTTPResponse) -> HttpError:
    """Only the code is taken from the body, since a store repeats the signature there."""
    body = b""
    with contextlib.suppress(OSError, http.client.HTTPException):
        body = response.read(MAX_ERROR_BYTES)
    code = found[1].decode() if (found := _ERROR_CODE.search(body)) else ""
    status = response.status
    problem = f"the server answered {status} {code or http.client.responses.get(status, '')}".rstrip()
    return HttpError(problem, status, code, may_pass=status in _PASSING_STATUSES or code in _PASSING_CODES)


def broken(error: Exception) -> HttpError:
    """For an error of the network, or an answer that is not HTTP."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return HttpError(f"the server's certificate is not trusted ({error.verify_message})")
    cause = (error.strerror or str(error)) if isinstance(error, OSError) else type(error).__name__
    return HttpError(f"the connection failed ({cause})", may_pass=True)


@functools.cache
def _tls_context(authorities_file: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if authorities_file:
        context.load_verify_locations(authorities_file)
    return context


def _basic(login: str) -> str:
    return "Basic " + base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()


class Connections:
    """For one thread at a time. `variables` name the proxies, and any further certificate authorities."""

    def __init__(self, variables: Mapping[str, str] = os.environ) -> None:
        self._variables = variables
        self._connection: http.client.HTTPConnection | None = None
        self._origin = ""
        self._proxy_headers: dict[str, str] | None = None  # set where each request goes to a proxy
        self._socket: socket.socket | None = None
        self._response: http.client.HTTPResponse | None = None

    def request(
        self,
        method: str,
        address: str,
        headers: Mapping[str, str],
        body: bytes | Iterable[bytes] | None = None,
    ) -> http.client.HTTPResponse:
        """Returns any answer, and follows no redirect. A body in pieces needs its Content-Length."""
        parts = _ADDRESS.match(address)
        if parts is None:
            raise HttpError("the address is neither https nor http")
        scheme, login, host, target = parts[1].lower(), parts[2], parts[3], parts[4]
        target = target if target.startswith("/") else f"/{target}"
        headers = {"User-Agent": USER_AGENT, **headers, **({"Authorization": _basic(login)} if login else {})}
        try:
            connection = self._connection_to(scheme, host)
            if self._proxy_headers is not None:
                target, headers = self._origin + target, {**headers, **self._proxy_headers}
            if connection.sock is None:
                connection.connect()
            self._socket = connection.sock
            connection.request(method, target, body, headers)
            self._response = connection.getresponse()
        except (http.client.InvalidURL, UnicodeError):
            self.close()
            raise HttpError("the address is malformed") from None
        except (OSError, http.client.HTTPException) as error:
            self.close()
            raise broken(error) from None
        return self._response

    def get(self, address: str, headers: Mapping[str, str], method: str = "GET") -> http.client.HTTPResponse:
        """Follows redirects, but not from https to http. Raises HttpError unless the answer is a success."""
        for _ in range(MAX_REDIRECTS):
            response = self.request(method, address, headers)
            if response.status in (200, 206):
                return response
            location = response.getheader("Location")
            if response.status not in _REDIRECTS or not location:
                raise error_of(response)
            location = escaped(location.encode("latin-1"))
            was_secure, address = is_secure(address), urllib.parse.urljoin(address, location)
            if was_secure and not is_secure(address):
                raise HttpError("the server redirects to an address that is not https")
        raise HttpError(f"the server redirects more than {MAX_REDIRECTS} times")

    def _connection_to(self, scheme: str, host: str) -> http.client.HTTPConnection:
        origin, response = f"{scheme}://{host}", self._response
        is_unread = response is not None and not response.isclosed()
        if self._connection is None or origin != self._origin or is_unread:
            self.close()
            self._origin, self._connection = origin, self._connect(scheme, host)
            self._connection.response_class = Response
        return self._connection

    def _connect(self, scheme: str, host: str) -> http.client.HTTPConnection:
        proxy, proxy_headers = self._proxy_for(scheme, host)
        self._proxy_headers = proxy_headers if proxy and scheme == "http" else None
        if scheme == "http":
            return http.client.HTTPConnection(proxy or host, timeout=SILENCE_S)
        authorities = self._variables.get("AWS_CA_BUNDLE") or self._variables.get("SSL_CERT_FILE", "")
        context = _tls_context(authorities if os.path.isfile(authorities) else "")
        connection = http.client.HTTPSConnection(proxy or host, timeout=SILENCE_S, context=context)
        if proxy:
            connection.set_tunnel(host, headers=proxy_headers)
        return connection

    def _proxy_for(self, scheme: str, host: str) -> tuple[str, dict[str, str]]:
        """Its host and port, or else nothing, and the headers that it needs."""
        proxy, exceptions = (
            self._variables.get(name) or self._variables.get(name.upper(), "")
            for name in (f"{scheme}_proxy", "no_proxy")
        )
        parts = _ADDRESS.match(proxy if "://" in proxy else f"http://{proxy}")
        if not parts or urllib.request.proxy_bypass_environment(host, {"no": exceptions}):  # type: ignore[attr-defined]
            return "", {}
        return parts[3], {"Proxy-Authorization": _basic(parts[2])} if parts[2] else {}

    def interrupt(self) -> None:
        """From another thread: makes a read or a write that waits fail at once."""
        if self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        for each in (self._response, self._connection):
            if each:
                each.close()
        self._response = self._connection = None


def escaped(address: str | bytes) -> str:
    """As a browser sends it: spaces and letters beyond ASCII are escaped, and escapes stay."""
    return urllib.parse.quote(address, safe="%/:=&?~#+!$,;'@()*[]")


def is_secure(address: str) -> bool:
    return address[:6].lower() == "https:"
