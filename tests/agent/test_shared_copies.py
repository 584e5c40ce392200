"""An attempt gets the unchanged files of an earlier one's copy, and never one that could be wrong."""

import contextlib
import ctypes
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import eventually, require
from tests.support.nodes import NodeRig
from tidemill.files.manifest import FILE, FOLDER, SYMLINK, Entry, Manifest
from tidemill.protocol.messages import Overlay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file is open")

LARGE = os.urandom(300 << 10)
FILES = {"large": LARGE, "deep/er/small": b"small", "deep/other": b"other"}
# All that a job could notice of its copy, but for where it is.
LOOK = "find . -mindepth 1 -printf '%p %y %m %U %T@ %l\\n' | sort; find . -type f | sort | xargs cksum"
MAP = "import mmap; file = open('large', 'r+b'); view = mmap.mmap(file.fileno(), 0); view[1] = view[1] ^ 1"
KEEP_TIME = "touch -r large ../was; {}; touch -r ../was large; rm ../was"


def tree(node, files, links=None, mode=0o644):
    folders = {str(folder) for path in files for folder in Path(path).parents[:-1]}
    entries = [
        *(
            Entry(p, FILE, mode, len(data), node.blobs.add_bytes(data), "", 10**18)
            for p, data in files.items()
        ),
        *(Entry(path, FOLDER, 0o755, modified_ns=10**18) for path in folders),
        *(Entry(path, SYMLINK, target=to, modified_ns=10**18) for path, to in (links or {}).items()),
    ]
    return node.blobs.add_bytes(Manifest(entries).to_bytes())


def birth_of(node, path, snapshot, **fields):
    """An inode's number alone may be used again."""
    return node.printed(f"stat -c '%i %w' {path}", snapshot=snapshot, **fields)


def mount(stack, kind, folder, options=()):
    require(os.geteuid() == 0, "mounting needs root")
    mounted = subprocess.run(["mount", "-t", kind, *options, "none", folder])
    require(mounted.returncode == 0, f"cannot mount {kind}")
    stack.callback(subprocess.run, ["umount", "--lazy", folder])


@contextlib.contextmanager
def node_on(kind, tmp_path_factory):
    folder, below = tmp_path_factory.mktemp("node"), tmp_path_factory.mktemp("layers")
    with contextlib.ExitStack() as stack:
        if kind == "overlay over tmpfs":
            mount(stack, "tmpfs", below)
        if kind.startswith("overlay"):
            layers = [tempfile.mkdtemp(dir=below) for _ in range(3)]
            mount(stack, "overlay", folder, ["-o", "lowerdir={},upperdir={},workdir={}".format(*layers)])
        elif kind != "disk":
            mount(stack, kind, folder)
        rig = stack.enter_context(NodeRig(folder))
        rig.connect()
        yield rig


@pytest.fixture(scope="module", params=["disk", "tmpfs", "overlay"])
def node(request, tmp_path_factory):
    with node_on(request.param, tmp_path_factory) as rig:
        yield rig


def test_unchanged_files_pass_to_the_next_attempt_also_after_an_edit(node):
    snapshot, edited = tree(node, FILES), tree(node, {**FILES, "deep/other": b"edited"})
    first = birth_of(node, "large", snapshot)
    node.run("echo more >> deep/other; echo new > result", snapshot=snapshot)
    assert birth_of(node, "large", snapshot) == birth_of(node, "large", edited) == first
    assert node.printed("cat deep/other; ls", snapshot=edited) == "editeddeep\nlarge\n"
    assert birth_of(node, "large", edited, user="another") != first


def test_nothing_that_a_job_does_to_its_copy_reaches_the_next(node, tmp_path):
    snapshot = tree(node, FILES, {"link": "large"})
    clean = node.printed(LOOK, snapshot=snapshot)
    for mischief in [
        "printf x | dd of=large conv=notrunc",
        "echo more >> large",
        "truncate -s 5 large",
        "chmod 600 large; chmod 700 deep; chmod 0 deep/er",
        "chown 1 large deep",
        "touch large deep; ln -sf deep link",
        KEEP_TIME.format("printf x | dd of=large conv=notrunc"),
        KEEP_TIME.format(f'{sys.executable} -c "{MAP}"'),
        f'{sys.executable} -c "{MAP}"',
        "mv deep/other x; mv deep/er/small deep/other; mv x deep/er/small",
        "rm large; mkdir large; rm -r deep; mkfifo deep",
        f"mv deep {tmp_path}/moved; ln -s {tmp_path}/moved deep",
        'rm -r "$PWD"',
    ]:
        node.run(mischief, snapshot=snapshot, outputs=["none"])
        assert node.printed(LOOK, snapshot=snapshot) == clean, mischief
    assert (tmp_path / "moved/er/small").read_bytes() == b"small"


def check_that_writes_through_mmap_are_seen(node):
    snapshot, changed = tree(node, FILES), {"large": bytes([LARGE[0], LARGE[1] ^ 1]) + LARGE[2:]}
    clean = node.printed(LOOK, snapshot=snapshot)
    for paths in ([], ["large"]):
        ended = node.run([sys.executable, "-c", MAP], snapshot=snapshot, checkpoint_paths=paths)
        assert node.files(ended.outputs) == changed
        assert node.printed(LOOK, snapshot=snapshot) == clean
    assert list(node.files(ended.checkpoint).values()) == [changed["large"]]


def test_a_write_through_mmap_is_an_output_and_a_checkpoint(node):
    check_that_writes_through_mmap_are_seen(node)


def test_also_where_overlayfs_hides_that_it_lies_on_tmpfs(tmp_path_factory):
    with node_on("overlay over tmpfs", tmp_path_factory) as node:
        check_that_writes_through_mmap_are_seen(node)


def test_a_checkpoint_that_stays_mapped_comes_back_as_it_was_at_the_end(node):
    """Only the first write to a page moves the file's times, and with C's mmap no descriptor stays open."""
    program = (
        "import ctypes, os, time; libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p;"
        "file = os.open('state', os.O_RDWR | os.O_CREAT); os.write(file, b'none');"
        "address = libc.mmap(None, ctypes.c_size_t(4), 3, 1, file, ctypes.c_long(0)); os.close(file);"
        "ctypes.memmove(address, b'half', 4); time.sleep(0.9); ctypes.memmove(address, b'last', 4)"
    )
    ended = node.run([sys.executable, "-c", program], checkpoint_paths=["state"], checkpoint_every_s=0.05)
    assert node.files(ended.outputs) == {"state": b"last"}


def keep_open(copy, stack):
    file = stack.enter_context(open(copy / "large", "r+b", buffering=0))  # noqa: SIM115
    return lambda: file.write(b"late")


def keep_mapped(copy, stack):
    """With no descriptor left, which Python's own mmap would keep."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    with open(copy / "large", "r+b") as file:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = libc.mmap(
            None, ctypes.c_size_t(4), access, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0)
        )
    stack.callback(libc.munmap, ctypes.c_void_p(address), ctypes.c_size_t(4))
    return lambda: ctypes.memmove(address, b"late", 4)


def keep_linked(copy, _):
    link = copy.parents[3] / f"link-{os.urandom(4).hex()}"
    os.link(copy / "large", link)
    return lambda: link.write_bytes(b"late")


def keep_path(copy, _):
    return lambda: subprocess.run(f"echo late > {copy}/large; echo > {copy}/stray", shell=True)


def stay_inside(copy, stack, first=":", target="large"):
    script = f"{first}; echo; read go; echo late > {target}; echo > stray; echo late > deep/other"
    command = ["unshare", "--mount"] * (first != ":") + ["sh", "-c", script]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = stack.enter_context(subprocess.Popen(command, cwd=copy, **pipes))
    process.stdout.readline()
    return lambda: process.communicate(b"\n")


def keep_mounted(copy, stack):
    """As a container has a file that was given to `docker run -v`."""
    require(os.geteuid() == 0 and shutil.which("unshare"), "mounting needs root")
    target = copy.parents[3] / "mounted"
    target.touch()
    return stay_inside(copy, stack, f"mount --bind large {target}", target)


@pytest.mark.parametrize(
    "linger", [keep_open, keep_mapped, keep_linked, keep_path, stay_inside, keep_mounted]
)
def test_a_process_that_outlives_a_job_cannot_write_to_a_later_ones_copy(node, tmp_path, linger):
    snapshot = tree(node, FILES)
    clean = node.printed(LOOK, snapshot=snapshot)

    def waiting(name, then=":"):
        command = f"pwd >&2; echo; until [ -e {tmp_path}/{name} ]; do sleep 0.01; done; {then}"
        key = node.start(command, snapshot=snapshot)
        eventually(lambda: node.log(key, "stderr").endswith(b"\n"))
        return key, Path(node.log(key, "stderr").decode().strip())

    with contextlib.ExitStack() as stack:
        first, copy = waiting("first")
        write = linger(copy, stack)
        (tmp_path / "first").touch()
        node.ending(first)
        second, _ = waiting("second", LOOK)
        write()
        (tmp_path / "second").touch()
        node.ending(second)
    assert node.log(second).decode() == "\n" + clean


def test_nor_can_one_that_a_short_job_with_few_files_left(node, tmp_path):
    """Without its mark and its parent, it is lost to the agent, as one started through sudo is."""
    snapshot, wait = node.tree({"a": b"1"}), f"until [ -e {tmp_path}/%s ]; do sleep 0.01; done"
    daemon = f"touch {tmp_path}/ready; {wait % 'go'}; echo 2 > a; touch b {tmp_path}/done"
    escape = f"prlimit --locks=unlimited setsid -f sh -c '{daemon}' > /dev/null 2>&1"
    node.run(f"{escape}; {wait % 'ready'}", snapshot=snapshot)
    assert node.printed(f"touch {tmp_path}/go; {wait % 'done'}; cat a; ls", snapshot=snapshot) == "1a\n"


def test_such_a_process_cannot_change_an_output_that_a_later_job_gets(node, tmp_path):
    key = node.start(f"head -c 300K /dev/urandom > out; pwd; until [ -e {tmp_path}/go ]; do sleep 0.01; done")
    with open(f"{node.first_line(key)}/out", "r+b", buffering=0) as file:
        (tmp_path / "go").touch()
        outputs = node.ending(key).outputs
        before = node.printed("cksum out", overlays=[Overlay(outputs)])
        file.write(b"late")
    assert node.printed("cksum out", overlays=[Overlay(outputs)], user="another") == before


def test_kept_files_that_somebody_changed_are_not_used(node):
    snapshot = tree(node, {**FILES, "marked": b"1"})
    clean = node.printed(LOOK, snapshot=snapshot)
    [kept] = eventually(lambda: list(node.directory.glob("work/spare-*/marked")))
    eventually(lambda: (kept.parent / "deep/er/small").exists())
    kept.unlink()
    assert node.printed(LOOK, snapshot=snapshot) == clean


def test_a_copy_made_from_another_is_as_one_made_afresh(node):
    versions = [
        tree(node, {"large": LARGE, "a": b"file", "b/c/d": b"1", "e": b"1"}, {"f": "a", "g": "b"}),
        tree(node, {"large": LARGE, "a/x": b"1", "b": b"file", "f": b"1", "g/c/d": b"2"}, {"e": "b"}),
        tree(node, {"large": LARGE, "a/x": b"1", "b": b"other"}, {"e": "a"}, mode=0o555),
    ]
    afresh = [node.printed(LOOK, snapshot=each, user=f"user-{n}") for n, each in enumerate(versions)]
    assert [node.printed(LOOK, snapshot=each, user="one") for each in versions * 2] == afresh * 2


def test_a_local_node_reads_the_homes_blobs_and_checks_them(node):
    data = os.urandom(300 << 10)
    fields = {"snapshot": tree(node, {"kept/data": data}), "home_blobs": str(node.blobs.directory)}
    blob = node.blobs.path(node.blobs.add_bytes(data))
    blob.write_bytes(data[::-1])
    ended = node.run("true", **fields)
    assert (ended.outcome, "'kept/data'" in ended.detail, blob.exists()) == ("error", True, False)
    node.blobs.add_bytes(data)
    ended = node.run("echo 1 > kept/step; exit 1", checkpoint_paths=["kept"], **fields)
    assert node.files(ended.outputs) == {"kept/data": data, "kept/step": b"1\n"}
    assert not (node.directory / "blobs" / blob.name).exists()
