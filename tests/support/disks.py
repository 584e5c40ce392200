"""Small file systems that a test can really fill."""

import contextlib
import errno
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import require

MIB = 1 << 20


class SmallDisk:
    def __init__(self, path):
        self.path = Path(path)
        self._fillers = self.path / "fillers"
        self._fillers.mkdir()

    @property
    def free_mib(self):
        return shutil.disk_usage(self.path).free / MIB

    def fill(self, leaving_mib=0):
        """With nothing left, it takes the last byte."""
        with _until_full(), open(self._fillers / os.urandom(4).hex(), "wb", buffering=0) as file:
            while not leaving_mib or self.free_mib >= leaving_mib + 1:
                file.write(bytes(MIB))

    def use_up_inodes(self):
        with _until_full():
            for number in itertools.count():
                (self._fillers / f"empty-{number}").touch()

    def empty(self):
        for filler in self._fillers.iterdir():
            filler.unlink()


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise


@pytest.fixture
def small_disk(tmp_path_factory):
    """`small_disk(MIB)` mounts one, on `path` or on a new folder. Ask for it before what will use it."""
    with contextlib.ExitStack() as stack:

        def mount(size_mib, path=None):
            path = path or tmp_path_factory.mktemp("disk")
            path.mkdir(parents=True, exist_ok=True)
            command = [
                "mount",
                "-t",
                "tmpfs",
                "-o",
                f"size={size_mib}m,nr_inodes=2000,mode=700",
                "small",
                path,
            ]
            require(
                subprocess.run(command, capture_output=True).returncode == 0, "needs root, to mount a disk"
            )
            stack.callback(subprocess.run, ["umount", "--lazy", path], check=True)
            return SmallDisk(path)

        yield mount
