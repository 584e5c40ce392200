import socket
import stat
import subprocess
import sys

import pytest

from tidemill.config import home as home_module
from tidemill.config.home import Home
from tidemill.model.errors import InputError


def test_the_home_comes_from_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TIDEMILL_HOME", str(tmp_path / "h"))
    assert Home.from_env().config_file == tmp_path / "h" / "config.yaml"
    monkeypatch.delenv("TIDEMILL_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Home.from_env() == Home(tmp_path / ".tidemill")


def test_ensure_closes_new_and_existing_folders(tmp_path):
    (tmp_path / "old").mkdir(mode=0o755)
    for name in ("old", "new/deep"):
        assert stat.S_IMODE(Home(tmp_path / name).ensure().path.stat().st_mode) == 0o700


def test_a_file_or_a_shared_folder_is_no_home(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o1777)
    for name in ("file", "shared"):
        with pytest.raises(InputError, match="Set TIDEMILL_HOME"):
            Home(tmp_path / name).ensure()


def test_a_short_home_holds_its_socket():
    assert str(Home("/h").socket_path) == "/h/controller.sock"


def test_a_long_home_has_one_usable_socket_however_it_is_reached(tmp_path, monkeypatch):
    home = Home(tmp_path / ("x" * 120)).ensure()
    (tmp_path / "link").symlink_to(home.path)
    path = home.socket_path
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert Home(tmp_path / "link").socket_path == path != Home(tmp_path / ("y" * 120)).socket_path
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
    path.unlink()
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


def test_a_socket_folder_that_others_can_enter_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(home_module, "SHORT_SOCKET_ROOT", tmp_path)
    home = Home(tmp_path / ("x" * 120))
    home.socket_path.parent.chmod(0o777)
    with pytest.raises(InputError, match="not a private folder"):
        _ = home.socket_path


def test_what_every_run_imports_needs_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules); import tidemill.config.home, tidemill.config.jobs.parsing;"
        "print({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "{'tidemill'}"
