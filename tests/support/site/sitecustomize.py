"""Installs the network guard in each Python process that has this folder on its PYTHONPATH.

It also sets the clock ahead by TIDEMILL_TEST_CLOCK_AHEAD_S, for tests of a long absence.
"""

import os
import time
from importlib.machinery import SourceFileLoader


def _install_guard():
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), "network_guard.py")
    guard = {"__name__": "network_guard"}
    exec(SourceFileLoader("network_guard", path).get_code("network_guard"), guard)
    guard["install"]()


def _set_clock_ahead(by_s):
    true_time = time.time
    time.time = lambda: true_time() + by_s


_install_guard()
if "TIDEMILL_TEST_CLOCK_AHEAD_S" in os.environ:
    _set_clock_ahead(float(os.environ["TIDEMILL_TEST_CLOCK_AHEAD_S"]))
