"""Finds and ends the processes of a test's home."""

import contextlib
import os

import psutil

from tests.support.waiting import eventually

_KILL_ROUNDS = 10
TESTS_BY_HOME = {}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _with_children(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.update([process, *process.children(recursive=True)])
    return [process for process in found if is_alive(process.pid)]


def processes_in(home):
    """Its controller, agents and jobs: what runs in it or names it, and their children."""
    return _with_children(
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        for place in (process.info["cwd"] or "", *(process.info["cmdline"] or []))
        if process.pid != os.getpid() and f"{place}/".startswith(f"{home}/")
    )


def _detached_clients_of(home):
    """What has it as TIDEMILL_HOME and has outlived its parent, and so could start its controller again.

    This process's own descendants are spared: a fixture that ends later may own them.
    """
    with_home = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("TIDEMILL_HOME") == str(home)
    ]
    own = _with_children([psutil.Process()]) if with_home else []
    return _with_children(process for process in with_home if process not in own)


def all_processes_of(home):
    return {*_detached_clients_of(home), *processes_in(home)}


def end_processes_of(home, known=()):
    """`known` are those found earlier, whose link to the home may be gone."""
    running = {*known, *all_processes_of(home)}
    for _ in range(_KILL_ROUNDS):
        if not running:
            return
        for process in running:
            with contextlib.suppress(psutil.Error):
                process.kill()
        eventually(lambda running=running: not any(is_alive(p.pid) for p in running), "processes to end")
        running = all_processes_of(home)
    raise AssertionError(f"processes of {home} keep coming: {running}")


def watch(home, test=None):
    """Notes it as the running test's, for the check at the session's end."""
    TESTS_BY_HOME[str(home)] = test or os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]


def end_leftovers(tests_by_home):
    """Ends what is left of these homes, and returns a line for each process."""
    traces = "\0".join(
        f"{p.info['cwd']} {p.info['cmdline']} {(p.info['environ'] or {}).get('TIDEMILL_HOME')}"
        for p in psutil.process_iter(["cwd", "cmdline", "environ"])
    )
    lines = []
    for home, test in tests_by_home.items():
        if home in traces:  # one look at all processes, not one for each of thousands of homes
            for process in all_processes_of(home):
                with contextlib.suppress(psutil.Error):
                    lines.append(f"{test} left process {process.pid} of {home}: {process.cmdline()}")
            end_processes_of(home)
    return lines
