"""A connection from each worker to rank 0, on which it learns where the engine is and when to leave.

Rank 0 takes the first free one of a few ports that follow from the job's token, and both ends prove that they
have the token. So jobs on one machine never collide, and none joins another's engine.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import threading
import time

from .settings import EngineError

# Below the ephemeral ports, and above those that MASTER_PORT may be.
PORTS = range(30_000, 32_768)
PORT_CHOICES = 4
MAX_LINE_BYTES = 8192
HANDSHAKE_TIMEOUT_S = 10.0
MAX_HANDSHAKES_AT_ONCE = 64
RECONNECT_AFTER_S = 0.2

# What rank 0 tells a worker. The latest order applies.
STAY = "stay"
DRAIN = "drain"  # its part of the engine is about to be closed on purpose
LEAVE = "leave"
ENGINE_ENDED = "rest"  # the engine has ended, and the command has not


def ports_of(token: str) -> list[int]:
    first = int(_sign(token, "port"), 16)
    return [PORTS[(first + step) % len(PORTS)] for step in range(PORT_CHOICES)]


def _sign(token: str, text: str) -> str:
    return hmac.new(token.encode(), text.encode(), "sha256").hexdigest()


class LineSocket:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")

    def send(self, text: str) -> None:
        """A broken connection shows at the next `receive`."""
        with contextlib.suppress(OSError):
            self._connection.sendall(text.replace("\n", "\r").encode()[: MAX_LINE_BYTES - 1] + b"\n")

    def receive(self) -> str | None:
        """None once it is closed."""
        with contextlib.suppress(OSError):
            if (data := self._reader.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                return data[:-1].decode(errors="replace").replace("\r", "\n")
        return None

    def authenticate(self, token: str, *, as_head: bool) -> bool:
        self._connection.settimeout(HANDSHAKE_TIMEOUT_S)
        ours = os.urandom(16).hex()
        self.send(ours)
        if (theirs := self.receive()) is None:
            return False
        self.send(_sign(token, f"{as_head} {theirs}"))
        proof = self.receive() or ""
        self._connection.settimeout(None)
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return hmac.compare_digest(proof.encode(), _sign(token, f"{not as_head} {ours}").encode())

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


class RendezvousServer:
    """Rank 0's end. Workers may come before the engine is up."""

    def __init__(self, host: str, token: str) -> None:
        self.failure = ""  # why a worker could not start
        self._token = token
        self._server = _listen(host, ports_of(token))
        self._lines: dict[int, LineSocket] = {}
        self._announced: list[str] = []
        self._lock = threading.Lock()
        self._handshakes = threading.BoundedSemaphore(MAX_HANDSHAKES_AT_ONCE)
        threading.Thread(target=self._accept, daemon=True).start()

    def announce(self, text: str) -> None:
        """To all, and to those that come later. The engine's address goes first."""
        with self._lock:
            self._announced.append(text)
            for line in self._lines.values():
                line.send(text)

    def tell(self, rank: int, order: str) -> None:
        with self._lock:
            if line := self._lines.get(rank):
                line.send(order)

    def _accept(self) -> None:
        while self._handshakes.acquire():
            try:
                line = LineSocket(self._server.accept()[0])
            except OSError:
                self._handshakes.release()
                time.sleep(RECONNECT_AFTER_S)
            else:
                threading.Thread(target=self._serve, args=(line,), daemon=True).start()

    def _serve(self, line: LineSocket) -> None:
        with contextlib.closing(line):
            is_ours = line.authenticate(self._token, as_head=True)
            self._handshakes.release()
            if not is_ours or (rank := line.receive()) is None:
                return
            with self._lock:
                self._lines[int(rank)] = line
                for text in self._announced:
                    line.send(text)
            if failure := line.receive():
                self.failure = f"rank {rank}: {failure}"
            with self._lock:
                del self._lines[int(rank)]


def _listen(host: str, ports: list[int]) -> socket.socket:
    problem = None
    for port in ports:
        try:
            return socket.create_server((host, port), backlog=socket.SOMAXCONN)
        except OSError as error:
            problem = error
    raise EngineError(f"rank 0 could not listen on {host}, on any of the ports {ports}: {problem}")


def connect_to_head(host: str, token: str, rank: int, timeout_s: float) -> LineSocket:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        for port in ports_of(token):
            with contextlib.suppress(OSError):
                line = LineSocket(socket.create_connection((host, port), HANDSHAKE_TIMEOUT_S))
                if line.authenticate(token, as_head=False):
                    line.send(str(rank))
                    return line
                line.close()
        time.sleep(RECONNECT_AFTER_S)
    raise EngineError(
        f"rank 0 did not answer at {host} within {timeout_s:g} s. The job's nodes must admit each other."
    )
