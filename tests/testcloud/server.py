"""A small threaded HTTP server that can listen on several sockets and hang up without a reply."""

import contextlib
import socket
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler
from pathlib import Path


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes
    peer: str


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _answer(self):
        body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:  # its sender was killed, and no server acts on half a request
            self.close_connection = True
            return
        reply = self.server.respond(
            Request(self.command, self.path, self.headers, body, self.client_address[0])
        )
        if reply is None:
            self.close_connection = True
            return
        status, headers, content = reply
        self.send_response(status)
        is_file = isinstance(content, Path)
        size = content.stat().st_size if is_file else len(content)
        for name, value in {**headers, "Content-Length": size}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if is_file:
            with content.open("rb") as file:
                self.connection.sendfile(file)
        else:
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def log_message(self, *_):
        pass


class Server:
    """`respond(request)` returns (status, headers, body), or None to hang up. The body may be a Path."""

    def __init__(self, respond):
        self.respond = respond
        self._sockets = set()

    def listen(self, listener):
        self._sockets.add(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                connection, peer = listener.accept()
                self._sockets.add(connection)
                threading.Thread(target=self._converse, args=(connection, peer), daemon=True).start()

    def _converse(self, connection, peer):
        with connection, contextlib.suppress(OSError):
            _Handler(connection, peer, self)
        self._sockets.discard(connection)

    def close(self):
        for open_socket in list(self._sockets):
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
            open_socket.close()
