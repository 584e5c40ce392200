import mmap
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import require
from tidemill.client.folder_cache import FolderCache
from tidemill.client.snapshots import snapshot as snapshot_module
from tidemill.client.snapshots import walk
from tidemill.client.snapshots.snapshot import take_snapshot
from tidemill.config.home import Home
from tidemill.files.blobs import file_digest
from tidemill.model.errors import InputError


def snapshot(home, folder=None):
    return take_snapshot(folder or home.work, Home(home.path))


def files(home, folder=None):
    return {entry.path for entry in snapshot(home, folder).manifest.entries if entry.kind != "folder"}


PATTERNS = [
    *[
        "*.log",
        "!*.log",
        "a",
        "a/",
        "/a",
        "!a",
        "!a/",
        "b/*",
        "!b/c",
        "**/c",
        "a/**",
        "a/**/x.log",
        "*",
        "!*/",
    ],
    *[
        "?",
        "[ab]",
        "[!a]",
        "[a-c]/",
        "x.[[:alpha:]]og",
        "\\#d",
        "#d",
        "e f ",
        "e\\ f",
        "**",
        "a/b/",
        "/*.log",
    ],
    *["[", "[z-a]", "**/b/**", "a**", "*/c", "", "!", "/", "b/**/"],
]


def test_ignore_files_mean_what_they_mean_to_git(home):
    require(shutil.which("git"), "needs git")
    folders = ["", "a/", "a/b/", "a/b/a/", "b/"]
    for folder in folders:
        for name in ("x.log", "c", "#d", "e f", "keep.py"):
            home.write(folder + name)
    subprocess.run(["git", "init", "-q"], check=True)
    rng = random.Random(1)
    for _ in range(150):
        rules = {folder: rng.sample(PATTERNS, rng.randrange(4)) for folder in folders[:3]}
        for folder, lines in rules.items():
            home.write(f"{folder}.gitignore", "\n".join(lines).encode())
        listed = subprocess.check_output(["git", "ls-files", "-zo", "--exclude-per-directory=.gitignore"])
        assert files(home) == set(filter(None, listed.decode().split("\0"))), rules


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tidemillignore_outranks_gitignore(home, encoding):
    home.write(".gitignore", "data/\n*.tmp\n")
    home.write(".tidemillignore", "!data/\r\nnotes.md\r\n.*ignore\r\n".encode(encoding))
    for name in ("data/set.csv", "data/x.tmp", "notes.md", "train.py"):
        home.write(name)
    assert files(home) == {"data/set.csv", "train.py"}


def test_the_surrounding_repository_applies_unless_it_ignores_the_workdir(home):
    home.write(".git/info/exclude", "private\n")
    home.write(".gitignore", "*.pt\n/scratch\n")
    for name in ("sub/a.py", "sub/a.pt", "sub/private", "scratch/a.pt"):
        home.write(name)
    assert files(home, home.work / "sub") == {"a.py"}
    assert files(home, home.work / "scratch") == {"a.pt"}


def test_environments_repositories_sockets_and_the_home_stay_behind(home):
    for name in (".git/HEAD", "sub/.git", "any/pyvenv.cfg", "conda/conda-meta/x", "venv/mine.py", "tm/key"):
        home.write(name)
    os.mkfifo("pipe")
    taken = take_snapshot(home.work, Home(home.work / "tm"))
    assert set(taken.manifest.by_path) == {"sub", "venv", "venv/mine.py"}
    with pytest.raises(InputError, match="own home"):
        take_snapshot(home.work, Home(home.work))


def test_only_large_skipped_things_are_named(home):
    home.write(".gitignore", "data\nsmall\n*.bin")
    home.write("small/x")
    for name in ("data/deep/x", "weights.bin"):
        os.truncate(home.write(name), walk.LARGE_BYTES)
    assert snapshot(home).listing.large_skipped == ["data/", "weights.bin"]


def test_an_oversized_workdir_is_refused_unread(home, monkeypatch):
    os.truncate(home.write("data/huge"), walk.MAX_SNAPSHOT_BYTES + 1)
    monkeypatch.setattr(snapshot_module, "_first_bytes", None)
    with pytest.raises(InputError, match=r"10 GiB.* in data\..*tidemillignore"):
        snapshot(home)


def test_settled_files_are_read_once_and_an_edit_that_restores_the_time_is_seen(home, monkeypatch):
    monkeypatch.setattr(snapshot_module, "STABLE_AFTER_NS", -(10**9))
    monkeypatch.setattr(snapshot_module, "tmpfs_devices", set)
    path = home.write("a", "one")
    first = snapshot(home)
    with monkeypatch.context() as unreadable:
        unreadable.setattr(snapshot_module, "_first_bytes", None)
        assert snapshot(home).digest == first.digest
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert snapshot(home).manifest.by_path["a"].digest == file_digest(path)


def test_nothing_on_tmpfs_is_cached_so_an_edit_through_mmap_is_seen(home, monkeypatch):
    require(os.path.isdir("/dev/shm"), "needs the tmpfs at /dev/shm")
    monkeypatch.setattr(snapshot_module, "STABLE_AFTER_NS", -(10**9))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        home.work = Path(folder)
        path = home.write("a", "one")
        snapshot(home)
        assert not FolderCache(Home(home.path), "digests", home.work.resolve()).load()
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
            view[0] ^= 1
        assert snapshot(home).manifest.by_path["a"].digest == file_digest(path)


def test_the_setup_key_follows_dependencies_and_not_code(home):
    keys = []
    for name in ("requirements.txt", "train.py", "uv.lock", "sub/requirements-dev.txt"):
        home.write(name, "x")
        keys.append(snapshot(home).setup_key)
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3
