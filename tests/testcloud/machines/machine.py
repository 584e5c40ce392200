"""One instance's disk and power switch: a container that boots systemd, cloud-init and sshd."""

import contextlib
import subprocess
import time
from pathlib import Path

import psutil

from tests.testcloud.machines.network import GATEWAY, cgroup_mount

SHUTDOWN_GRACE_S = 15
_REBOOT_STATUS = 133
_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Machine:
    def __init__(self, network, layers, instance, disk_mib, shared_folders):
        self._network, self._layers, self._instance = network, ":".join(map(str, layers)), instance
        self._binds = [f"--bind-ro={folder}" for folder in shared_folders]
        self._process = self._cgroup = self._kill_at = None
        self._boots = 0
        self._console = network.run_folder / f"{instance.id}.console"
        disk = network.run_folder / "disks" / instance.id
        disk.mkdir(parents=True)
        network.run("mount", "-t", "tmpfs", "-o", f"size={disk_mib}m", "tmpfs", f"/run/disks/{instance.id}")
        for name in ("upper", "work", "root"):
            (disk / name).mkdir()
        self.own_files = disk / "upper"

    @property
    def is_on(self):
        return self._process is not None and self._process.poll() is None

    @property
    def wants_reboot(self):
        return self._process.poll() == _REBOOT_STATUS

    def console(self):
        """The output of the latest boot."""
        return self._console.read_text(errors="replace")

    def power_on(self):
        self._boots += 1
        self._cgroup, self._kill_at = self._network.cgroup / f"{self._instance.id}-{self._boots}", None
        script = ["sh", Path(__file__).with_name("boot.sh"), self._instance.id, self._layers, cgroup_mount()]
        script += [self._cgroup, self._instance.private_ip, GATEWAY, *self._binds]
        # The machine's clocks count from its own boot.
        clocks = [f"--monotonic=-{int(time.monotonic())}"]
        clocks.append(f"--boottime=-{int(time.clock_gettime(time.CLOCK_BOOTTIME))}")
        with self._console.open("wb") as console:
            self._process = subprocess.Popen(
                [
                    *self._network.on_router,
                    "unshare",
                    "--mount",
                    "--time",
                    *clocks,
                    "env",
                    "-i",
                    _PATH,
                    *script,
                ],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )

    def shut_down(self):
        """Ask for an orderly shutdown; when called again after the grace, cut the power."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + SHUTDOWN_GRACE_S
            if self._init_pid():
                self._process.terminate()
            else:
                self.cut_power()
        elif time.monotonic() > self._kill_at:
            self.cut_power()

    def cut_power(self):
        with contextlib.suppress(FileNotFoundError):
            (self._cgroup / "cgroup.kill").write_text("1")
        self._process.kill()
        self._process.wait()
        # It may have entered its cgroup and forked between the two steps above.
        with contextlib.suppress(FileNotFoundError):
            (self._cgroup / "cgroup.kill").write_text("1")

    def set_frozen(self, frozen):
        (self._cgroup / "cgroup.freeze").write_text(str(int(frozen)))

    def discard_disk(self):
        self._network.run("umount", "--lazy", f"/run/disks/{self._instance.id}")

    def _init_pid(self):
        """Only a process that is already systemd has left the host's root and is safe to enter."""
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children() if self.is_on else []
            return next((child.pid for child in children if child.name() == "systemd"), None)
        return None

    def entry_prefix(self):
        """What to put before a command to run it inside as root, or None while the machine is off."""
        pid = self._init_pid()
        return pid and ["nsenter", f"--target={pid}", "--all", "--root", "--wd", "env", "-i", _PATH]
