"""Puts stand-ins in the place of the clock, threads, chance and I/O while the controller's code runs."""

import errno
import functools
import logging
import os
import secrets
import sqlite3
import sys
import time
from contextlib import contextmanager

# Importing it draws from `secrets`, so the planner's late import would change a process's first seed.
import numpy.random  # noqa: F401

from tests.simulation.controller.process import Killed
from tidemill.controller import runtime

_PACKAGE = "tidemill.controller."


class FullDiskError(sqlite3.OperationalError):
    def __init__(self):
        super().__init__("database or disk is full")


class SerialExecutor:
    def __init__(self, *_):
        self.map = map

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


@functools.cache
def _places_of(real):
    """Wherever the controller's modules have this object under its own name."""
    modules = [module for name, module in sys.modules.items() if name.startswith(_PACKAGE)]
    places = [(module, real.__name__) for module in modules if vars(module).get(real.__name__) is real]
    assert places, f"the controller no longer uses {real.__name__}"
    return places


class _BugHandler(logging.Handler):
    def __init__(self, clock):
        super().__init__(logging.ERROR)
        self._clock = clock

    def emit(self, record):
        error = record.exc_info and record.exc_info[1]
        if error and not isinstance(error, Killed) and not isinstance(error.__cause__, FullDiskError):
            self._clock.fail(error)


class Environment:
    """`stand_ins` maps what the controller imports to what it gets instead."""

    def __init__(self, clock, wall_clock, stand_ins):
        self.process = None  # whose code is running
        self.disk_is_full = False
        self._depth, self._saved = 0, []
        log = logging.getLogger("tidemill")
        self._patches = [
            (time, "time", wall_clock),
            (time, "monotonic", lambda: self.process.time() if self.process else clock.now),
            (time, "sleep", lambda for_s: self.process.block(for_s)),
            (os, "fsync", self._fsync),
            (secrets, "randbits", clock.random.getrandbits),
            (secrets, "token_hex", lambda count: clock.random.randbytes(count).hex()),
            # A tick each second would be most of the work, so SimulatedController says when one is due.
            (runtime, "TICK_S", float("inf")),
            (log, "handlers", [_BugHandler(clock)]),
            (log, "propagate", False),
            *((*place, fake) for real, fake in stand_ins.items() for place in _places_of(real)),
        ]

    @contextmanager
    def of(self, process):
        former, self.process = self.process, process
        if not self._depth:
            self._saved = [(owner, name, getattr(owner, name)) for owner, name, _ in self._patches]
            _assign(self._patches)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self.process = former
            if not self._depth:
                _assign(self._saved)

    def _fsync(self, descriptor):
        if self.disk_is_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _assign(values):
    for owner, name, value in values:
        setattr(owner, name, value)
