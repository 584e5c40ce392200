"""A container engine and an image for tests."""

import contextlib
import os
import shutil
import subprocess
import tarfile

import pytest

from tests.support.needs import require

IMAGE = "localhost/tidemill-test"
CONTAINERS_CONF = """
[containers]
netns = "none"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
"""
# Docker gives a container's user no passwd entry.
AS_STRICT_AS_DOCKER = """#!/bin/sh
[ "$1" != run ] || {{ shift; set -- run --passwd=false "$@"; }}
exec {podman} "$@"
"""


def podman(*arguments):
    return subprocess.run(["podman", *arguments], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def own_podman(folder):
    """Real Podman with a store of its own that holds IMAGE, and a Docker that has no server."""
    require(shutil.which("podman") and shutil.which("busybox"), "needs podman and busybox-static")
    require(os.geteuid() == 0, "needs root, to run Podman with these settings")
    (folder / "containers.conf").write_text(CONTAINERS_CONF)
    storage = (
        f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/graph"\nrunroot = "/tmp/podman-{os.getpid()}"\n'
    )
    (folder / "storage.conf").write_text(storage)
    with tarfile.open(folder / "image.tar", "w", dereference=True) as image:
        image.add(shutil.which("busybox"), "bin/busybox")
        for name in ("sh", "cat", "sleep", "chmod", "tail", "whoami"):
            link = tarfile.TarInfo(f"bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, "busybox"
            image.addfile(link)
    (folder / "bin").mkdir()
    (folder / "bin/podman").write_text(AS_STRICT_AS_DOCKER.format(podman=shutil.which("podman")))
    (folder / "bin/podman").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        patch.setenv("CONTAINERS_CONF", str(folder / "containers.conf"))
        patch.setenv("CONTAINERS_STORAGE_CONF", str(folder / "storage.conf"))
        patch.setenv("DOCKER_HOST", f"unix://{folder}/none")
        podman("import", folder / "image.tar", IMAGE)
        yield
    shutil.rmtree(f"/tmp/podman-{os.getpid()}", ignore_errors=True)
