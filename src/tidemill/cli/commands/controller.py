"""`controller status`, `stop` and `restart`."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from urllib.parse import urlsplit

import click

from tidemill.cli.output import json_option, note, print_json, say
from tidemill.client.connection import Connection, LinkError
from tidemill.client.local_controller import versions
from tidemill.client.local_controller.restarting import restart_controller, stop_controller
from tidemill.client.local_controller.starting import StoppedError
from tidemill.client.local_controller.stopping import PROBE_TIMEOUT_S
from tidemill.config.build_info import is_outdated, release_of, this_build
from tidemill.config.home import Home
from tidemill.config.lock_holder import is_in_background, lock_holder
from tidemill.model.errors import InputError, UnavailableError
from tidemill.version import __version__


@dataclass
class ControllerView:
    where: str  # "here", or a server's host
    home: str | None
    running: bool = False
    pid: int | None = None
    home_id: str | None = None
    background: bool | None = None  # False for a `tidemill serve`
    version: str | None = None
    build: str | None = None
    client_version: str = __version__
    outdated: bool = False  # older than this client


@click.group()
def controller() -> None:
    """Look at, stop or restart the controller. Running jobs go on meanwhile."""


@controller.command()
@json_option
def status(as_json: bool) -> None:
    """Say whether a controller runs, where, and which version. This starts and replaces none."""
    connection = Connection(autostart=False)
    view = _controller_view(connection)
    if as_json:
        print_json(view)
    elif not view.running:
        say(f"No controller is running for {view.home}. The next command that needs one starts it.")
    else:
        place = f"at {connection.url}" if connection.url else f"here, for {view.home}"
        how = ", from `tidemill serve`" if view.background is False else ""
        say(f"The controller runs {place}: Tidemill {view.version}, process {view.pid}{how}.")
        if not connection.url and (difference := versions.describe(connection.build)):
            cure = "`tidemill controller restart`" if view.background else "Restarting `tidemill serve`"
            say(f"It {difference}." + (f" {cure} replaces it." if view.outdated else ""))


@controller.command()
@json_option
def stop(as_json: bool) -> None:
    """Stop the controller, and leave jobs running. To end them and the machines too, use `down`.

    The next command that needs a controller starts one, and so does one that is following a job.
    """
    pid = stop_controller(_own_home("stop"))
    note(
        f"Stopped the controller (process {pid}). Running jobs go on."
        if pid
        else "No controller was running."
    )
    if as_json:
        print_json({"stopped": pid is not None, "pid": pid})


@controller.command()
@json_option
def restart(as_json: bool) -> None:
    """Replace the controller with one of this version, which gets this shell's environment."""
    home = _own_home("restart")
    connection = Connection(home, autostart=False)
    with contextlib.suppress(UnavailableError):  # one that hangs is restarted too
        version = _controller_view(connection).version
        if version and release_of(version) > release_of(__version__):
            raise InputError(f"The controller runs Tidemill {version}, which is newer. Upgrade this one.")
    restart_controller(home)
    view = _controller_view(Connection(home, autostart=False))
    note(f"The controller now runs Tidemill {view.version}, as process {view.pid}.")
    if as_json:
        print_json(view)


def _own_home(command: str) -> Home:
    connection = Connection(autostart=False)
    if connection.url:
        raise InputError(f"Run `tidemill controller {command}` on the server itself, without TIDEMILL_URL.")
    return connection.home


def _controller_view(connection: Connection) -> ControllerView:
    url, home = connection.url, connection.home
    view = (
        ControllerView(urlsplit(url).hostname or url, None) if url else ControllerView("here", str(home.path))
    )
    try:
        reply = connection.call("GET", "/status", timeout_s=PROBE_TIMEOUT_S, resend=False)
    except StoppedError:
        return view
    except LinkError as error:
        raise connection.unreachable(error) from None
    theirs = connection.build
    view.running, view.pid = True, reply["pid"]
    view.home_id, view.version = reply["home_id"], reply["version"]
    view.build = theirs.checksum if theirs else None
    if url:
        view.outdated = release_of(reply["version"]) < release_of(__version__)
    else:
        view.outdated = is_outdated(theirs, this_build(theirs))
        view.background = is_in_background(process) if (process := lock_holder(home)) else None
    return view
