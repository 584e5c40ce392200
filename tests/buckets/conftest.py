import os
from pathlib import Path

import pytest

from tests.providers import toy


@pytest.fixture
def storage_home(make_home, s3):
    """Makes homes with `storage`, and a pool that counts as rented although its agents run here."""
    path = os.pathsep.join([str(Path(toy.__file__).with_name("startup")), os.environ["PYTHONPATH"]])

    def make(env=None, **keys):
        home = make_home(env={"PYTHONPATH": path, toy.RENTED_VARIABLE: "1", **(env or {})})
        rented = {"provider": "toy", "lab": str(home.path / "lab"), "hosts": ["ada", "bo"], "cpus": 2}
        here = {"provider": "local", "cpus": 2, "memory": "4GiB"}
        pools = {"pools": {"rented": rented, "here": here}, "queues": {"default": ["rented"]}}
        home.settings = {**pools, "storage": s3.url("shared"), **keys}
        home.configure(home.settings)
        (home.path / "lab").mkdir()
        return home

    return make
