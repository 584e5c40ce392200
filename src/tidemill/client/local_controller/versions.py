"""Notices a controller that runs other code than this client: replaces it if that is safe, or names it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from tidemill.client.local_controller import starting
from tidemill.common import notices
from tidemill.config.build_info import BuildInfo, is_outdated, release_of, this_build
from tidemill.config.home import Home
from tidemill.model.errors import TidemillError
from tidemill.version import __version__

FIRST_VERSION = "0.1.0"  # the only one that does not name its build


def describe(theirs: BuildInfo | None, ours: BuildInfo | None = None) -> str:
    """How a controller differs from this client, as the end of a sentence. Empty if it does not."""
    version = theirs.version if theirs else FIRST_VERSION
    if theirs is None or version != __version__:
        age = "older" if release_of(version) < release_of(__version__) else "newer"
        return f"runs Tidemill {version}, which is {age} than this client's {__version__}"
    ours = ours or this_build(theirs)
    if theirs.checksum == ours.checksum:
        return ""
    return f"runs another build of Tidemill {version} ({theirs.checksum}) than this client ({ours.checksum})"


@functools.cache
def name_server(url: str, theirs: BuildInfo | None) -> None:
    """Once for each process. A later release serves earlier clients, so that is no news."""
    is_newer = theirs and release_of(theirs.version) > release_of(__version__)
    if not is_newer and (difference := describe(theirs)):
        notices.announce(
            f"The server at {url} {difference}, and may lack options. Upgrade it and restart it."
        )


def update_controller(
    home: Home, hidden_variables: Collection[str], ask: Callable[[], BuildInfo | None]
) -> None:
    """`ask` gives the build of the controller that runs at that moment."""
    theirs = ask()
    ours = this_build(theirs)
    if not is_outdated(theirs, ours):
        return
    from tidemill.client.local_controller.restarting import replace_controller

    difference = describe(theirs, ours)
    try:
        if replace_controller(
            home, hidden_variables, lambda: starting.is_running(home) and is_outdated(ask(), ours)
        ):
            version = theirs.version if theirs else FIRST_VERSION
            notices.announce(f"Replaced a controller of an older build ({version}). Its jobs go on.")
    except TidemillError as error:
        if not starting.is_running(home):
            raise
        notices.announce(f"The controller {difference}, and was not replaced. {error}")
