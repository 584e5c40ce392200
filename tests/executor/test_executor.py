"""tidemill.Executor on a local pool."""

import concurrent.futures as futures
import contextlib
import importlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref

import pytest

import tidemill
from tests.docs.pages import ROOT
from tests.support import eventually
from tests.support.servers import TEAM_CONFIG, TeamServer
from tidemill import Executor, InputError, JobError
from tidemill.client.submitting import PendingSubmission
from tidemill.common import call_names, notices
from tidemill.executor import calls, runner
from tidemill.model.errors import ForbiddenError

CONFIG = "pools:\n  here: {provider: local, cpus: 2, memory: 8GiB, max_nodes: 1}\n"


@pytest.fixture
def pool(shared_home):
    with Executor() as executor:
        yield executor


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setattr(notices, "announce", (said := []).append)
    return said


def live(home):
    return [job.id for job in home.client.jobs(state=["queued", "running"])]


def script(home, text, **settings):
    home.write("script.py", "import tidemill, time\n" + textwrap.dedent(text))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "script.py"], env=home.environ(), **pipes, **settings)


def test_the_runner_repeats_the_names_of_the_client():
    assert (runner.CALL_VARIABLE, runner.RESULT_FILE) == (call_names.CALL_VARIABLE, call_names.RESULT_FILE)


def test_futures_work_with_the_standard_functions(pool, shared_home):
    step, called = 10, []
    made = [pool.submit(lambda x, *, fn: x * step + fn, n, fn=1) for n in range(3)]
    made[0].add_done_callback(called.append)
    assert sorted(each.result() for each in futures.as_completed(made, 30)) == [1, 11, 21]
    pool.shutdown()
    assert called == made[:1]
    assert made[1].job.state == "succeeded"
    assert os.listdir(shared_home.work) == []
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


def test_a_later_job_settles_while_an_earlier_one_runs(pool):
    slow, quick = pool.submit_array(time.sleep, [60, 0])
    single = pool.submit(abs, -1)
    assert futures.wait([quick, single], 30).not_done == set()
    assert slow.running()
    assert slow.cancel()
    assert futures.wait([slow], 0).done == {slow}
    pool.shutdown()
    assert slow.job.state == "cancelled"


def test_a_map_is_one_array_of_chunks(pool, shared_home):
    assert list(pool.map(pow, range(25), itertools.repeat(2), chunksize=10)) == [n * n for n in range(25)]
    assert shared_home.client.jobs(fold=True, limit=1)[0].members["succeeded"] == 3
    assert list(pool.map(abs, [])) == []


def test_a_map_past_the_limit_is_several_arrays(pool, monkeypatch):
    monkeypatch.setattr(calls, "MAX_ARRAY_SIZE", 2)
    monkeypatch.setattr(calls, "PART_BYTES", 1)
    made = pool.submit_array(str, range(5))
    assert [each.result() for each in made] == list("01234")
    assert [each.job.id.partition(".")[2] for each in made] == list("01010")


def test_what_all_calls_share_is_stored_once_and_keeps_its_identity(pool):
    graph = {"nodes": [[n] for n in range(3)], "weights": os.urandom(2 << 20)}
    items = [{"graph": graph, "node": node} for node in graph["nodes"]]
    made = pool.submit_array(lambda it: [node is it["node"] for node in it["graph"]["nodes"]], items)
    assert [each.result().index(True) for each in made] == [0, 1, 2]
    sizes = {each.path: each.size_bytes for each in made[0].job.info().inputs}
    assert sizes[runner.ARGUMENTS_FILE] < 1000
    assert 2 << 20 < sizes[runner.CALL_FOLDER] < 4 << 20


def test_exceptions_come_back_as_themselves(pool):
    class Picky(Exception):
        def __init__(self, what, count=0):
            super().__init__(f"{count} {what}")
            self.count, self.lock = count, threading.Lock()

    def fail(kind):
        if kind == "picky":
            raise Picky("rows", 3)
        return sys.exit(0) if kind == "exit" else open(kind)

    picky, missing, exited = (each.exception() for each in pool.submit_array(fail, ["picky", "no", "exit"]))
    assert (type(picky), str(picky), picky.count) == (Picky, "3 rows", 3)
    assert 'test_executor.py", line' in str(picky.__cause__)
    assert (type(missing), missing.filename) == (FileNotFoundError, "no")
    assert (type(exited), exited.code) == (SystemExit, 0)


def test_a_call_without_a_result_raises_its_reason(pool):
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    expected = {
        pool.submit(os._exit, 0): "exited before its call returned",
        pool.submit(lambda: (print("last words", file=sys.stderr), os.kill(os.getpid(), 9))): "last words",
        pool.submit(lambda: threading.Lock()): "value, a lock, cannot be pickled",
        pool.submit(Unloadable): "cannot be unpickled here",
        (outside := pool.submit(time.sleep, 60)): "was cancelled",
    }
    outside.job.cancel()
    for future, words in expected.items():
        with pytest.raises(JobError, match=words) as caught:
            future.result(30)
        assert caught.value.job == future.job


def test_the_result_of_an_earlier_job_or_attempt_is_never_taken(pool):
    def flaky(last):
        if os.environ["TIDEMILL_ATTEMPT"] == "1":
            raise ValueError("first")
        return os._exit(last) if isinstance(last, int) else last

    def forge():
        with open(".tidemill-result", "wb") as file:
            file.write(forged)
        os._exit(0)

    first = pool.submit(abs, -1)
    first.result()
    forged = result_bytes(first.job)
    assert isinstance(pool.submit(forge).exception(), JobError)
    with Executor(after=first.job) as later, Executor(retries=1) as retried:
        assert isinstance(later.submit(os._exit, 0).exception(), JobError)
        good, silent, crashed = retried.submit_array(flaky, ["second", 0, 3])
    assert good.result() == "second"
    assert [type(each.exception()) for each in (silent, crashed)] == [JobError, JobError]


def result_bytes(job):
    with job._connection.open("GET", f"/jobs/{job.id}/file", query={"path": runner.RESULT_FILE}) as reply:
        return reply.read()


def test_what_cannot_be_pickled_is_named_at_submit(pool, shared_home):
    settings = {"guard": threading.Lock()}
    before = shared_home.client.jobs(limit=1)
    with pytest.raises(InputError, match=r"function > variable settings > item 'guard', which is <_thread"):
        pool.submit(lambda: settings)
    with pytest.raises(pickle.PicklingError, match="argument 1, which is <generator"):
        pool.map(list, [[], (n for n in ()), []])
    assert shared_home.client.jobs(limit=1) == before


@pytest.mark.parametrize(
    "options", [{"array": 2}, {"in_place": True}, {"gpu_count": 1}, {"max_workers": 0}, {"memory": "lots"}]
)
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(InputError):
        Executor(**options)


def test_another_python_is_named_at_either_end(pool, monkeypatch):
    done, here = pool.submit(abs, -1), runner.PYTHON
    done.result()
    monkeypatch.setattr(runner, "PYTHON", "cpython-3.7")
    with pytest.raises(JobError, match=rf"job has Python {here} .* caller has cpython-3\.7"):
        pool.submit(abs, -1).result()
    with pytest.raises(JobError, match=rf"ran on Python {here}, and this is cpython-3\.7"):
        pool.future(done.job).result()


def test_files_stay_with_the_job_whatever_output_says(shared_home, notes):
    def write():
        for name in ("a.txt", "b.log"):
            open(name, "w").close()
        return 1

    for pattern in ("*.txt", "!*.log"):
        with Executor(output=pattern) as pool:
            future = pool.submit(write)
        assert future.result() == 1
        assert "wrote a.txt" in notes[-1]
        assert os.listdir() == []
    assert future.job.fetch().written == ["a.txt"]


def test_a_module_runs_as_it_was_imported(shared_home, monkeypatch):
    monkeypatch.syspath_prepend(shared_home.work)
    known = shared_home.write("known_helper.py", "SCALE = 1\ndef scale(): return SCALE\n")
    helper = importlib.import_module("known_helper")
    with Executor() as pool:
        known.write_text("SCALE = 22\ndef scale(): return SCALE\n")
        assert pool.submit(helper.scale).result() == 1
        assert pool.submit(importlib.reload(helper).scale).result() == 22
        # This one is edited before the executor has seen it.
        shared_home.write("lost_helper.py", "def get(): return 1\n")
        importlib.invalidate_caches()
        lost = importlib.import_module("lost_helper")
        shared_home.write("lost_helper.py", "def get(): return 2\n")
        with pytest.raises(RuntimeError, match="lost_helper was edited"):
            pool.submit(lost.get).result()
    del sys.modules["known_helper"], sys.modules["lost_helper"]


def test_a_script_runs_on_a_python_without_tidemill_or_cloudpickle(shared_home, tmp_path):
    bare = tmp_path / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    shared_home.write("lib/sibling.py", "from tidemill import Executor\ndef double(n): return 2 * n\n")
    (tmp_path / "outside.py").write_text("OFFSET = 100\n")
    text = f"""
        import dataclasses, sys
        sys.path += ["lib", ".."]
        import outside, sibling
        UNIT = "m"
        @dataclasses.dataclass
        class Length:
            n: int
            def show(self): return f"{{self.n}}{{UNIT}}"
        def work(length): return Length(sibling.double(length.n) + outside.OFFSET), sys.prefix
        sys.executable = "{bare}/bin/python"
        length, prefix = tidemill.Executor().submit(work, Length(2)).result()
        UNIT = "km"
        print(length == Length(104), length.show(), prefix)
    """
    shared_home.client.status()
    stdout, stderr = script(shared_home, text).communicate(timeout=60)
    assert stdout == f"True 104km {bare}\n", stderr


def test_stopping_early_leaves_no_job(shared_home):
    with Executor() as pool, pytest.raises(futures.TimeoutError):
        list(pool.map(time.sleep, [60] * 5, timeout=0.1))
    assert live(shared_home) == []
    with contextlib.suppress(KeyError), Executor() as pool:
        future = pool.submit(time.sleep, 60)
        raise KeyError
    assert future.cancelled()
    assert live(shared_home) == []


def test_cancel_futures_lets_running_calls_finish(shared_home, tmp_path):
    def wait_for(path):
        while not os.path.exists(path):
            time.sleep(0.01)

    pool = Executor(max_workers=1)
    made = pool.submit_array(wait_for, [tmp_path / "go"] * 3)
    shared_home.until(made[0].job, "running")
    pool.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "go").touch()
    pool.shutdown()
    assert [each.job.state for each in made] == ["succeeded", "cancelled", "cancelled"]
    assert [each.cancelled() for each in made] == [False, True, True]


@pytest.mark.parametrize("ending", ["time.sleep(60)", "pool.shutdown()", "atexit.register(print)"])
def test_ctrl_c_leaves_no_job(shared_home, ending):
    text = f"""
        import atexit, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = tidemill.Executor()
        pool.map(time.sleep, [60] * 3)
        print(flush=True)
        {ending}
    """
    process = script(shared_home, text)
    process.stdout.readline()
    eventually(lambda: len(shared_home.client.jobs(state="running")) == 2, "two calls to start")
    time.sleep(0.2)  # for it to reach its wait
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
    eventually(lambda: not live(shared_home), "the jobs to end")


@pytest.mark.parametrize(("number", "ignored"), [(signal.SIGTERM, "SIGHUP"), (signal.SIGHUP, "SIGTERM")])
def test_a_signal_that_ends_the_program_cancels_its_jobs_even_during_a_submit(shared_home, number, ignored):
    text = f"""
        import os, signal
        from tidemill.client.submitting import PendingSubmission
        signal.signal({number}, signal.SIG_DFL)
        signal.signal(signal.{ignored}, signal.SIG_IGN)
        pool = tidemill.Executor()
        pool.map(time.sleep, [60] * 3)
        signal.raise_signal(signal.{ignored})
        def interrupted(submission, send=PendingSubmission.send):
            receipt = send(submission)
            print(*receipt.ids, flush=True)
            os.kill(os.getpid(), {number})
            time.sleep(0.1)
            return receipt
        PendingSubmission.send = interrupted
        pool.submit(time.sleep, 60)
    """
    process = script(shared_home, text)
    job_id, stderr = process.communicate(timeout=30)
    assert (process.returncode, stderr) == (-number, "")
    shared_home.until(job_id.strip(), "cancelled")
    eventually(lambda: not live(shared_home), "the jobs to end")


def test_max_workers_limits_all_of_an_executors_calls_together(shared_home):
    with Executor(max_workers=1) as pool:
        first, single, [member] = (
            pool.submit(time.sleep, 60),
            pool.submit(abs, -1),
            pool.submit_array(abs, [-2]),
        )
        assert all("executor runs at most 1" in each.job.info().reason for each in (single, member))
        first.cancel()
    assert (single.result(), member.result()) == (1, 2)


def test_a_map_keeps_no_value_that_it_has_yielded(pool):
    values = pool.map(lambda n: {n}, range(2))
    _watched = pool._watcher.futures()  # as its thread has them while it reads the other results
    first = weakref.ref(next(values))
    eventually(lambda: first() is None, "the value to be freed")


def test_a_later_program_takes_up_a_result(pool, shared_home):
    text = """
        pool = tidemill.Executor()
        print(pool.submit(lambda: time.sleep(0.3) or "kept").job.id)
        pool.detach()
    """
    job_id = script(shared_home, text).communicate(timeout=30)[0].strip()
    assert pool.future(job_id).result(30) == "kept"
    with pytest.raises(InputError, match="not a call"):
        pool.future(shared_home.client.submit(["true"]))
    with pytest.raises(tidemill.NotFoundError):
        pool.future(99999)


def test_ctrl_c_while_the_request_is_under_way_leaves_no_job(pool, shared_home, monkeypatch):
    def interrupted(submission, send=PendingSubmission.send):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        receipts.append(send(submission))
        return receipts[0]

    receipts, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(PendingSubmission, "send", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pool.submit(time.sleep, 60)
    signal.signal(signal.SIGINT, before)
    shared_home.until(receipts[0].ids[0], "cancelled")


def test_only_its_owner_reads_a_result_on_a_team_server(home):
    home.configure(TEAM_CONFIG)
    with contextlib.closing(TeamServer(home)) as server:
        ada, admin = (
            Executor(client=tidemill.Client(url=server.url, token=server.tokens[name]))
            for name in ("ada", "root-admin")
        )
        future = ada.submit(lambda: "hers")
        assert future.result(30) == ada.future(future.job).result(30) == "hers"
        with pytest.raises(ForbiddenError, match="is ada's"):
            admin.future(future.job)


def test_the_example(shared_home):
    example = ROOT / "examples/executor"
    command = [sys.executable, example / "search.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"$ python search.py\n{printed}```" in (example / "README.md").read_text()


def test_futures_outlast_a_restart_of_the_controller_but_not_down(home):
    with Executor() as pool:
        future = pool.submit(lambda: time.sleep(0.5) or 7)
        home.kill_controller()
        assert future.result(60) == 7
        future = pool.submit(time.sleep, 60)
        home.client.down()
        assert isinstance(future.exception(60), JobError)
