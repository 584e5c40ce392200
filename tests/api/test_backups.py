import io
import stat
import tarfile

import pytest

from tidemill.api.backups.archive import back_up, restore_into
from tidemill.config.home import Home
from tidemill.controller.runtime import Controller
from tidemill.model.errors import InputError


def test_a_backup_of_a_running_home_brings_back_history_files_tokens_and_identity(home, make_home):
    job = home.client.submit("echo said; echo made > out.txt")
    job.wait()
    home.cli("token", "create", "ada")
    home_id, archive = home.client.status().home_id, home.work / "saved.tar.gz"
    home.cli("backup", archive)
    assert stat.S_IMODE(archive.stat().st_mode) == 0o600
    home.client.down()

    new = make_home()
    new.cli("restore", archive)
    assert new.client.status().home_id == home_id
    assert new.cli("logs", job.id).stdout == "said\n"
    new.client.job(job.id).fetch(new.work)
    assert (new.work / "out.txt").read_text() == "made\n"
    assert "ada" in new.cli("token", "list").stdout
    assert "already running" in new.cli("restore", archive, code=1).stderr


@pytest.fixture
def saved(tmp_path):
    home = Home(tmp_path / "old")
    Controller.open(home).close()
    (home.blobs_dir / ("0" * 64)).write_bytes(b"x" * 5000)
    back_up(home, tmp_path / "saved.tar", with_job_files=True)
    return tmp_path / "saved.tar"


def test_a_restore_never_replaces_a_home(saved, tmp_path):
    with pytest.raises(InputError, match="already holds"):
        restore_into(Home(tmp_path / "old"), saved)


def test_job_files_can_be_left_out(saved, tmp_path):
    back_up(Home(tmp_path / "old"), tmp_path / "small.tar", with_job_files=False)
    with tarfile.open(saved) as whole, tarfile.open(tmp_path / "small.tar") as small:
        assert set(whole.getnames()) - set(small.getnames()) == {"blobs/" + "0" * 64}


def test_a_cut_archive_restores_nothing(saved, tmp_path):
    with tarfile.open(saved) as archive:
        last_header = archive.getmembers()[-1].offset
    content, home = saved.read_bytes(), Home(tmp_path / "new")
    for length in (0, 700, last_header):
        saved.write_bytes(content[:length])
        with pytest.raises(InputError, match="Cannot restore"):
            restore_into(home, saved)
        assert list(home.path.iterdir()) == [home.lock_file]


@pytest.mark.parametrize(("name", "kind"), [("../../../out", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)])
def test_only_plain_files_inside_the_home_are_unpacked(tmp_path, name, kind):
    with tarfile.open(tmp_path / "odd.tar", "w") as archive:
        member = tarfile.TarInfo(name)
        member.type = kind
        archive.addfile(member, io.BytesIO())
    with pytest.raises(InputError, match="plain"):
        restore_into(Home(tmp_path / "new"), tmp_path / "odd.tar")
    assert not (tmp_path / "out").exists()
