"""One machine of a job."""

from __future__ import annotations

import hashlib
import os
import shlex
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tidemill.client.sessions import Session
from tidemill.cluster import commands, progress, transfers
from tidemill.cluster.errors import ClusterError, CommandError, TaskLostError, UsageError
from tidemill.cluster.launcher import Launcher
from tidemill.cluster.pools import rented_pools
from tidemill.cluster.task_connection import TaskConnection
from tidemill.protocol import sessions
from tidemill.protocol.wire import Done
from tidemill.schema.views import NodeView

Path = str | os.PathLike[str]
MAX_WAIT_S = 600
FOR_EVER_S = 1e9
MAX_CONNECT_TRIES = 3  # a task may have expired just before the controller hears of it
LOOPBACK = "127.0.0.1"
MAX_FOLDER_TRIES = 1000
# Of a path, a user and a number of tries. Only the new folder changes its owner.
_MAKE_FOLDER_FOR_USER = """
mkdir -p -- "$(dirname -- "$1")" || exit
for ((number = 0; number < $3; number++)); do
    folder=$1
    ((number)) && printf -v folder %s.%02d "$1" "$number"
    mkdir -- "$folder" && chown -- "$2:" "$folder" && printf %s "$folder" && exit
done
"""


@dataclass(frozen=True)
class Instance:
    """What is known of a machine, under the names that boto3 uses."""

    id: str
    instance_id: str
    instance_type: str
    private_ip_address: str
    public_ip_address: str
    placement: dict[str, str]
    state: dict[str, str]
    ami_launch_index: int
    node: NodeView


class ParentRun(Protocol):
    _script_id: str

    @property
    def logdir(self) -> str: ...

    def _task_is_ready(self, task: Task) -> None: ...


class ParentJob(Protocol):
    _run: ParentRun

    def _keep_alive(self) -> None: ...

    def _refuse_if_terminated(self) -> None: ...


class Task(progress.Named):
    """The first call that needs the machine waits until it is ready. Relative paths start at `taskdir`."""

    def __init__(self, job: ParentJob, claim: Launcher, index: int) -> None:  # `claim` is a released name
        self.job: Any = job  # the whole Job, for scripts
        self._job, self.id, self.name = job, index, f"{index}.{claim.job_name}"
        self.initialized = False
        self._machines = claim
        self._connection = TaskConnection(claim, index)
        self._known_facts: sessions.TaskFacts | None = None
        self._node: NodeView | None = None
        self._ready_lock = threading.RLock()

    def wait_until_ready(self) -> None:
        """Starts it if it is stopped, opens its shell, and runs the install script if that is new to it."""
        with self._ready_lock:
            self._job._keep_alive()
            facts = self._connect()
            if facts != self._known_facts or not self.initialized:
                self._known_facts, self.initialized = facts, False
                self._install(facts)
                self.initialized = True
                self._job._run._task_is_ready(self)

    def _connect(self) -> sessions.TaskFacts:
        for tries_left in reversed(range(MAX_CONNECT_TRIES)):
            self._node = self._machines.wait_until_running(self.id).tasks[self.id].node
            try:
                facts = self._connection.connect(self._machines.settings.ready_timeout_s)
                break
            except TaskLostError:
                view = self._machines.view()
                if not tries_left or (view and view.tasks[self.id].running):
                    raise
        return facts

    def _install(self, facts: sessions.TaskFacts) -> None:
        settings = self._machines.settings
        script, marker = settings.install_script, f"{facts.own_folder}/installed"
        digest = hashlib.sha256(os.fsencode(script)).hexdigest()
        if not script.strip():
            return
        has_marker = transfers.exists(self._connection, marker)
        if has_marker and transfers.read(self._connection, marker) == digest.encode():
            return
        progress.report(self.name, "running the install script")
        lines = script.split("\n")
        for line in filter(transfers.is_upload_line, lines):
            for local, remote in transfers.read_upload_line(line):
                transfers.upload(self._connection, local, remote, False)
        path = f"{facts.own_folder}/install-{digest[:8]}.sh"
        text = "\n".join("" if transfers.is_upload_line(line) else line for line in lines)
        transfers.write(self._connection, path, os.fsencode(text))
        folder, path, marker = map(shlex.quote, (facts.taskdir, path, marker))
        # An earlier script may have left this very install running, so the marker is read again.
        line = (
            f'(cd {folder} && [ "$(cat {marker} 2>/dev/null)" = {digest} ] || '
            f"{{ rm -f {marker}; bash -e {path} && printf {digest} >{marker}; }})"
        )
        try:
            request = self._request(line, False, settings.install_timeout_s)
            commands.run_in_shell(self._connection, replace(request, script=sessions.INSTALLER), False)
        except CommandError as error:
            raise type(error)(self.name, script, error.exit_code, error.output, error.what) from None

    def _ready_connection(self) -> TaskConnection:
        if not (self.initialized or self._connection.is_detached):
            self.wait_until_ready()
        self._job._refuse_if_terminated()
        return self._connection

    @property
    def _facts(self) -> sessions.TaskFacts:
        if self._known_facts is None:
            self.wait_until_ready()
        assert self._known_facts is not None
        return self._known_facts

    # Commands

    def run(
        self,
        cmd: str,
        sync: bool = True,
        ignore_errors: bool = False,
        max_wait_sec: float | None = MAX_WAIT_S,
        check_interval: float = 0.5,
    ) -> None:
        """Runs shell text in the lasting shell, after what is queued there. `check_interval` is unused."""
        if transfers.is_upload_line(commands.check_text(cmd)):
            for local, remote in transfers.read_upload_line(cmd):
                self.upload(local, remote)
        else:
            self._in_shell(cmd, False, sync, ignore_errors, max_wait_sec)

    def run_async(self, cmd: str, *args: Any, **kwargs: Any) -> None:
        self.run(cmd, False, *args, **kwargs)

    def run_and_capture_output(
        self,
        cmd: str,
        sync: bool = True,
        ignore_errors: bool = False,
        max_wait_sec: float | None = MAX_WAIT_S,
    ) -> str:
        """As `run`, and returns the command's stdout. Without `sync` there is none yet."""
        return self._in_shell(cmd, sync, sync, ignore_errors, max_wait_sec).decode(errors="replace")

    def _in_shell(
        self, cmd: str, capture: bool, sync: bool, ignore_errors: bool, wait_s: float | None
    ) -> bytes:
        if not (wait_s is None or (isinstance(wait_s, int | float) and wait_s > 0)):
            raise UsageError(f"max_wait_sec is {wait_s!r}. Give a positive number, or None for no limit.")
        wait_s = min(wait_s or FOR_EVER_S, FOR_EVER_S) if sync else None
        request = self._request(commands.check_text(cmd), bool(capture), wait_s)
        return commands.run_in_shell(self._ready_connection(), request, ignore_errors)

    def _request(self, text: str, capture: bool, wait_s: float | None) -> sessions.RunCommand:
        script, timeout_s = self._job._run._script_id, self._machines.settings.wait_for_earlier_s
        return sessions.RunCommand(os.urandom(12).hex(), script, text, capture, wait_s, timeout_s)

    def run_and_stream_output(self, cmd: str, sync: bool = True, ignore_errors: bool = False) -> None:
        """Runs it in a shell of its own, and prints its output as it comes. It ends with this script."""
        text, connection = commands.check_text(cmd), self._ready_connection()
        self._call(lambda: commands.run_and_print(connection, text, ignore_errors), sync)

    def interrupt(self) -> None:
        """Ends the running command as Ctrl-C would, or else by force, and drops the queued ones."""
        connection = self._connection if self._known_facts else self._ready_connection()
        connection.ask(sessions.InterruptShell(), Done)

    def _call(self, work: Callable[[], None], sync: bool) -> None:
        def in_background() -> None:
            try:
                work()
            except (ClusterError, OSError) as error:
                if self.initialized:
                    progress.report(self.name, str(error))

        if sync:
            work()
        else:
            threading.Thread(target=in_background, name=self.name, daemon=True).start()

    # Files

    def upload(
        self,
        local_fn: Path,
        remote_fn: Path | None = None,
        dont_overwrite: bool = False,
        *,
        skip_existing: bool = False,
    ) -> None:
        """A file or a folder, by default under its base name. `skip_existing` means `dont_overwrite`."""
        remote = None if remote_fn is None else os.fspath(remote_fn)
        transfers.upload(
            self._ready_connection(), os.fspath(local_fn), remote, bool(dont_overwrite or skip_existing)
        )

    def download(self, remote_fn: Path, local_fn: Path | None = None) -> None:
        local = None if local_fn is None else os.fspath(local_fn)
        transfers.download(self._ready_connection(), os.fspath(remote_fn), local)

    def file_write(self, remote_fn: Path, contents: str | bytes) -> None:
        content = contents if isinstance(contents, bytes) else contents.encode(errors="surrogateescape")
        transfers.write(self._ready_connection(), os.fspath(remote_fn), content)

    def file_read(self, remote_fn: Path) -> str:
        return transfers.read(self._ready_connection(), os.fspath(remote_fn)).decode(errors="surrogateescape")

    def file_exists(self, remote_fn: Path) -> bool:
        return transfers.exists(self._ready_connection(), os.fspath(remote_fn))

    def _make_folder(self, path: str, *, must_be_new: bool) -> str:
        try:
            return self._connection.ask(sessions.MakeFolder(path, must_be_new), sessions.PathFound).path
        except PermissionError:
            if self._is_rented:
                words = [path, self._facts.username, str(MAX_FOLDER_TRIES if must_be_new else 1)]
                text = shlex.join(["sudo", "-n", "bash", "-c", _MAKE_FOLDER_FOR_USER, "bash", *words])
                if made := commands.run_and_collect(self._connection, text, True)[0]:
                    return made
            raise

    @property
    def _is_rented(self) -> bool:
        return (self._node or self._current_node()).pool in rented_pools(self._machines.client)

    def stream_file(self, fn: Path, sync: bool = True) -> None:
        """Creates the file if it is absent, and prints it as it grows, until Ctrl-C or the task's end."""
        connection, path, printer = self._ready_connection(), os.fspath(fn), progress.OutputPrinter()
        offset = connection.ask(sessions.BeginFollowing(path), sessions.FilePart).next_offset

        def follow(session: Session) -> None:
            nonlocal offset
            session.send(sessions.FollowFile(path, offset))
            while isinstance((frame := session.receive()).message, sessions.FilePart):
                offset = frame.message.next_offset
                printer.print(frame.body)

        self._call(lambda: connection.use(follow), sync)

    # Where it is

    @property
    def instance(self) -> Instance:
        node = self._current_node()
        state = {"Name": "running" if node.state == "ready" else node.state}
        name, placement = node.instance_id or node.id, {"AvailabilityZone": node.zone or ""}
        private, public = node.private_address or LOOPBACK, node.address or ""
        return Instance(name, name, node.instance_type, private, public, placement, state, self.id, node)

    @property
    def ip(self) -> str:
        """Where the other tasks reach it."""
        node = self._node if self.initialized and self._node else self._current_node()
        return node.private_address or LOOPBACK

    @property
    def public_ip(self) -> str:
        if not (address := self._current_node().address):
            self.wait_until_ready()
        return address or self._current_node().address or self.ip

    def _current_node(self) -> NodeView:
        view = self._machines.view()
        if not (view and self.id < len(view.tasks) and (node := view.tasks[self.id].node)):
            raise TaskLostError(f"Task {self.name} has no machine. wait_until_ready() gets it one.")
        return node

    @property
    def port(self) -> int:
        """3000; local tasks share a machine, so each gets the next that is free."""
        return self._facts.port

    @property
    def public_port(self) -> int:
        """6006, likewise. It is closed to the internet: use `tidemill forward`."""
        return self._facts.public_port

    @property
    def taskdir(self) -> str:
        return self._facts.taskdir

    @property
    def username(self) -> str:
        return self._facts.username

    @property
    def logdir(self) -> str:
        return self._job._run.logdir

    @property
    def connect_instructions(self) -> str:
        """A command that joins the lasting shell."""
        rank = f" --rank {self.id}" if self.id else ""
        how = f"-- tmux attach -t {sessions.TMUX_SESSION}" if self._facts.has_tmux else "--attach"
        return f"tidemill ssh {self._machines.job_name}{rank} {how}"
