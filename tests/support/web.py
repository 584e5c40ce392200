"""A web server on loopback that serves bytes, with or without TLS, and misbehaves on request."""

import hashlib
import http.server
import re
import ssl
import threading
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from tests.support.servers import make_certificate


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut_after: int | None = None  # bytes of the body
    is_chunked: bool = False


def etag_of(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class WebServer(http.server.ThreadingHTTPServer):
    """Serves `files`. `alter(request, reply)` may change a reply, or return another. Use it in a `with`."""

    request_queue_size = 128

    def __init__(self, tls_folder=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}
        self.has_ranges = True
        self.alter = lambda request, reply: None
        self.requests = []  # the path with its query, and the Range header
        self.sent_bytes = 0
        self.lock = threading.Lock()
        self.certificate = make_certificate(tls_folder) if tls_folder else None
        if self.certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def url(self, path):
        return f"{'https' if self.certificate else 'http'}://127.0.0.1:{self.server_port}/{path}"

    def handle_error(self, *_):
        """Clients hang up in the middle on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def _reply(self):
        data = self.server.files.get(unquote(urlsplit(self.path).path[1:]))
        if data is None:
            return Reply(404)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (wanted and self.server.has_ranges):
            return Reply(200, {"ETag": etag_of(data)}, data)
        start, end = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= len(data):
            return Reply(416, {"Content-Range": f"bytes */{len(data)}"})
        headers = {"ETag": etag_of(data), "Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        return Reply(206, headers, data[start:end])

    def do_GET(self):
        reply = self._reply()
        reply = self.server.alter(self, reply) or reply
        body = reply.body[: reply.cut_after]
        with self.server.lock:
            self.server.requests.append((self.path, self.headers.get("Range")))
            self.server.sent_bytes += len(body)
        self.send_response(reply.status)
        framing = (
            {"Transfer-Encoding": "chunked"} if reply.is_chunked else {"Content-Length": len(reply.body)}
        )
        for name, value in {**reply.headers, **framing}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body) if reply.is_chunked else body)
        self.close_connection = reply.cut_after is not None
