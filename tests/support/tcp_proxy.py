"""A proxy for plain HTTP that counts what passes, and can cut, damage, hold or refuse it."""

import contextlib
import re
import socket
import threading

_REQUEST_LINE = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) (/\S*) HTTP/1\.1\r\n")
_EXPIRED = b"<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>"
UP, DOWN = "up", "down"


class TcpProxy:
    """Directions are UP, towards the server, and DOWN. Byte counts are over all connections."""

    def __init__(self, target, listener=None):
        self._target = target
        self._listener = listener or socket.create_server(("127.0.0.1", 0))
        self.url = "http://{}:{}".format(*self._listener.getsockname())
        self.bytes = {UP: 0, DOWN: 0}
        self.requests = []  # (method, path with its query)
        self.is_down = False  # while set, it hangs up on everybody
        self.on_request = None  # gets the method and the path, and may return a whole reply in bytes
        self._actions = {UP: [], DOWN: []}
        self._lock = threading.Lock()
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def after(self, size, direction, action):
        """Once `size` more bytes have passed, `action(chunk)` returns what is sent for the next chunk."""
        self._actions[direction].append((self.bytes[direction] + size, action))

    def cut_after(self, size, direction, *, stay_down=False):
        def cut(_):
            self.is_down = stay_down
            self.cut()
            return b""

        self.after(size, direction, cut)

    def damage_after(self, size, direction):
        """Flips one bit."""
        self.after(size, direction, lambda chunk: chunk[:-1] + bytes([chunk[-1] ^ 1]))

    def expire_signatures(self):
        """Refuses, as S3 does an expired one, the next signed address whenever it is used."""
        expired = set()

        def refuse(_, path):
            if "X-Amz-Signature" in path and (not expired or path in expired):
                expired.add(path)
                return http_reply(403, _EXPIRED)
            return None

        self.on_request = refuse
        return expired

    def cut(self):
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.update((client, server))
            replies = threading.Thread(target=self._pass, args=[server, client, DOWN], daemon=True)
            replies.start()
            self._pass(client, server, UP)
            replies.join()
            self._sockets.difference_update((client, server))

    def _pass(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while (chunk := source.recv(1 << 18)) and not self.is_down:
                if direction == UP and (reply := self._note_request(chunk)):
                    source.sendall(reply)
                    break
                sink.sendall(self._changed(chunk, direction))
        for each in (source, sink):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _note_request(self, chunk):
        if not (line := _REQUEST_LINE.match(chunk)):
            return None
        request = (line[1].decode(), line[2].decode())
        self.requests.append(request)
        return self.on_request and self.on_request(*request)

    def _changed(self, chunk, direction):
        with self._lock:
            self.bytes[direction] += len(chunk)
            due = [each for each in self._actions[direction] if each[0] < self.bytes[direction]]
            self._actions[direction] = [each for each in self._actions[direction] if each not in due]
        for _, action in due:
            chunk = action(chunk)
        return chunk


def http_reply(status, body=b""):
    return b"HTTP/1.1 %d Refused\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s" % (
        status,
        len(body),
        body,
    )
