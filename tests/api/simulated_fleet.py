"""Serves the real routes of a simulated controller, whose clock stands still between requests.

So a page and a command see the very same moment, and 200 nodes or a night cost only seconds. It runs as a
process of its own, because the simulation replaces `time.time`. Each line of its input names a step.
"""

import asyncio
import dataclasses
import http.server
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.simulation.controller.simulated_controller import SITE
from tests.simulation.harness import HOUR_S, Simulation, in_regions, job, policy_of, pool_policy
from tidemill.api.access import Authenticator
from tidemill.api.app import create_app
from tidemill.api.calls import AppState
from tidemill.api.middleware import Middleware
from tidemill.api.tokens import TokenFile
from tidemill.core import events
from tidemill.model.jobs import JobState
from tidemill.model.policy import Budget, Limits
from tidemill.model.spec import Caller
from tidemill.schema.changes import NewCode, RetryRequest

DAY_S = 24 * HOUR_S


def named(name, *arguments, **options):
    return dataclasses.replace(job(*arguments, **options), name=name)


def result_of(sim, work):
    tasks = []
    sim.controller.ask(work, tasks.append)
    return tasks[0].result()


def a_working_day(sim):
    """Job 1 moves, 3 fails twice, 4 has members in three states, and 6 waits. A node is stopped."""
    sim.submit(named("train", 100 * HOUR_S, cpus=2, resumable=True), named("prepare", 300, cpus=14))
    sim.run(HOUR_S)
    sim.submit(named("Évaluate", 100, 1, retries=1), user="bo")
    sim.run(HOUR_S)
    sim.clouds[SITE].quota_vcpus = 6  # so that both regions are used
    sim.submit(named("sweep", 1000, 1, cpus=2, array=400, max_parallel=3))
    sim.submit(named("render", 600, gpus=1), user="bo")
    sim.submit(named("report", 60, array=4, after=("1",)))
    sim.run(HOUR_S / 2)


def past_midnight(sim):
    sim.run(DAY_S - sim.clock.now % DAY_S + HOUR_S / 2)


def a_spent_budget(sim):
    """Job 7 times out, is retried with more time and new code, and is stopped."""
    sim.submit(named("tune", HOUR_S, timeout_s=60, workdir="/project", git_commit="a" * 40))
    assert sim.run(HOUR_S, lambda: sim.job("7").state is JobState.FAILED)
    request = RetryRequest(["7"], {"timeout": "2h"}, current_code=True)

    async def retry():
        retries = sim.controller.runtime.service.retries()
        (wanted,) = (await retries.preview(Caller("ada"), request)).code_wanted
        request.code = [NewCode(wanted.key, git_commit="b" * 40)]
        await retries.retry(Caller("ada"), request)

    sim.revised.add(7)
    result_of(sim, retry())
    assert sim.run(HOUR_S, lambda: sim.job("7").state is JobState.RUNNING)
    former = sim.policy
    sim.configure(dataclasses.replace(former, budget=Budget(Limits(daily_usd=0.01), on_exceed="stop")))
    sim.run(60)
    sim.configure(former)


def a_rented_controller(sim):
    sim.tell(events.ControllerBilled(0.0125, {}))


def a_large_fleet(sim):
    sim.clouds[SITE].quota_vcpus = 1000
    sim.submit(
        *(named(f"scan-{n}", 100 + 7 * n, cpus=1, instance_type="c.small", array=100) for n in range(50))
    )
    assert sim.run(HOUR_S, lambda: len(sim.spawns) > 5000)


STEPS = {
    step.__name__: step
    for step in (a_working_day, past_midnight, a_spent_budget, a_rented_controller, a_large_fleet)
}


async def at_once(work, *arguments):
    return work(*arguments)


class Fleet:
    def __init__(self):
        pool = pool_policy("cloud", SITE, max_nodes=200, idle_timeout_s=300, keep_stopped_s=3 * DAY_S)
        budget = Budget(Limits(daily_usd=60, monthly_usd=900))
        self.sim = Simulation(policy_of(in_regions(pool), budget=budget), checks_whole_fleet=False)
        self.sim.run(1)
        self.sim.controller.runtime.service.disk_use.read = lambda: at_once(lambda: None)  # it takes time
        access = Authenticator(TokenFile(self.sim.controller.home.path))
        self.token, middleware = (
            access.tokens.create("ada", "admin"),
            Middleware(access, 1e9, lambda: None, ""),
        )
        app = create_app(AppState(self.sim.controller.runtime, access, middleware, None))
        self._transport = httpx.ASGITransport(middleware.wrap(app, trusted=False))

    def answer(self, request):
        async def ask():
            reply = await self._transport.handle_async_request(request)
            return reply, b"".join([chunk async for chunk in reply.stream])

        return result_of(self.sim, ask())


def serve():
    asyncio.to_thread = at_once  # the simulated loop has no threads
    worker = ThreadPoolExecutor(1)  # the store belongs to one thread
    fleet = worker.submit(Fleet).result()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "wait=true" in self.path or "follow=true" in self.path:
                self.send_error(504)  # it would never end
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            address = f"http://{self.headers['Host']}{self.path}"
            request = httpx.Request(self.command, address, headers=self.headers.items(), content=body)
            reply, content = worker.submit(fleet.answer, request).result()
            self.send_response(reply.status_code)
            for header in reply.headers.multi_items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(json.dumps([f"http://127.0.0.1:{server.server_port}", fleet.token]), flush=True)
    for line in sys.stdin:
        worker.submit(STEPS[line.strip()], fleet.sim).result()
        print(fleet.sim.clock.now, flush=True)
    worker.submit(fleet.sim.controller.close_newest).result()


if __name__ == "__main__":
    serve()
