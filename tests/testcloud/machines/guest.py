"""The files that make a shared image into one particular instance."""

import json
from pathlib import Path

from moto.ec2.models.instance_types import INSTANCE_TYPES

from tests.testcloud.aws.amis import DEEP_LEARNING
from tests.testcloud.aws.market import gpus
from tests.testcloud.machines import deep_learning
from tests.testcloud.machines.network import GATEWAY
from tests.testcloud.machines.packages import APT_PORT, ECR_HOST, INDEX_PORT, REGISTRY_PORT

_CLOUD_CONFIG = {
    "datasource_list": ["NoCloud"],  # so that cloud-init probes no metadata address
    "network": {"config": "disabled"},
    "locale": False,
    "growpart": {"mode": "off"},
    "resize_rootfs": False,
    "ssh_genkeytypes": ["ecdsa", "ed25519"],  # an RSA key takes a second to make
    "system_info": {"default_user": {"name": "ubuntu", "gecos": "Ubuntu"}},
}
_MASKED_UNITS = [
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "console-getty.service",
    "e2scrub_reap.service",
]
_MEMORY_UNIT = """\
[Unit]
Description=Show the instance type's memory instead of the host's
DefaultDependencies=no
Before=sysinit.target
[Service]
Type=oneshot
ExecStart=/bin/mount --bind /etc/meminfo /proc/meminfo
"""
_MUTE_SSHD = """\
[Service]
Type=simple
ExecStart=
ExecStart=/usr/bin/python3 -c "import signal, socket; s = socket.create_server(('', 22)); signal.pause()"
"""
_UPDATES_UNIT = """\
[Unit]
Description=Hold the package manager's locks, as a new machine's updates do
DefaultDependencies=no
ConditionPathExists=!/var/lib/updated
Before=sysinit.target
[Service]
Type=forking
ExecStart=/usr/bin/first-updates {}
"""
_UPDATES = """\
#!/usr/bin/python3 -S
import fcntl, os, sys, time
reading, writing = os.pipe()
if os.fork():
    os.read(reading, 1)
    sys.exit()
for name in ("dpkg/lock-frontend", "dpkg/lock", "apt/lists/lock"):
    fcntl.lockf(os.open(f"/var/lib/{name}", os.O_RDWR | os.O_CREAT, 0o640), fcntl.LOCK_EX)
open("/var/lib/updated", "w").close()
os.write(writing, b"x")
time.sleep(float(sys.argv[1]))
"""
# A machine that is itself a container cannot have Docker's bridge.
_DOCKER_SETTINGS = {"bridge": "none", "iptables": False, "ip-forward": False, "storage-driver": "vfs"}
_PIP_SETTINGS = f"""\
[global]
index-url = http://{GATEWAY}:{INDEX_PORT}/simple/
trusted-host = {GATEWAY}
disable-pip-version-check = true
"""
_PODMAN_REGISTRY = f'[[registry]]\nlocation = "{GATEWAY}:{REGISTRY_PORT}"\ninsecure = true\n'
_PACKAGE_SOURCES = {
    "etc/apt/sources.list": f"deb [trusted=yes] http://{GATEWAY}:{APT_PORT}/ ./\n",
    "etc/pip.conf": _PIP_SETTINGS,
    "etc/docker/daemon.json": json.dumps(_DOCKER_SETTINGS | {"insecure-registries": [f"{GATEWAY}/32"]}),
    "etc/containers/registries.conf.d/test-cloud.conf": _PODMAN_REGISTRY,
}


def has_gpu_image(instance):
    return instance.image.owner == DEEP_LEARNING


def _meminfo(total_kib):
    sizes = {"MemTotal": 1, "MemFree": 0.9, "MemAvailable": 0.9}
    sizes |= dict.fromkeys(["Buffers", "Cached", "Active", "Inactive", "Shmem", "SwapTotal", "SwapFree"], 0)
    return "".join(f"{name}: {int(total_kib * share)} kB\n" for name, share in sizes.items())


def _files(instance, environment, memory_share):
    seed = {"instance-id": instance.id, "local-hostname": instance.hostname}
    seed["public-keys"] = [instance.public_key.strip()] if instance.public_key else []
    settings = [f"{name}={value}" for name, value in environment.items()]
    memory_kib = INSTANCE_TYPES[instance.type]["MemoryInfo"]["SizeInMiB"] * 1024 * memory_share
    return {
        "var/lib/cloud/seed/nocloud/meta-data": json.dumps(seed),
        "var/lib/cloud/seed/nocloud/user-data": instance.user_data,
        "etc/cloud/cloud.cfg.d/90-test-cloud.cfg": json.dumps(_CLOUD_CONFIG),
        "etc/environment": "\n".join(settings) + "\n",
        "etc/systemd/system.conf.d/test-cloud.conf": f"[Manager]\nDefaultEnvironment={' '.join(settings)}\n",
        "etc/hostname": instance.hostname + "\n",
        "etc/hosts": f"127.0.0.1 localhost\n{instance.private_ip} {instance.hostname}\n"
        f"{GATEWAY} {ECR_HOST}\n",
        "etc/resolv.conf": "",
        "etc/meminfo": _meminfo(memory_kib),
        "etc/systemd/system/meminfo.service": _MEMORY_UNIT,
    }


def _plain_files(dpkg_lock_s):
    return {
        "etc/systemd/system/first-updates.service": _UPDATES_UNIT.format(dpkg_lock_s),
        "usr/bin/first-updates": _UPDATES,
    }


def _gpu_files(instance):
    cards = [
        {"name": f"NVIDIA {gpu['Name']}", "memory_mib": gpu["MemoryInfo"]["SizeInMiB"]}
        for gpu in gpus(instance.type)
        for _ in range(gpu["Count"])
    ]
    program = "#!/usr/bin/python3\n" + Path(__file__).with_name("nvidia_smi.py").read_text()
    driver = {"etc/gpus.json": json.dumps(cards), "usr/bin/nvidia-smi": program} if cards else {}
    return driver | deep_learning.files()


def write_guest_files(root, instance, *, environment, memory_share, dpkg_lock_s, mute):
    files = _files(instance, environment, memory_share) | _PACKAGE_SOURCES
    files |= _gpu_files(instance) if has_gpu_image(instance) else _plain_files(dpkg_lock_s)
    if mute:
        files["etc/systemd/system/ssh.service.d/mute.conf"] = _MUTE_SSHD
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o755 if name.startswith("usr/bin/") else 0o644)
    units = root / "etc/systemd/system"
    for name in _MASKED_UNITS:
        (units / name).symlink_to("/dev/null")
    (units / "sysinit.target.wants").mkdir()
    for unit in units.glob("*.service"):
        if not unit.is_symlink():
            (units / "sysinit.target.wants" / unit.name).symlink_to(f"../{unit.name}")
    for folder in (root, *(path for path in root.rglob("*") if path.is_dir())):
        folder.chmod(0o755)
