"""The environment that every test starts from: nothing in it leads to a real account or service."""

import os
from pathlib import Path

DEAD_URL = "http://127.0.0.1:9"
GUARD_FOLDER = str(Path(__file__).parent / "site")

_FOREIGN_PREFIXES = ("AWS_", "BOTO_", "TIDEMILL_", "CLEARML_", "TRAINS_", "RAY_", "DASK_")
_OWN_PREFIX = "TIDEMILL_TEST_"
_SAFE_VALUES = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": DEAD_URL,
    "AWS_ENDPOINT_URL": DEAD_URL,
    "TIDEMILL_ADDRESS_URL": DEAD_URL,
    "RAY_USAGE_STATS_ENABLED": "0",
    "UV_PYTHON_DOWNLOADS": "never",
    "no_proxy": "*",
}


def make_safe(environ):
    """Drop the developer's own settings from `environ`, and put harmless ones in their place."""
    for name in list(environ):
        if name.startswith(_FOREIGN_PREFIXES) and not name.startswith(_OWN_PREFIX):
            del environ[name]
    environ.update(_SAFE_VALUES)
    others = [p for p in environ.get("PYTHONPATH", "").split(os.pathsep) if p and p != GUARD_FOLDER]
    environ["PYTHONPATH"] = os.pathsep.join([GUARD_FOLDER, *others])
