"""Commands on a task: in its lasting shell, or in a shell of their own."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace

from tidemill.client.sessions import Session, SessionLostError
from tidemill.cluster.errors import CommandError, CommandTimeoutError, TaskLostError, UsageError
from tidemill.cluster.progress import OutputPrinter
from tidemill.cluster.task_connection import RECONNECT_TIMEOUT_S, TaskConnection
from tidemill.protocol import sessions
from tidemill.protocol.wire import Done

MAX_COMMAND_BYTES = 4 << 20
MAX_COLLECTED_BYTES = 64 << 20
MIN_RECONNECT_TIMEOUT_S = 10.0  # with a broken connection, however soon the command's own time is up
LAST_OUTPUT_BYTES = 4 << 10


def check_text(text: object) -> str:
    if not isinstance(text, str):
        raise UsageError(f"A command is one string of shell text, not {text!r:.100}.")
    if "\0" in text or len(os.fsencode(text)) > MAX_COMMAND_BYTES:
        raise UsageError(
            f"A command has no NUL byte and at most {MAX_COMMAND_BYTES >> 20} MiB. Upload a file."
        )
    return text


def run_in_shell(connection: TaskConnection, request: sessions.RunCommand, ignore_errors: bool) -> bytes:
    """Returns what was captured. Asking again with the same id waits, and never repeats the command."""
    wait_s, began = request.wait_s, time.monotonic()

    def ask(session: Session) -> tuple[sessions.CommandState, bytes]:
        left_s = None if wait_s is None else max(0.0, began + wait_s - time.monotonic())
        session.send(replace(request, wait_s=left_s))
        pieces = []
        while not isinstance((frame := session.receive()).message, sessions.CommandState):
            pieces.append(frame.body)
        return frame.message, b"".join(pieces)

    timeout_s = max(MIN_RECONNECT_TIMEOUT_S, min(wait_s or RECONNECT_TIMEOUT_S, RECONNECT_TIMEOUT_S))
    state, captured = connection.use(ask, timeout_s)
    details = connection.task_name, request.text, state.exit_code, state.last_output
    what = "the install script" if request.script == sessions.INSTALLER else "the command"
    is_late = wait_s is not None and time.monotonic() - began >= wait_s
    if state.state == sessions.WITHDRAWN and is_late:
        raise CommandTimeoutError(
            *details, f"timed out after {wait_s:g} s, and will not run, as {state.note}"
        )
    if state.state == sessions.WITHDRAWN:
        raise CommandError(*details, f"{what} did not run, as {state.note}")
    if wait_s is None:
        return b""
    if state.state != sessions.ENDED:
        raise CommandTimeoutError(
            *details, f"timed out after {wait_s:g} s; it goes on, unless you call interrupt()"
        )
    if state.exit_code and not ignore_errors:
        raise CommandError(*details, f"{what} failed with exit code {state.exit_code}")
    if state.note:
        raise CommandError(*details, f"{what} ended, but {state.note}")
    return captured


def run_and_print(connection: TaskConnection, text: str, ignore_errors: bool) -> None:
    printers = {sessions.STDOUT: OutputPrinter(), sessions.STDERR: OutputPrinter(to_stderr=True)}
    _run_apart(connection, text, ignore_errors, lambda stream, data: printers[stream].print(data))


def run_and_collect(connection: TaskConnection, text: str, ignore_errors: bool) -> tuple[str, str]:
    """Returns its stdout and stderr."""
    outputs = {sessions.STDOUT: bytearray(), sessions.STDERR: bytearray()}

    def collect(stream: int, data: bytes) -> None:
        outputs[stream] += data
        if len(outputs[stream]) > MAX_COLLECTED_BYTES:
            raise UsageError(f"{text:.200} printed over {MAX_COLLECTED_BYTES >> 20} MiB. Write to a file.")

    _run_apart(connection, text, ignore_errors, collect)
    stdout, stderr = (output.decode(errors="replace") for output in outputs.values())
    return stdout, stderr


def _run_apart(
    connection: TaskConnection, text: str, ignore_errors: bool, on_output: Callable[[int, bytes], None]
) -> None:
    task = connection.task_name

    def run(session: Session) -> tuple[int, bytes]:
        session.ask(sessions.OpenTask(), sessions.TaskFacts)  # up to here, a broken connection is mended
        last = b""
        try:
            session.ask(sessions.Spawn(["bash", "-c", text]), Done)
            session.send(sessions.EndOfData())
            while isinstance((frame := session.receive()).message, sessions.Data):
                on_output(frame.message.stream, frame.body)
                last = (last + frame.body)[-LAST_OUTPUT_BYTES:]
        except SessionLostError as error:
            raise TaskLostError(f"Task {task}: {error}, which ends a streamed command: {text:.200}") from None
        return frame.message.exit_code if isinstance(frame.message, sessions.ProcessExited) else 1, last

    exit_code, last_output = connection.use(run)
    if exit_code and not ignore_errors:
        raise CommandError(task, text, exit_code, last_output.decode(errors="replace"))
