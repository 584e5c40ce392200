"""Records a release's home and backup as fixtures: `python -m tests.upgrades.record VERSION`.

First save its package, with `git archive TAG:src tidemill | xz > fixtures/VERSION/package.tar.xz`.
"""

import contextlib
import os
import sys
import tarfile
import tempfile

from tests.support import environment, eventually
from tests.support.homes import TempHome
from tests.upgrades.releases import FIXTURES, unpack_release

CONFIG = "pools:\n  here: {provider: local, cpus: 1, memory: 4GiB}\nretention: 3650d\n"
LEFT_OUT = ("local", "memos", "controller.log", "controller.lock", "start.lock", "controller.sock")


def record(version, folder):
    old = unpack_release(version, folder) | {"PATH": "/usr/bin:/bin"}
    with contextlib.closing(TempHome(folder, CONFIG, env=old)) as home:
        home.write("input.txt", "from the snapshot\n")
        table = home.write("grid.csv", "word\none\ntwo words\n")
        home.cli("token", "create", "ada", "--role", "admin")
        home.cli("wait", home.submit("--name", "made", "echo said; echo warned >&2; echo made > out.txt"))
        home.cli("wait", home.submit("--name", "broken", "echo failing; exit 3"), code=1)
        home.cli("wait", home.submit("--name", "sweep", "--each", table.name, "--", "echo", "{word}"))
        home.submit(
            "--name", "running", 'echo "attempt $TIDEMILL_ATTEMPT"; [ $TIDEMILL_ATTEMPT = 2 ] || sleep 600'
        )
        eventually(lambda: home.cli("logs", "running").stdout, "the job's start")
        options = ("--name", "waiting", "--after", "made", "--secret", "WORD", "--env", "COLOUR=blue")
        home.submit(*options, "cat input.txt out.txt; echo $WORD $COLOUR", env={"WORD": "sealed"})
        home.cli("backup", FIXTURES / version / "backup.tar.gz")
        home.cli("jobs", "--all", "--json", stdout=(FIXTURES / version / "jobs.json").open("w"))
    with tarfile.open(FIXTURES / version / "home.tar.gz", "w:gz") as archive:  # as after a power cut
        for path in sorted(home.path.iterdir()):
            if path.name not in LEFT_OUT:
                archive.add(path, path.name)


if __name__ == "__main__":
    environment.make_safe(os.environ)
    with tempfile.TemporaryDirectory() as scratch:
        record(sys.argv[1], scratch)
