"""Backs the home up, loses it some time later, and puts the backup in its place."""

import sqlite3
import time

from tests.simulation.cloud import BY_FAULT
from tidemill.controller.home import home_disk, ownership
from tidemill.model.machines import MachineState


class Backup:
    def __init__(self, world, workload):
        self._world, self._workload, shell = world, workload, world.shell
        self._accepted, self._restores = list(workload.accepted), world.restores
        self._files = {path: path.read_bytes() for path in _files_of(shell.home)}
        self._store = sqlite3.connect(":memory:")
        shell.store.database._connection.backup(self._store)

    def restore(self, *, by_command):
        """`tidemill restore` runs on a new machine. Otherwise the files were put back by hand."""
        world, shell = self._world, self._world.shell
        # Mere files from before another restore rightly give way to the home that it made.
        by_command = by_command or world.restores > self._restores
        shell.end_process()
        for path in _files_of(shell.home):
            path.unlink()
        for path, content in self._files.items():
            path.write_bytes(content)
        self._store.backup(shell.store.database._connection)
        self._store.close()
        for instance in list(world.host.alive.values()) if by_command else ():
            instance.agent.lose_power()
            world.host.shut_down(instance, MachineState.SHUTTING_DOWN, BY_FAULT)
        with shell.environment.of(None):
            ownership.mark_restored(shell.home, shell.store, time.time(), raise_epoch=by_command)
        self._workload.accepted = self._accepted
        world.forget_history()
        world.agenda.after(1 + shell.downtime_s(), shell.start)


def _files_of(home):
    return [*home.path.glob("*.json"), *home.path.glob(home_disk.DOWN_FILE)]
