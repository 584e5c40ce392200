"""Files to and from a task. After a broken connection, an upload or a download goes on where it was."""

from __future__ import annotations

import errno
import glob
import hashlib
import io
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from tidemill.client.sessions import Session
from tidemill.cluster.errors import UsageError
from tidemill.cluster.progress import TransferNotes
from tidemill.cluster.task_connection import TaskConnection
from tidemill.protocol import sessions, trees
from tidemill.protocol.framing import Frame
from tidemill.protocol.wire import Done

UPLOAD_WORD = "%upload"
_Frames = Callable[[sessions.Arrived | None], Iterable[Frame]]


def upload(connection: TaskConnection, local: str, remote: str | None, keep_existing: bool) -> None:
    local = os.path.expanduser(local)
    if not os.path.exists(local):
        raise FileNotFoundError(errno.ENOENT, "There is nothing to upload at", os.path.abspath(local))
    name = os.path.basename(os.path.abspath(local))
    name_in_folder = "" if os.path.isdir(local) or not remote else name
    _send(connection, remote or name, name_in_folder, keep_existing, partial(trees.pack, local))


def write(connection: TaskConnection, remote: str, content: bytes) -> None:
    def frames(arrived: sessions.Arrived | None) -> Iterator[Frame]:
        yield from trees.pack_file(io.BytesIO(content), sessions.TreeEntry("", False, None), arrived)
        yield Frame(sessions.EndOfData())

    _send(connection, remote, "", False, frames)


def _send(connection: TaskConnection, path: str, name: str, keep_existing: bool, frames: _Frames) -> None:
    upload_id, notes = os.urandom(8).hex(), TransferNotes(connection.task_name, f"uploading {path}")

    def send(session: Session) -> None:
        nonlocal keep_existing
        found = session.ask(sessions.Upload(path, name, keep_existing, upload_id), sessions.PathFound)
        if found.exists and keep_existing:
            return
        keep_existing = False  # what a second try finds there is the first one's
        for frame in frames(found.arrived):
            session.send(*frame)
            notes.count(len(frame.body))
        session.expect(Done)

    connection.use(send)


def download(connection: TaskConnection, remote: str, local: str | None) -> None:
    name = os.path.basename(os.path.normpath(remote))
    notes = TransferNotes(connection.task_name, f"downloading {remote}")
    unpacker: trees.Unpacker | None = None

    def fetch(session: Session) -> None:
        nonlocal unpacker
        try:
            if unpacker:
                session.send(sessions.Download(remote, unpacker.pause()))
            else:
                root = session.ask(sessions.Download(remote), sessions.TreeEntry)
                path = os.path.expanduser(local) if local else name
                place = path if root.is_folder else trees.place_of(path, name)
                unpacker = stack.enter_context(closing(trees.Unpacker(place)))
                unpacker.feed(Frame(root))
            while not unpacker.feed(frame := session.receive()):
                notes.count(len(frame.body))
        finally:
            if unpacker:
                unpacker.pause()

    with ExitStack() as stack:
        connection.use(fetch)


def exists(connection: TaskConnection, remote: str) -> bool:
    return connection.ask(sessions.FindPath(remote), sessions.PathFound).exists


def read(connection: TaskConnection, remote: str) -> bytes:
    def fetch(session: Session) -> bytes:
        if session.ask(sessions.Download(remote), sessions.TreeEntry).is_folder:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), remote)
        pieces = []
        while isinstance((frame := session.receive()).message, sessions.Data):
            pieces.append(frame.body)
        content = b"".join(pieces)
        if isinstance(frame.message, sessions.FileDigest):
            trees.check_file(frame.message, hashlib.sha256(content).hexdigest(), remote)
            session.expect(sessions.EndOfData)
        return content

    return connection.use(fetch)


def is_upload_line(line: str) -> bool:
    return line.split(None, 1)[:1] == [UPLOAD_WORD]


def read_upload_line(line: str) -> list[tuple[str, str | None]]:
    """The source and the target of each upload. A pattern's matches go into the target, as a folder."""
    try:
        _, source, *rest = shlex.split(line, comments=True)
        (target,) = rest or [""]
    except ValueError:
        raise UsageError(
            f"Write `{UPLOAD_WORD} SOURCE [TARGET]` on a line of its own, not {line!r}."
        ) from None
    source = os.path.expanduser(source)
    if os.path.exists(source) or not (matches := sorted(glob.glob(source))):
        return [(source, target or None)]
    return [(path, os.path.join(target, os.path.basename(os.path.abspath(path)))) for path in matches]
