"""The plain image has no compiler, as a stock Ubuntu has none."""

from tests.fleet.test_environments import served  # noqa: F401

SETUP_PY = """
import setuptools, subprocess, sys
if "editable_wheel" in sys.argv:
    subprocess.run(["g++", "fast.cpp"], check=True)
setuptools.setup(name="fast", version="1", py_modules=[])
"""
# The test repository offers no compiler, as its packages would add much to every image's build.
APT_GET = """cat >/usr/local/sbin/apt-get <<'END'
#!/bin/sh
case "$*" in *install*g++*python3-dev)
    echo "echo compiled >fast.so" | sed "1i#!/bin/sh" >/usr/bin/g++; chmod +x /usr/bin/g++
esac
END
chmod +x /usr/local/sbin/apt-get"""


def test_a_node_gets_a_compiler_when_a_build_fails_for_lack_of_one(served, rent):  # noqa: F811
    home = rent(served, environment="auto", idle_timeout="10m")
    home.write("setup.py", SETUP_PY)
    home.write("fast.cpp", "")
    lacking = home.cli("run", "cat", "fast.so", code=1, timeout_s=200)
    assert "the compiler could not be installed" in lacking.stderr

    (instance,) = served.launched()
    served.run(instance.id, APT_GET)
    done = home.cli("run", "cat", "fast.so", timeout_s=200)
    assert (done.stdout, "installing a compiler" in done.stderr) == ("compiled\n", True)
