import hashlib
import random

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def noise_command(name, size, seed=0):
    """A shell command that writes what `noise` returns."""
    return (
        f'python3 -c \'import random; open("{name}", "wb").write(random.Random({seed}).randbytes({size}))\''
    )


def digest(content):
    return hashlib.sha256(content).hexdigest()


def is_in_home(home, content):
    return (home.path / "blobs" / digest(content)).exists()


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def assert_no_signature_was_kept(home, *texts):
    """In these, in the home's logs and store, and in its agents' logs and journals."""
    kept = [path for path in home.path.rglob("*") if path.is_file() and "blobs" not in path.parts]
    for path in (path for path in kept if path.suffix != ".pyz"):
        assert b"X-Amz-Signature" not in path.read_bytes(), path
    assert not any("X-Amz-" in text for text in texts)
