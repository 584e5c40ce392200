"""Uploads, downloads and followed files, on a local pool."""

import contextlib
import os
import random
from pathlib import Path

import pytest

from tests.support import eventually
from tidemill.client.sessions import Session
from tidemill.cluster import progress
from tidemill.protocol import sessions, trees
from tidemill.protocol.framing import Frame, ProtocolError

ODD_NAME = "it's $(odd) \n é\udcff"


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def test_a_tree_goes_there_and_back(task, shared_home):
    shared_home.write("src/big", random.Random(1).randbytes(3_000_000))
    shared_home.write(f"src/deep/er/{ODD_NAME}", "odd")
    shared_home.write("src/empty")
    shared_home.write("src/go.sh", "#!/bin/sh\necho went\n").chmod(0o755)
    os.mkdir("src/hollow")
    os.symlink("go.sh", "src/link")
    expected = contents("src")
    os.symlink("..", "src/deep/loop")
    os.symlink("nowhere", "src/broken")
    os.mkfifo("src/pipe")
    task.run("cd /")
    for _ in range(2):
        task.upload("src/")
    assert contents(Path(task.taskdir, "src")) == expected
    assert task.run_and_capture_output(f"{task.taskdir}/src/go.sh") == "went\n"
    task.download("src", "back")
    assert contents("back") == expected
    task.download("src/go.sh")
    task.download("src/big", "back/hollow")
    assert os.access("go.sh", os.X_OK)
    assert Path("back/hollow/big").read_bytes() == expected["big"]


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_broken_transfer_goes_on_where_it_was(task, shared_home, monkeypatch, capsys, direction):
    there = Path(task.taskdir)
    source, target = (Path.cwd(), there) if direction == "upload" else (there, Path.cwd())
    (source / "tree/a").mkdir(parents=True)
    for name, megabytes in {"a/first": 8, "a.second": 40, "last": 0}.items():
        (source / "tree" / name).write_bytes(random.Random(name).randbytes(megabytes << 20))
    moved_mib, cuts_mib, count = 0, [36, 24], progress.TransferNotes.count
    opened = []

    def count_and_cut(notes, size_bytes):
        nonlocal moved_mib
        count(notes, size_bytes)
        moved_mib += size_bytes / (1 << 20)
        if cuts_mib and moved_mib > cuts_mib[-1]:
            cuts_mib.pop()
            opened[-1].close()

    send = Session.send
    monkeypatch.setattr(Session, "send", lambda own, *frame: opened.append(own) or send(own, *frame))
    monkeypatch.setattr(progress.TransferNotes, "count", count_and_cut)
    monkeypatch.setattr(progress, "NOTE_TRANSFER_EVERY_S", 0)
    getattr(task, direction)("tree")
    assert not cuts_mib
    assert contents(target / "tree") == contents(source / "tree")
    assert moved_mib < 48 + 16  # beginning the large file again would add more
    assert f"{direction}ing tree: 8 MiB so far, at " in capsys.readouterr().err


@pytest.mark.parametrize("change", ["edit", "shorten", "delete"])
def test_a_file_that_changes_during_a_break_is_never_patched_together(tmp_path, change):
    source, size = tmp_path / "source", sessions.CHUNK_BYTES
    source.mkdir()
    (source / "file").write_bytes(b"a" * 3 * size)
    with contextlib.closing(trees.Unpacker(str(tmp_path / "copy"))) as unpacker:
        for frame in list(trees.pack(str(source)))[:4]:
            unpacker.feed(frame)
        arrived = unpacker.pause()
        assert (arrived.size_bytes, contents(tmp_path / "copy")) == (2 * size, {})
        (source / "file").write_bytes(b"b" * 3 * size if change == "edit" else b"a" * size)
        if change == "delete":
            (source / "file").unlink()
        assert [unpacker.feed(frame) for frame in trees.pack(str(source), arrived)][-1]
    assert contents(tmp_path / "copy") == contents(source)


def test_a_file_that_is_damaged_on_the_way_never_appears(tmp_path):
    (tmp_path / "source").write_text("right")
    entry, data, digest, _ = trees.pack(str(tmp_path / "source"))
    with contextlib.closing(trees.Unpacker(str(tmp_path / "copy"))) as unpacker:
        unpacker.feed(entry)
        unpacker.feed(data._replace(body=b"wrong"))
        with pytest.raises(OSError, match="damaged on the way"):
            unpacker.feed(digest)
    assert contents(tmp_path) == {"source": b"right"}


def test_where_an_upload_lands(task, shared_home):
    for name in ("a.py", "b.py", "c d.txt"):
        shared_home.write(name, name)
    task.upload(Path("a.py").absolute())
    task.upload("a.py", "new/folder/renamed")
    task.upload("b.py", "new")
    task.upload("b.py", "a.py", dont_overwrite=True)
    task.upload("b.py", "fresh", dont_overwrite=True)
    task.run("%upload 'c d.txt'")
    task.run("  %upload a.py other.py  # why")
    task.run("%upload *.py code")
    files = {name: text.decode() for name, text in contents(task.taskdir).items() if text}
    assert files == {
        **dict.fromkeys(["a.py", "new/folder/renamed", "other.py", "code/a.py"], "a.py"),
        **dict.fromkeys(["new/b.py", "fresh", "code/b.py"], "b.py"),
        "c d.txt": "c d.txt",
    }


def test_text_files_and_their_errors(task, shared_home):
    task.file_write(ODD_NAME, "é\r\n")
    assert (task.file_read(ODD_NAME), task.file_exists(ODD_NAME)) == ("é\r\n", True)
    assert not task.file_exists("absent")
    task.run("touch secret; chmod 600 secret; mkdir folder")
    task.file_write("secret", "x")
    assert Path(task.taskdir, "secret").stat().st_mode & 0o777 == 0o600
    mine = shared_home.write("absent", "mine")
    for call in (task.file_read, task.download, lambda name: task.upload(f"also-{name}")):
        with pytest.raises(FileNotFoundError, match="absent"):
            call("absent")
    assert mine.read_text() == "mine"
    with pytest.raises(IsADirectoryError):
        task.file_read("folder")
    with pytest.raises(IsADirectoryError):
        task.file_write("folder", "x" * 10_000_000)
    assert task.file_read("secret") == "x"


def test_a_streamed_file_is_created_and_followed_from_the_same_byte(task, shared_home, capsys):
    seen = []

    def has_printed(text):
        eventually(lambda: seen.append(capsys.readouterr().out) or "".join(seen) == text, lambda: seen)

    task.stream_file("logs/out.txt", sync=False)
    assert task.file_exists("logs/out.txt")
    task.run("echo one >>logs/out.txt")
    has_printed("one\n")
    shared_home.kill_controller()
    task.run("echo two >>logs/out.txt")
    has_printed("one\ntwo\n")
    task.run("echo 3 >logs/new; mv logs/new logs/out.txt")
    has_printed("one\ntwo\n3\n")


@pytest.mark.parametrize("path", ["../out", "/out", "a/../../out", "a//b"])
def test_a_tree_cannot_lead_out_of_its_folder(tmp_path, path):
    with pytest.raises(ProtocolError):
        trees.Unpacker(str(tmp_path / "root")).feed(Frame(sessions.TreeEntry(path, False, 0o644)))


def test_a_transfer_that_is_cut_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with contextlib.closing(trees.Unpacker(str(tmp_path / "file"))) as unpacker:
        unpacker.feed(Frame(sessions.TreeEntry("", False, 0o644)))
        unpacker.feed(Frame(sessions.Data(), b"half"))
    assert contents(tmp_path) == {"file": b"old"}
