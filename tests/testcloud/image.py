"""The root file systems that test machines boot from, built once and cached outside the repository."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

RECIPE = Path(__file__).with_name("build_image.sh")
BUILD_TIMEOUT_S = 900


def cache_folder():
    return Path(os.environ.get("TIDEMILL_TEST_CACHE", "/var/cache/tidemill-tests"))


def cached(name, recipe, build):
    """What `build(path)` makes at `path`. It is made once for each text of the file `recipe`."""
    target = cache_folder() / f"{name}-{hashlib.sha256(recipe.read_bytes()).hexdigest()[:12]}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                partial = target.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                build(partial)
                partial.rename(target)
    return target


def _host_mirror():
    """The host's own mirror of Debian 12, as a list that is empty where it has none."""
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Codename: bookworm"]
    return subprocess.run(query, capture_output=True, text=True).stdout.split()[:1]


def _build(target):
    command = ["unshare", "--mount", "sh", RECIPE, target, *_host_mirror()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=BUILD_TIMEOUT_S)
    if result.returncode:
        raise RuntimeError(f"could not build the test machines' images:\n{result.stderr[-3000:]}")


def images_folder():
    """Holds `plain`, `gpu` and `apt`. The first call builds them, which takes a minute or two."""
    return cached("images", RECIPE, _build)


if __name__ == "__main__":
    print(images_folder())
