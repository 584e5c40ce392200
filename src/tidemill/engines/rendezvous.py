"""A line from each worker to rank 0, on which it learns where the engine is and when to leave.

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
GREETING_TIMEOUT_S = 10.0
MAX_GREETINGS_AT_ONCE = 64
REDIAL_AFTER_S = 0.2

# What rank 0 tells a worker. The last word stands.
STAY = "stay"
DRAIN = "drain"  # its part of the engine is about to be closed on purpose
LEAVE = "leave"
REST = "rest"  # the engine has ended, and the command has not


def ports_of(token: str) -> list[int]:
    first = int(_sign(token, "port"), 16)
    return [PORTS[(first + step) % len(PORTS)] for step in range(PORT_CHOICES)]


def _sign(token: str, text: str) -> str:
    return hmac.new(token.encode(), text.encode(), "sha256").hexdigest()


class Line:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")

    def say(self, text: str) -> None:
        """A line that is broken shows when it is next heard."""
        with contextlib.suppress(OSError):
            self._connection.sendall(text.replace("\n", "\r").encode()[: MAX_LINE_BYTES - 1] + b"\n")

    def hear(self) -> str | None:
        """None once it is closed."""
        with contextlib.suppress(OSError):
            if (data := self._reader.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                return data[:-1].decode(errors="replace").replace("\r", "\n")
        return None

    def greet(self, token: str, *, as_head: bool) -> bool:
        self._connection.settimeout(GREETING_TIMEOUT_S)
        ours = os.urandom(16).hex()
        self.say(ours)
        if (theirs := self.hear()) is None:
            return False
        self.say(_sign(token, f"{as_head} {theirs}"))
        proof = self.hear() or ""
        self._connection.settimeout(None)
        self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return hmac.compare_digest(proof.encode(), _sign(token, f"{not as_head} {ours}").encode())

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


class Reception:
    """Rank 0's end. Workers may come before the engine is up."""

    def __init__(self, host: str, token: str) -> None:
        self.failure = ""  # why a worker could not start
        self._token = token
        self._server = _listen(host, ports_of(token))
        self._lines: dict[int, Line] = {}
        self._news: list[str] = []
        self._lock = threading.Lock()
        self._greetings = threading.BoundedSemaphore(MAX_GREETINGS_AT_ONCE)
        threading.Thread(target=self._accept, daemon=True).start()

    def announce(self, text: str) -> None:
        """To all, and to those that come later. The engine's address goes first."""
        with self._lock:
            self._news.append(text)
            for line in self._lines.values():
                line.say(text)

    def tell(self, rank: int, word: str) -> None:
        with self._lock:
            if line := self._lines.get(rank):
                line.say(word)

    def _accept(self) -> None:
        while self._greetings.acquire():
            try:
                line = Line(self._server.accept()[0])
            except OSError:
                self._greetings.release()
                time.sleep(REDIAL_AFTER_S)
            else:
                threading.Thread(target=self._serve, args=(line,), daemon=True).start()

    def _serve(self, line: Line) -> None:
        with contextlib.closing(line):
            is_ours = line.greet(self._token, as_head=True)
            self._greetings.release()
            if not is_ours or (rank := line.hear()) is None:
                return
            with self._lock:
                self._lines[int(rank)] = line
                for text in self._news:
                    line.say(text)
            if failure := line.hear():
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


def call_head(host: str, token: str, rank: int, timeout_s: float) -> Line:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        for port in ports_of(token):
            with contextlib.suppress(OSError):
                line = Line(socket.create_connection((host, port), GREETING_TIMEOUT_S))
                if line.greet(token, as_head=False):
                    line.say(str(rank))
                    return line
                line.close()
        time.sleep(REDIAL_AFTER_S)
    raise EngineError(
        f"rank 0 did not answer at {host} within {timeout_s:g} s. The job's nodes must admit each other."
    )
