"""A temporary home and a folder to work in, used as a person would: by the real command, or a Client."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import leftovers
from tests.support.leftovers import is_alive
from tests.support.quick import skip_if_quick
from tests.support.waiting import eventually

COMMAND = [sys.executable, "-m", "tidemill"]
COMMAND_TIMEOUT_S = 90
# Sized by the config and not by this machine, so that tests place jobs alike everywhere.
LOCAL_CONFIG = "pools:\n  here: {provider: local, cpus: 4, memory: 8GiB, max_nodes: 1}\n"


class TempHome:
    """`config` is the text of config.yaml, or a dict; None writes no file."""

    def __init__(self, root, config=None, *, env=None, prefix=(), name="home"):
        skip_if_quick()
        self.path = Path(root).resolve() / name
        self.work = Path(root).resolve() / "work"  # where commands run, unless given `cwd`
        self.env = dict(env or {})  # over os.environ; None removes a variable
        self.prefix = list(prefix)
        self._processes = []
        self._client = None
        leftovers.watch(self.path)
        self.work.mkdir(parents=True, exist_ok=True)
        if config is not None:
            self.configure(config)

    def configure(self, config):
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self.path / "config.partial"
        partial.write_text(textwrap.dedent(config) if isinstance(config, str) else json.dumps(config))
        partial.replace(self.path / "config.yaml")

    def write(self, name, content=""):
        """Makes a file in the working folder."""
        path = self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def environ(self, env=None):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        merged = {**os.environ, "TIDEMILL_HOME": str(self.path), "PATH": path, **self.env, **(env or {})}
        return {name: str(value) for name, value in merged.items() if value is not None}

    def start(self, *args, env=None, cwd=None, prefix=None, **settings):
        """Starts `tidemill ARGS` and returns its Popen: by default with text pipes, and no stdin."""
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        words = [word if isinstance(word, bytes) else str(word) for word in args]
        argv = [*(self.prefix if prefix is None else prefix), *COMMAND, *words]
        process = subprocess.Popen(
            argv, env=self.environ(env), cwd=cwd or self.work, **{**defaults, "text": True, **settings}
        )
        self._processes.append(process)
        return process

    def cli(self, *args, code=0, timeout_s=COMMAND_TIMEOUT_S, **settings):
        """Runs `tidemill ARGS` to its end, and asserts its exit code unless `code` is None."""
        __tracebackhide__ = True
        process = self.start(*args, **settings)
        stdout, stderr = process.communicate(timeout=timeout_s)
        story = f"tidemill {args} exited {process.returncode}\n{stdout!s:.3000}\n{stderr!s:.3000}"
        assert code in (None, process.returncode), f"{story}\ncontroller.log: {self.log()[-3000:]}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def json(self, command, *args, **settings):
        return json.loads(self.cli(command, "--json", *args, **settings).stdout)

    def submit(self, *args, **settings):
        """Returns the id."""
        return self.cli("submit", *args, **settings).stdout.strip()

    @property
    def client(self):
        """Much quicker than a command. A controller that it starts gets os.environ, not `env` or `prefix`."""
        from tidemill import Client

        self._client = self._client or Client(self.path)
        return self._client

    def until(self, job, *states, timeout_s=30):
        """Waits until the job is in one of `states`, and returns its JobView."""
        handle = self.client.job(str(job))
        return eventually(
            lambda: (view := handle.info()).state in states and view,
            lambda: f"{states} of {handle.info()}",
            timeout_s=timeout_s,
        )

    def log(self):
        path = self.path / "controller.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def kill_controller(self):
        """As `kill -9`. Returns its process id."""
        pid = self.client.status().pid
        os.kill(pid, 9)
        eventually(lambda: not is_alive(pid), "the controller's death")
        return pid

    def processes(self):
        return leftovers.processes_in(self.path)

    def close(self):
        if self._client:
            self._client.close()
        running = self.processes()
        for process in self._processes:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass
        leftovers.end_processes_of(self.path, running)


@pytest.fixture
def make_home(tmp_path_factory):
    """Makes TempHomes, and ends all their processes after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda config=None, **settings: stack.enter_context(
            contextlib.closing(TempHome(tmp_path_factory.mktemp("h"), config, **settings))
        )


@pytest.fixture
def home(make_home, monkeypatch):
    """A fresh home with no config. It becomes TIDEMILL_HOME, and its `work` the current folder."""
    return _enter(make_home(), monkeypatch)


@pytest.fixture(scope="module")
def module_home(tmp_path_factory, request):
    config = getattr(request.module, "CONFIG", LOCAL_CONFIG)
    with contextlib.closing(TempHome(tmp_path_factory.mktemp("h"), config)) as shared:
        yield shared


@pytest.fixture
def shared_home(module_home, tmp_path, monkeypatch):
    """As `home`, but one controller, with the module's CONFIG, serves all of a module's tests.

    Each gets an empty `work` and an empty queue.
    """
    module_home.work = tmp_path.resolve() / "work"
    module_home.work.mkdir()
    yield _enter(module_home, monkeypatch)
    client = module_home.client
    if live := [job.id for job in client.jobs(state=["queued", "running"], fold=True)]:
        client.cancel(*live)
        for job_id in live:
            client.job(job_id).wait(timeout=30)


def _enter(home, monkeypatch):
    for name in ("TIDEMILL_HOME", "PATH"):
        monkeypatch.setenv(name, home.environ()[name])
    monkeypatch.chdir(home.work)
    return home
