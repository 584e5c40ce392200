"""Container images, put together from the plain machine image and its packages. None has a passwd entry."""

import hashlib
import json
import platform
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.testcloud.image import cached, images_folder

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_PYTHON_PACKAGES = ["python3-pip", "python3-*-whl", "python3.11-venv", "python3-distutils"]


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _add_busybox(root):
    (root / "bin").mkdir(parents=True)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    (root / "usr/bin").mkdir(parents=True)
    (root / "usr/bin/env").symlink_to("/bin/busybox")
    busybox = shutil.copy(shutil.which("busybox"), root / "bin")
    for name in set(_output(busybox, "--list").split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")


def _add_python(root):
    plain = images_folder() / "plain"
    unwanted = shutil.ignore_patterns("EXTERNALLY-MANAGED", "sitecustomize.py")
    shutil.copytree(plain / "usr/lib/python3.11", root / "usr/lib/python3.11", symlinks=True, ignore=unwanted)
    # Besides Python's own libraries, those that any manylinux wheel may expect.
    expected = "libstdc++.so.6 libdl.so.2 librt.so.1 libpthread.so.0 libutil.so.1"
    script = f"cd /usr/lib/*-linux-gnu; ldd /usr/bin/python3.11 ../python3.11/lib-dynload/*.so {expected}"
    needed = set(re.findall(r"(/\S+) \(0x", _output("chroot", plain, "sh", "-c", script)))
    needed |= {f"/lib/{platform.machine()}-linux-gnu/{name}" for name in expected.split()}
    for name in [*needed, "/usr/bin/python3.11"]:
        target = root / name.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(subprocess.check_output(["chroot", plain, "cat", name]))
        target.chmod(0o755)
    for name in ("python", "python3"):
        (root / "usr/bin" / name).symlink_to("python3.11")
    for pattern in _PYTHON_PACKAGES:
        for package in (images_folder() / "apt").glob(f"{pattern}_*.deb"):
            _output("dpkg-deb", "--extract", package, root)


def _store(file, media_type):
    digest = "sha256:" + hashlib.sha256(file.read_bytes()).hexdigest()
    size = file.stat().st_size
    file.rename(file.with_name(digest))
    return {"mediaType": f"application/vnd.oci.image.{media_type}", "digest": digest, "size": size}


def _pack(folder, name, *steps):
    root, file = folder / "root", folder / "blob"
    for step in steps:
        step(root)
    with tarfile.open(file, "w") as archive:
        archive.add(root, ".")
    shutil.rmtree(root)
    layer = _store(file, "layer.v1.tar")
    config = {
        "architecture": _output("dpkg", "--print-architecture").strip(),
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    file.write_text(json.dumps(config))
    parts = {"config": _store(file, "config.v1+json"), "layers": [layer]}
    (folder / name).write_text(json.dumps({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, **parts}))


def _build(folder):
    _pack(folder, "busybox", _add_busybox)
    _pack(folder, "python", _add_busybox, _add_python)


def container_images_folder():
    """Holds each image's manifest under its name, and each blob under its digest."""
    return cached("containers", Path(__file__), _build)
