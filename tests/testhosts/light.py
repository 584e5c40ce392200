"""Hosts that start in a tenth of a second: an sshd in the test machines' plain image, with no systemd.

Each has its own files, users and processes, and listens on an address of the test's own loopback.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.testcloud.image import images_folder
from tests.testhosts.client import USER, SshClient, make_key

OTHER_USER = "bo"
USER_IDS = {USER: 61001, OTHER_USER: 61002}
_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SSHD_CONFIG = """\
ListenAddress {address}:{port}
HostKey /etc/ssh/host_key
AuthorizedKeysFile /etc/ssh/keys
PasswordAuthentication no
KbdInteractiveAuthentication no
KexAlgorithms curve25519-sha256
UsePAM no
SetEnv RAY_USAGE_STATS_ENABLED=0 AWS_EC2_METADATA_DISABLED=true UV_PYTHON_DOWNLOADS=never
"""
# This machine's own memory may be less than tests ask for.
SIZE = {"cpus": 2, "memory": "8GiB"}


def missing_needs():
    """Why hosts cannot start here, or None if they can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "test hosts need root on Linux"
    missing = [
        program for program in ("ssh", "mmdebstrap", "unshare", "nsenter") if not shutil.which(program)
    ]
    return f"test hosts need {', '.join(missing)}" if missing else None


class LightHost:
    """Both users have the lab's key, and no sudo. Only /home, and what `write` made, outlast a reboot."""

    def __init__(self, folder, name, address, homes, shared_folders):
        self.name, self.address, self._folder = name, address, folder
        self._shared_folders, self._process = shared_folders, None
        with socket.create_server((address, 0)) as free:
            self.port = free.getsockname()[1]
        for each in ("files/etc/ssh", "mount"):
            (folder / each).mkdir(parents=True)
        (folder / "home").symlink_to(homes)
        self.home = homes / USER  # as the test sees it
        for user, number in USER_IDS.items():
            (homes / user).mkdir(parents=True, exist_ok=True)
            os.chown(homes / user, number, number)
        self.host_key = make_key(folder / "files/etc/ssh/host_key")

    def write(self, path, content, mode=0o644):
        """A file outside /home, at once if the host is on, and at every boot."""
        roots = [self._folder / "files", *([Path(f"/proc/{self._init().pid}/root")] if self.is_on else [])]
        for file in (root / path.lstrip("/") for root in roots):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
            file.chmod(mode)

    def run(self, script, *, user="root", check=True):
        """Runs a shell script inside, without SSH, and returns what it printed."""
        number = USER_IDS.get(user, 0)
        enter = ["nsenter", f"--target={self._init().pid}", "--mount", "--pid", "--uts", "--root", "--wd"]
        command = [*enter, f"--setuid={number}", f"--setgid={number}", "env", "-i", _PATH, "sh", "-c", script]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
        assert not (check and result.returncode), f"{script!r} failed: {result.stderr}"
        return result.stdout

    @property
    def is_on(self):
        return self._process is not None

    def power_on(self):
        spaces = ["unshare", "--mount", "--pid", "--uts", "--kill-child", "env", "-i", _PATH]
        script = ["sh", Path(__file__).with_name("boot.sh"), images_folder() / "plain", self._folder]
        self._process = subprocess.Popen(
            [*spaces, *script, self.name, *self._shared_folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert (said := self._process.stdout.readline()) == b"up\n", f"{self.name} did not start: {said}"

    def power_off(self):
        """At once, with no signal to any process."""
        if self._process:
            with self._process, contextlib.suppress(psutil.Error, IndexError):
                self._init().kill()
            self._process = None

    def reboot(self):
        self.power_off()
        self.power_on()

    def _init(self):
        return psutil.Process(self._process.pid).children()[0]

    def processes(self, user=USER):
        """Those of a user that are alive, but for sshd's own."""
        found = []
        for process in self._init().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                is_alive = process.status() != psutil.STATUS_ZOMBIE
                if is_alive and process.uids().real == USER_IDS[user] and process.name() != "sshd":
                    found.append(process)
        return found

    def _signal_sshd(self, number, *, listener=True):
        for process in self._init().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if process.name() == "sshd" and (listener or "[listener]" not in " ".join(process.cmdline())):
                    process.send_signal(number)

    def cut_link(self):
        """Connections, old and new, stay open and hear nothing. Jobs go on."""
        self._signal_sshd(signal.SIGSTOP)

    def restore_link(self):
        self._signal_sshd(signal.SIGCONT)

    def stall_connections(self):
        """As when the client changes networks: those that are open hear nothing, and new ones work."""
        self._signal_sshd(signal.SIGSTOP, listener=False)

    def drop_connections(self):
        self._signal_sshd(signal.SIGKILL, listener=False)

    def change_host_key(self):
        """As a reinstall does. It reboots."""
        self.host_key = make_key(self._folder / "files/etc/ssh/host_key")
        self.reboot()

    def logins(self):
        """How many there have been since it booted."""
        return self.run("cat /var/log/sshd.log").count("Accepted publickey")


class Lab:
    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count(2)
        self.ssh, self.hosts = SshClient(folder), {}

    def add_host(
        self, name, *, gpus=(), shell="/bin/bash", sshd="", at_boot="", home_of=None, shared=(), **ssh_options
    ):
        """`gpus` are pairs of a name and MiB. `sshd` has lines of its config, and `at_boot` is run as root.

        With `home_of`, it has that host's /home, as over NFS. `shared` folders of this machine are there,
        read-only, at the same paths. `ssh_options` go in the client's config.
        """
        folder, address = self._folder / name, f"127.0.0.{next(self._numbers)}"
        homes = home_of.home.parent if home_of else folder / "homes"
        self.hosts[name] = host = LightHost(folder, name, address, homes, shared)
        plain = images_folder() / "plain"
        users = "".join(f"{user}:*:{n}:{n}::/home/{user}:{shell}\n" for user, n in USER_IDS.items())
        host.write("/etc/passwd", (plain / "etc/passwd").read_text() + users)
        groups = "".join(f"{user}:x:{n}:\n" for user, n in USER_IDS.items())
        host.write("/etc/group", (plain / "etc/group").read_text() + groups)
        host.write("/etc/hosts", f"127.0.0.1 localhost\n{address} {name}\n")
        host.write("/etc/resolv.conf", "nameserver 127.0.0.1\n")
        host.write("/etc/ssh/keys", self.ssh.public_key + "\n")
        host.write("/etc/ssh/sshd_config", f"{sshd}\n{_SSHD_CONFIG.format(address=address, port=host.port)}")
        host.write("/etc/at-boot", at_boot + "\n")
        if gpus:
            stand_in = Path(__file__).parent.parent / "testcloud/machines/nvidia_smi.py"
            host.write("/usr/local/bin/nvidia-smi", "#!/usr/bin/python3 -IS\n" + stand_in.read_text(), 0o755)
            host.write("/etc/gpus.json", json.dumps([{"name": n, "memory_mib": mib} for n, mib in gpus]))
        host.power_on()
        self.ssh.add(name, address, host.port, host.host_key, **ssh_options)
        return host

    def pool(self, *hosts, **settings):
        """A pool of these hosts, or of all. A test host offers SIZE; a name or an entry stays as it is."""
        entries = [
            {"host": host.name, **SIZE} if isinstance(host, LightHost) else host
            for host in hosts or self.hosts.values()
        ]
        return self.ssh.pool(*entries, **settings)

    def config(self, *hosts, **settings):
        """For `home.configure`. Unless the test says otherwise, no environment is built."""
        return {"pools": {"lab": self.pool(*hosts, **{"environment": "none", **settings})}}

    def close(self):
        for host in self.hosts.values():
            host.power_off()
