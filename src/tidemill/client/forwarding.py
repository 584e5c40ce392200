"""Carries TCP connections from a loopback port to a port on a node, each in a session of its own."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from tidemill.client.sessions import Session, SessionLostError
from tidemill.model.errors import TidemillError
from tidemill.protocol import sessions
from tidemill.protocol.wire import Done

LOOPBACK = "127.0.0.1"
MAX_CONNECTIONS = 100  # further ones wait for their turn
BACKLOG = 512


class Forwarder:
    def __init__(self, local_port: int, remote_port: int, open_session: Callable[[], Session]) -> None:
        """Listens at once. A `local_port` of 0 takes any free one."""
        self._listener = socket.create_server((LOOPBACK, local_port), backlog=BACKLOG)
        self.port: int = self._listener.getsockname()[1]
        self._remote_port = remote_port
        self._open_session = open_session
        self._turns = threading.Semaphore(MAX_CONNECTIONS)

    def start(self, on_error: Callable[[str], None]) -> None:
        """It serves in the background, until it is closed or the process ends."""
        threading.Thread(target=self._accept, args=(on_error,), daemon=True).start()

    def close(self) -> None:
        """Frees the port. Open connections go on."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # on Linux, only this wakes the accepting thread
        self._listener.close()

    def _accept(self, on_error: Callable[[str], None]) -> None:
        while self._turns.acquire():
            try:
                local, _ = self._listener.accept()
            except ConnectionError:
                self._turns.release()
            except OSError:  # it was closed
                return
            else:
                threading.Thread(target=self._carry, args=(local, on_error), daemon=True).start()

    def _carry(self, local: socket.socket, on_error: Callable[[str], None]) -> None:
        try:
            with local, self._open_session() as session:
                session.ask(sessions.Dial(self._remote_port), Done)
                with suppress(OSError, SessionLostError):
                    _relay(local, session)
        except TidemillError as error:
            on_error(str(error))
        finally:
            self._turns.release()


def _relay(local: socket.socket, session: Session) -> None:
    """Each direction ends on its own, so a client may finish sending and still get its answer."""

    def upstream() -> None:
        try:
            while data := local.recv(sessions.CHUNK_BYTES):
                session.send(sessions.Data(), data)
            session.send(sessions.EndOfData())
        except (OSError, SessionLostError):
            session.close()

    local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sender = threading.Thread(target=upstream, daemon=True)
    sender.start()
    try:
        while isinstance((frame := session.receive()).message, sessions.Data):
            local.sendall(frame.body)
        local.shutdown(socket.SHUT_WR)
        sender.join()
        session.expect(Done)  # the node has all that was sent
    finally:
        with suppress(OSError):
            local.shutdown(socket.SHUT_RDWR)
