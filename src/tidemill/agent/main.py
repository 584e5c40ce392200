"""The archive's commands, each followed by the agent's directory.

start         returns once a daemon listens
stop          returns once the daemon and all its attempts' processes are dead
relay         joins stdin and stdout to the daemon's socket
logout-check  prints why a logout would end a daemon, and the cure, if it would
"""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence

from tidemill.agent.layout import Layout
from tidemill.agent.sharing.logout import foresee_logout_problem, outlive_logout
from tidemill.common.filesystem import try_lock
from tidemill.common.waiting import polls
from tidemill.protocol.channel import READ_BYTES, connect_to_agent
from tidemill.protocol.wire import SOCKET_NAME

LOCK_WAIT_S = 20.0
STOP_GRACE_S = 6.0
POLL_S = 0.02
BACKLOG = 128
WANTED_OPEN_FILES = 10240


def _try_lock(lock: int) -> bool:
    if not try_lock(lock):
        return False
    os.ftruncate(lock, 0)
    return True


def _is_listening(directory: str) -> bool:
    try:
        connect_to_agent(directory).close()
    except OSError:
        return False
    return True


def start(layout: Layout, code: str) -> None:
    lock = os.open(layout.lock, os.O_RDWR | os.O_CREAT, 0o600)
    for _ in polls(LOCK_WAIT_S, POLL_S):
        if _try_lock(lock):
            break
        if _is_listening(layout.directory):
            return
    else:
        sys.exit("an earlier agent neither answers nor exits")
    if os.path.exists(layout.ending):
        sys.exit("this node is being terminated")
    layout.make()
    warning = outlive_logout()
    listening = _listen(layout.directory)
    log = os.open(layout.own_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    import asyncio
    import logging

    from tidemill.agent.daemon import Daemon

    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.pwrite(lock, b"%d\n" % pid, 0)
        return
    _detach(log)
    gc.freeze()  # the modules stay, so no collection needs to look at them
    logging.basicConfig(format="%(asctime)s %(message)s")

    async def serve() -> None:
        await Daemon(layout, code, warning).run(listening)
        os._exit(0)  # without waiting for threads

    asyncio.run(serve())


def _listen(directory: str) -> socket.socket:
    os.chdir(directory)  # its full path may be too long for a socket
    with contextlib.suppress(FileNotFoundError):
        os.unlink(SOCKET_NAME)
    listening = socket.socket(socket.AF_UNIX)
    listening.bind(SOCKET_NAME)
    os.chmod(SOCKET_NAME, 0o600)
    listening.listen(BACKLOG)
    os.chdir("/")
    return listening


def _detach(log: int) -> None:
    os.setsid()
    for descriptor, replacement in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(replacement, descriptor)
    # Jobs would inherit signals that the controller's own parent had ignored or blocked.
    for number in (signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_OPEN_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def stop(layout: Layout) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(layout.ending, os.O_WRONLY | os.O_CREAT))
    lock = os.open(layout.lock, os.O_RDWR | os.O_CREAT, 0o600)
    began = time.monotonic()
    while not _try_lock(lock):
        waited_s = time.monotonic() - began
        if waited_s > LOCK_WAIT_S:
            sys.exit("the agent does not exit")
        # While the lock is held, the pid in it is that of its holder.
        with contextlib.suppress(ValueError, ProcessLookupError):
            os.kill(int(os.pread(lock, 32, 0)), signal.SIGTERM if waited_s < STOP_GRACE_S else signal.SIGKILL)
        time.sleep(POLL_S)
    import asyncio

    from tidemill.agent.daemon import end_leftovers

    asyncio.run(end_leftovers(layout))


def relay(layout: Layout) -> None:
    connection = connect_to_agent(layout.directory)

    def send() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, READ_BYTES):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := connection.recv(READ_BYTES):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


def main(arguments: Sequence[str], code: str) -> None:
    """`code` is the hash of the archive's content."""
    if len(arguments) != 2 or arguments[0] not in ("start", "stop", "relay", "logout-check"):
        sys.exit(__doc__)
    command, layout = arguments[0], Layout(os.path.realpath(arguments[1]))
    try:
        if command == "start":
            start(layout, code)
        elif command == "stop":
            stop(layout)
        elif command == "logout-check":
            sys.stdout.write(foresee_logout_problem())
        else:
            relay(layout)
    except OSError as error:
        sys.exit(f"the agent could not {command}: {error}")
