"""What AWS's Deep Learning image has besides its packages: CUDA, EFA, and a profile script for both."""

import subprocess
from pathlib import Path

from tests.testcloud.image import cached, images_folder

_LIBRARIES = {
    "usr/local/cuda/lib64/libcudnn.so.9": "system cudnn",
    "usr/local/cuda/lib64/libcudart.so.12": "system cudart",
    "opt/amazon/efa/lib/libfabric.so.1": "efa",
    "opt/amazon/ofi-nccl/lib/libnccl-net.so": "ofi-nccl",
}
_PROFILE = """\
export CUDA_HOME=/usr/local/cuda
export PATH=/opt/amazon/efa/bin:/usr/local/cuda/bin:$PATH
export LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:/usr/local/cuda/lib64:/usr/local/lib\\
${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
"""
# Docker calls this for --gpus, and refuses that option where it is missing.
_CONTAINER_HOOK = "#!/bin/sh\ncat >/dev/null\n"


def compile_library(path, source, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run([*command, "-xnone", *options], input=source, text=True, check=True)
    return path


def named_library(path, name):
    """A shared library whose function `origin` returns `name`."""
    return compile_library(path, f'const char *origin(void) {{ return "{name}"; }}')


def _build(folder):
    for path, name in _LIBRARIES.items():
        named_library(folder / path, name)


def files():
    libraries = cached("cuda", Path(__file__), _build)
    bashrc = (images_folder() / "plain/etc/skel/.bashrc").read_text()
    return {path: (libraries / path).read_bytes() for path in _LIBRARIES} | {
        "etc/profile.d/dlami.sh": _PROFILE,
        # Above the line at which a shell that is not interactive stops reading.
        "etc/skel/.bashrc": f". /etc/profile.d/dlami.sh\n{bashrc}",
        "usr/bin/nvidia-container-runtime-hook": _CONTAINER_HOOK,
    }
