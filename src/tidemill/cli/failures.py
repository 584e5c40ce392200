"""Turns whatever ends a command early into one message and an exit code."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from tidemill.cli.output import note
from tidemill.common import notices
from tidemill.model.errors import InputError, TidemillError

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_RUN_FAILED = 125  # the lower codes of `run` are the job's own
EXIT_INTERRUPTED = 128 + signal.SIGINT
EXIT_CLOSED_PIPE = 128 + signal.SIGPIPE


@contextmanager
def reported(ctx: click.Context) -> Iterator[None]:
    _prepare_streams()
    notices.announce = note
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except (click.ClickException, click.exceptions.Exit):
        raise
    except (KeyboardInterrupt, click.Abort):
        sys.exit(EXIT_INTERRUPTED)
    except BrokenPipeError:
        _discard_stdout()
        sys.exit(EXIT_CLOSED_PIPE)
    except Exception as error:
        if os.environ.get("TIDEMILL_DEBUG"):
            raise
        note(notices.ERROR_MARK + _describe(error))
        _discard_stdout()
        if isinstance(error, InputError):
            sys.exit(EXIT_BAD_INPUT)
        sys.exit(EXIT_RUN_FAILED if ctx.invoked_subcommand == "run" else EXIT_FAILED)


def _describe(error: Exception) -> str:
    if isinstance(error, TidemillError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return (
        f"{type(error).__name__}: {error}. This is a fault in Tidemill; "
        "run the command again with TIDEMILL_DEBUG=1 to see where."
    )


def _prepare_streams() -> None:
    """Text that the locale cannot encode, such as an odd file name, is escaped instead of fatal."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _discard_stdout() -> None:
    """Else Python's last flush of an unwritable stdout would print an error of its own."""
    with suppress(OSError, ValueError):
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
