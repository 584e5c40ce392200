"""The script that each rank runs: `python runner.py ENGINE -- COMMAND...`."""

import importlib
import os
import sys
import types

# The folder becomes a package and leaves the path, so that its files never hide the user's modules.
_PACKAGE = "tidemill_engines"

if __name__ == "__main__":
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    sys.modules[_PACKAGE].__path__ = [folder]
    importlib.import_module(f"{_PACKAGE}.main").main(sys.argv[1], sys.argv[3:])
