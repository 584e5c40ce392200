"""Where one controller keeps everything. Every command imports this, so it stays light."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from tidemill.common.caches import home_from_env
from tidemill.model.errors import InputError

# A socket's address holds 104 bytes on macOS and 108 on Linux.
MAX_SOCKET_PATH_BYTES = 100
# Not TMPDIR, which differs between a login shell, cron and a service.
SHORT_SOCKET_ROOT = Path("/tmp")
PRIVATE_MODE = 0o700


class Home:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Resolved, so that every spelling of one folder finds the same controller.
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self.config_file = self.path / "config.yaml"
        self.lock_file = self.path / "controller.lock"
        self.store_file = self.path / "state.db"
        self.controller_log = self.path / "controller.log"
        self.blobs_dir = self.path / "blobs"
        self.logs_dir = self.path / "logs"
        self.pools_dir = self.path / "pools"

    @classmethod
    def from_env(cls) -> Home:
        return cls(home_from_env())

    def ensure(self) -> Home:
        """Makes the folder if need be, and closes it to other users."""
        try:
            self.path.mkdir(mode=PRIVATE_MODE, parents=True, exist_ok=True)
            mode = self.path.stat().st_mode
            if mode & stat.S_ISVTX:
                raise InputError(f"{self.path} is a shared folder. Set TIDEMILL_HOME to a folder of its own.")
            if stat.S_IMODE(mode) != PRIVATE_MODE:
                self.path.chmod(PRIVATE_MODE)
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as Tidemill's home: {error.strerror}. "
                "Set TIDEMILL_HOME to a folder that you own."
            ) from None
        return self

    @property
    def socket_path(self) -> Path:
        inside = self.path / "controller.sock"
        if len(os.fsencode(inside)) <= MAX_SOCKET_PATH_BYTES:
            return inside
        import hashlib

        return _short_socket_folder() / f"{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:32]}.sock"

    def clearml_machines_file(self, queue_key: str) -> Path:
        return self.path / f"clearml-machines-{queue_key}.json"

    def clearml_machines_files(self) -> list[Path]:
        return sorted(self.path.glob(self.clearml_machines_file("*").name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Home) and other.path == self.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Home({str(self.path)!r})"


def _short_socket_folder() -> Path:
    folder = SHORT_SOCKET_ROOT / f"tidemill-{os.getuid()}"
    cure = "Remove it, or set TIDEMILL_HOME to a shorter path."
    try:
        if not os.path.lexists(folder):
            folder.mkdir(mode=PRIVATE_MODE, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise InputError(f"Cannot use {folder} for the socket: {error.strerror}. {cure}") from None
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise InputError(f"{folder} should hold the socket, but is not a private folder of yours. {cure}")
    return folder
