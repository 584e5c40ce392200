"""TidemillCluster, with the real Dask on local nodes."""

import asyncio
import os
import subprocess
import sys
import urllib.request

import pytest

from tests.engines import helpers
from tests.engines.helpers import PATIENCE_S, exit_codes, wait_for_ranks
from tests.support import eventually
from tidemill.model.errors import InputError, TidemillError

distributed = pytest.importorskip("distributed")
from tidemill.integrations.dask import TidemillCluster  # noqa: E402

CONFIG = helpers.CONFIG
pytestmark = pytest.mark.timeout(4 * PATIENCE_S)


def wait_for_size(cluster, size):
    eventually(lambda: len(cluster.workers) == size, f"{size} workers", timeout_s=PATIENCE_S)


def test_it_scales_moves_results_adapts_and_closes(shared_home, caplog):
    env = helpers.guarded(TIDEMILL_ENGINE_GROW_AFTER_S="0.1")
    with (
        TidemillCluster(2, memory="1GiB", env=env, dashboard=True) as cluster,
        cluster.get_client() as client,
    ):
        cluster.wait_for_workers(2, timeout=PATIENCE_S)
        assert {name: w["memory_limit"] for name, w in cluster.workers.items()} == {
            "0-0": 1 << 30,
            "1-0": 1 << 30,
        }
        assert "workers=2" in repr(cluster)
        assert cluster.plan == cluster.requested == cluster.observed == {"0-0", "1-0"}
        with pytest.raises(InputError, match=r"Use Client\(cluster\)"):
            distributed.Client(cluster.scheduler_address)
        assert cluster.scheduler_address.startswith("tls://127.0.0.1:")
        with distributed.Client(cluster.scheduler_address, security=cluster.security) as second:
            assert second.submit(abs, -1).result() == 1
        with pytest.raises(AttributeError, match="tidemill show"):
            cluster.job_script()
        assert "Register worker" in cluster.get_logs()["Scheduler"]
        with urllib.request.urlopen(cluster.dashboard_link.replace("status", "health")) as page:
            assert page.read() == b"ok"

        # Scattered data cannot be computed again.
        data = client.scatter(b"only copy", workers=["1-0"])
        cluster.scale(jobs=0)
        assert cluster.plan == set()
        wait_for_ranks(cluster.job, lambda codes: codes[1] == 0)
        assert (data.result(), list(cluster.workers)) == (b"only copy", ["0-0"])
        data.release()
        wait_for_size(cluster, 0)

        rank = client.submit(os.getenv, "TIDEMILL_RANK")
        eventually(lambda: "has no workers" in caplog.text, "a warning", timeout_s=PATIENCE_S)
        cluster.adapt(minimum=None, maximum_jobs=1, interval="500ms", wait_count=2, worker_key=None)
        assert rank.result(PATIENCE_S) == "0"
        rank.release()
        wait_for_size(cluster, 0)

        with pytest.raises(InputError, match="max_nodes"):
            cluster.scale(101)
        with pytest.raises(InputError, match="maximum"):
            cluster.adapt(minimum=2, maximum_cores=1)
        processes = helpers.family(shared_home, cluster.job)

    assert (cluster.job.state, exit_codes(cluster.job)) == ("succeeded", {0: 0, 1: 0})
    assert "PRIVATE KEY" not in cluster.job.logs()
    helpers.assert_nothing_left(shared_home, processes)
    with pytest.raises(TidemillError, match="closed"):
        cluster.scale(1)


def test_it_works_asynchronously_and_notices_the_end_of_its_job(shared_home):
    async def use():
        options = {
            "cores": 2,
            "resources": {"disk": 1},
            "env_vars": helpers.guarded(),
            "abandon_after": "30s",
        }
        async with TidemillCluster(asynchronous=True, **options) as cluster:
            await cluster.scale(cores=2)
            assert cluster.plan == {"0-0", "0-1"}
            async with distributed.Client(cluster, asynchronous=True) as client:
                await cluster.wait_for_workers(2, timeout=PATIENCE_S)
                assert await client.submit(abs, -3, resources={"disk": 1}) == 3
            assert set(exit_codes(cluster.job)) == {0}
            cluster.job.cancel()
            await asyncio.to_thread(
                eventually, lambda: cluster.status.name == "closed", "it", timeout_s=PATIENCE_S
            )

    asyncio.run(use())


def test_the_example_runs_and_a_killed_script_leaves_no_job(shared_home):
    helpers.copy_examples(shared_home)
    # The scripts stay as users would write them, and their jobs get the network guard all the same.
    guard = f"""
        import functools, runpy, sys, tidemill.integrations.dask as dask
        dask.TidemillCluster = functools.partial(dask.TidemillCluster, env={helpers.guarded()!r})
        sys.argv.pop(0)
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    shared_home.write("guarded.py", guard)
    shared_home.write(
        "killed.py",
        """
        import os
        from tidemill.integrations.dask import TidemillCluster
        print(TidemillCluster(abandon_after="10s").job.id, flush=True)
        os.kill(os.getpid(), 9)
        """,
    )
    # Its Python is not on the PATH.
    settings = {"stdout": subprocess.PIPE, "text": True, "env": {**os.environ, "PATH": os.defpath}}
    with (
        subprocess.Popen([sys.executable, "guarded.py", "killed.py"], **settings) as killed,
        subprocess.Popen([sys.executable, "guarded.py", "primes_cluster.py", "10000"], **settings) as example,
    ):
        assert (example.stdout.read(), example.wait()) == ("1229 primes below 10000\n", 0)
        job = shared_home.client.job(killed.stdout.read().strip()).wait(PATIENCE_S)
    assert job.state == "failed" and "not heard from for 10 s" in job.logs("stderr")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": 3}, "takes no `nodes`"),
        ({"cpu_count": 3}, "unknown option"),
        ({"processes": 2}, "processes is 2"),
        ({"n_workers": -1}, "0 or more"),
        ({"n_workers": 3, "max_nodes": 2}, "higher max_nodes"),
        ({"abandon_after": "soon"}, "abandon_after is 'soon'"),
        ({"cpus": 999}, "999"),
    ],
)
def test_a_mistake_is_refused_and_starts_nothing(shared_home, options, message):
    with pytest.raises(InputError, match=message):
        TidemillCluster(**options)
    assert not shared_home.client.jobs(state=["queued", "running"])


def test_a_failed_start_says_why_and_a_slow_one_is_cancelled(shared_home):
    with pytest.raises(TidemillError, match=r"(?s)setup.*no such package"):
        TidemillCluster(setup="echo no such package; exit 1")
    with pytest.raises(TimeoutError, match="start_timeout"):
        TidemillCluster(setup="sleep 600", start_timeout="0.3s", name="slow")
    shared_home.until("slow", "cancelled")


def test_without_dask_the_import_names_the_extra():
    script = "import sys; sys.modules['distributed'] = None; import tidemill.integrations.dask"
    assert (
        "tidemill[dask]"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
