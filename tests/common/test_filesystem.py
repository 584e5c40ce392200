import errno
import os
import stat

import pytest

from tidemill.common.filesystem import create_atomically, remove_tree, try_lock, write_atomically


@pytest.fixture
def syncs(monkeypatch, tmp_path):
    """For each sync: whether it was of a folder, and what the file `target` held then."""
    seen = []

    def record(descriptor):
        seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / "target").read_text()))

    monkeypatch.setattr(os, "fsync", record)
    (tmp_path / "target").write_text("old")
    return seen


def test_content_is_synced_before_the_rename_and_the_folder_after_it(tmp_path, syncs):
    write_atomically(tmp_path / "target", "new")
    assert syncs == [(False, "old"), (True, "new")]


def test_syncing_can_be_left_out(tmp_path, syncs):
    write_atomically(tmp_path / "target", b"new", sync=False)
    assert (syncs, (tmp_path / "target").read_text()) == ([], "new")


@pytest.mark.parametrize(("options", "mode"), [({}, 0o600), ({"mode": 0o755}, 0o755)])
def test_the_mode_does_not_depend_on_the_umask(tmp_path, options, mode):
    umask = os.umask(0o077 if options else 0)
    try:
        write_atomically(tmp_path / "target", "", **options)
    finally:
        os.umask(umask)
    assert stat.S_IMODE((tmp_path / "target").stat().st_mode) == mode


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "full")

    (tmp_path / "folder").mkdir()
    target = tmp_path / "folder/target"
    target.write_text("old")
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(OSError, match="full"):
        write_atomically(target, "new")
    assert [path.read_text() for path in target.parent.iterdir()] == ["old"]


def test_creating_never_replaces_a_file(tmp_path):
    (tmp_path / "folder").mkdir()
    for content in ("first", "second"):
        create_atomically(tmp_path / "folder/key", content)
    assert [path.read_text() for path in (tmp_path / "folder").iterdir()] == ["first"]


def test_a_lock_keeps_others_out_until_it_is_closed(tmp_path):
    with open(tmp_path / "lock", "w") as second:
        with open(tmp_path / "lock") as first:
            assert try_lock(first.fileno())
            assert not try_lock(second.fileno(), shared=True)
        assert try_lock(second.fileno())


def test_a_read_only_tree_is_removed_but_not_what_it_links_to(tmp_path):
    (tmp_path / "kept").mkdir(0o500)
    (tmp_path / "tree/inner").mkdir(parents=True)
    (tmp_path / "tree/inner/link").symlink_to(tmp_path / "kept")
    (tmp_path / "tree/inner").chmod(0o500)
    remove_tree(tmp_path / "tree")
    assert not (tmp_path / "tree").exists()
    assert stat.S_IMODE((tmp_path / "kept").stat().st_mode) == 0o500
