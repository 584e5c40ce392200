"""Retires the home that a backup was made of, if it is still on this machine."""

from __future__ import annotations

import os

import psutil

from tidemill.client import starting
from tidemill.client.connection import Connection
from tidemill.client.restarting import has_exited, stop_controller
from tidemill.config.home import Home
from tidemill.controller import identity
from tidemill.model.errors import ConflictError, TidemillError
from tidemill.providers.base import Owner, ProviderError
from tidemill.providers.local import LocalProvider


def retire_predecessor(unpacked: Home, successor: Home) -> None:
    """Rented machines are taken over later, but local jobs can only be reached through the old folder."""
    folder, saved = identity.last_folder(unpacked), identity.read_identity(unpacked)
    if folder is None or saved is None:
        return
    old = Home(folder)
    if old == successor or not identity.holds(old, saved.home_id):
        _wait_for_agents(old)
        return
    if starting.is_running(old):
        jobs = Connection(old, autostart=False).get("/status")["jobs"]
        if jobs["queued"] or jobs["running"]:
            raise ConflictError(
                f"The home that was saved, {old.path}, is still at work. To look into the backup, add "
                "--as-copy. To replace that home, first run `tidemill controller stop` on it."
            )
    with starting.turn_to_start(old):
        stop_controller(old)
        nodes = LocalProvider(Owner(saved.home_id, old.path))
        try:
            nodes.terminate([machine.instance_id for machine in nodes.machines()])
        except ProviderError as error:
            raise TidemillError(f"The local jobs of {old.path} must end first: {error}.") from None
        identity.mark_superseded(old, f"its backup was restored into {successor.path}")


def _wait_for_agents(lost: Home) -> None:
    """A local agent whose folder has gone ends its jobs and itself, within seconds."""
    for process in psutil.process_iter(["cmdline"]):
        archives = [word for word in process.info["cmdline"] or () if word.endswith(".pyz")]
        for archive in archives:
            is_lost = archive.startswith(f"{lost.path}/local/") and not os.path.exists(archive)
            if is_lost and not has_exited(process.pid):
                raise ConflictError(f"Process {process.pid} still runs jobs of the lost home. End it first.")
