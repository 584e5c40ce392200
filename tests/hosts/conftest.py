import contextlib

import pytest

from tests.support.homes import TempHome
from tests.testhosts.fixtures import new_lab

A100, T4 = ("NVIDIA A100-SXM4-40GB", 40960), ("Tesla T4", 15360)


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    """`small` has no GPU. `big` has four, of which the pool offers the last two, and is behind `small`."""
    with new_lab(tmp_path_factory) as lab:
        lab.add_host("small", sshd="MaxSessions 1")
        lab.add_host("big", gpus=[T4, T4, A100, A100], sshd="DisableForwarding yes", ProxyJump="small")
        yield lab


@pytest.fixture(scope="module")
def module_home(two_hosts, tmp_path_factory):
    hosts = [
        {"host": "small", "cpus": 2, "memory": "4GiB"},
        {"host": "big", "cpus": 4, "memory": "8GiB", "gpus": [2, 3]},
    ]
    with contextlib.closing(TempHome(tmp_path_factory.mktemp("h"), two_hosts.config(*hosts))) as home:
        yield home
