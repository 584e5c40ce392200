"""Environments for a machine that is not the submitter's: a team server's, or a rented one."""

import hashlib
import io
import json
import os
import shutil
import socket
import sys
import tarfile
from importlib import metadata

import pytest

from tests.support import require
from tests.support.package_index import make_wheel
from tests.support.projects import pyproject, run_uv
from tests.support.servers import TeamServer
from tests.testcloud.server import Server
from tidemill.protocol.recipes import this_platform

CONFIG = "pools: {here: {provider: local, cpus: 4, memory: 8GiB, allow_remote: true, environment: auto}}"


@pytest.fixture
def laptop(index, make_home):
    home = make_home(CONFIG)
    home.env = TeamServer(home).env("ada")
    return home


def test_the_active_environment_is_copied_only_for_a_job_that_uses_it(laptop, tmp_path):
    library = laptop.write("../library/pyproject.toml", pyproject(name="library")).parent
    laptop.write("../library/library.py", "WORD = 'old'")
    run_uv("venv", "-p", sys.executable, cwd=tmp_path)
    run_uv("pip", "install", "branch", "leaf==1.0", "-e", library, cwd=tmp_path)
    laptop.env["PATH"] = f"{tmp_path}/.venv/bin:{os.environ['PATH']}"
    laptop.write("plain.py", "import json")
    assert "environment" not in laptop.cli("run", "python", "plain.py").stderr

    laptop.write("show.py", "import leaf, library; print(leaf.__version__, library.WORD, leaf.__file__)")
    done = laptop.cli("run", "python", "show.py")
    assert done.stdout.startswith(f"1.0 old {laptop.path}/")
    assert f"environment: the packages of {tmp_path}/.venv" in done.stderr

    run_uv("pip", "install", "leaf==2.0", cwd=tmp_path)
    laptop.write("../library/library.py", "WORD = 'new'")
    assert laptop.cli("run", "python", "show.py").stdout.startswith("2.0 new ")


def test_a_folder_of_wheels_serves_a_node_with_no_index(laptop, wheels, index):
    laptop.env |= {
        "UV_DEFAULT_INDEX": None,
        "PIP_INDEX_URL": None,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": wheels,
    }
    laptop.write("pyproject.toml", pyproject("branch"))
    laptop.write("src/model/__init__.py", "import leaf; print(leaf.__version__)")
    assert laptop.cli("run", "python", "-c", "import model").stdout == "2.0\n"
    assert index.requests == []


def conda_package(name, version, files):
    """Its record for a channel's listing, and its content."""
    record = {
        "name": name,
        "version": version,
        "build": "0",
        "build_number": 0,
        "depends": [],
        "subdir": "noarch",
    }
    paths = [
        {"_path": path, "path_type": "hardlink", "size_in_bytes": len(text)} for path, text in files.items()
    ]
    info = {"info/index.json": record, "info/paths.json": {"paths": paths, "paths_version": 1}}
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:bz2") as archive:
        for path, text in (files | {path: json.dumps(data) for path, data in info.items()}).items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    data = content.getvalue()
    return record | {"md5": hashlib.md5(data).hexdigest(), "size": len(data)}, data


@pytest.fixture
def channel():
    """A conda channel on loopback, with two versions of a tool."""
    records, files = {}, {}
    for version in ("1", "2"):
        content = {
            "bin/tool": f"#!/bin/sh\necho {version} $ACTIVATED",
            "etc/conda/activate.d/a.sh": "export ACTIVATED=yes",
        }
        name = f"tool-{version}-0.tar.bz2"
        records[name], files[name] = conda_package("tool", version, content)

    def respond(request):
        folder, name = request.path.split("/")[-2:]
        listing = {"packages": records if folder == "noarch" else {}, "info": {"subdir": folder}}
        body = json.dumps(listing).encode() if name == "repodata.json" else files.get(name)
        return (200, {}, body) if body else (404, {}, b"")

    listener, server = socket.create_server(("127.0.0.1", 0)), Server(respond)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/channel"
    server.listen(listener)
    yield url
    server.close()


def test_environment_yml_is_solved_at_submit_and_activated_on_the_node(laptop, channel):
    require(shutil.which("micromamba"), "this test needs micromamba")
    program = laptop.env["TIDEMILL_HOME"] / f"tools/micromamba-2.9.0-{this_platform()}/micromamba"
    program.parent.mkdir(parents=True, mode=0o700)
    laptop.env["TIDEMILL_HOME"].chmod(0o700)
    shutil.copy(shutil.which("micromamba"), program)

    def run(spec, **settings):
        laptop.write(
            "environment.yml", f"channels: ['{channel}']\ndependencies: [{spec}]\nvariables: {{SEED: 7}}"
        )
        return laptop.cli("run", "tool; echo $SEED", **settings)

    assert run("tool=1").stdout == "1 yes\n7\n"
    assert run("tool").stdout == "2 yes\n7\n"
    assert "tool =3" in run("tool=3", code=2).stderr


def test_a_pool_of_two_processors_keeps_to_those_that_the_packages_suit(cloud, index, home, tmp_path):
    require(this_platform() == "linux-x86_64", "this test takes arm64 for the other platform")
    cloud.sell_only("c6a.large", "c6g.large")
    home.configure("pools: {cloud: {provider: ec2, region: us-east-1, arch: any, environment: auto}}")
    only_x86 = make_wheel(tmp_path, "native")
    index.add(only_x86.rename(tmp_path / "native-1.0-py3-none-manylinux2014_x86_64.whl"))

    def machine(requirement):
        home.write("requirements.txt", requirement)
        return home.client.dry_run(["python", "-V"]).instance_type

    assert machine("leaf") == "c6a.large"  # the index has no uv for the other
    version = metadata.version("uv")
    uv = make_wheel(tmp_path, "uv", version, files={f"uv-{version}.data/scripts/uv": "for arm64"})
    index.add(uv.rename(tmp_path / f"uv-{version}-py3-none-manylinux2014_aarch64.whl"))
    shutil.rmtree(tmp_path / "uv-cache")
    assert machine("other") == "c6g.large"
    assert (home.path / f"tools/uv-{version}-linux-aarch64/uv").read_text() == "for arm64"
    assert machine("native") == "c6a.large"
