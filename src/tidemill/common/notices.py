"""Where Tidemill says what it did or noticed unasked. The command line puts its own printer here."""

from __future__ import annotations

from collections.abc import Callable

PREFIX = "tidemill: "
# Begins a command's last message. Whoever starts a controller finds the cause of its failure by it.
ERROR_MARK = "error: "


def _log(text: str) -> None:
    import logging

    logging.getLogger("tidemill").warning("%s", text)


announce: Callable[[str], None] = _log
