"""A cloud and agents that do as they are told. They alone know how long each job runs."""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tidemill.core import effects, events
from tidemill.model.jobs import AttemptKey, Ending, Outcome
from tidemill.model.machines import Machine, MachineState
from tidemill.model.offers import SPOT, Offer
from tidemill.model.policy import Budget
from tidemill.sim.jobs import TraceJob
from tidemill.sim.plan import answer_plan
from tidemill.sim.scenario import Scenario

SHUTDOWN_S = 30.0  # until a machine is listed as stopped or terminated; it is not billed
SPOT_NOTICE_S = 120.0
_UNLISTED_PART = 8


@dataclass(frozen=True)
class Conditions:
    boot_s: float = 45.0
    spot_lifetime_s: float | None = None  # on average; None if spot machines are never reclaimed
    seed: int = 0


@dataclass
class Rental:
    """One billed spell of a machine. One that is stopped and resumed has several."""

    id: str
    pool: str
    offer: Offer
    launched_s: float
    ended_s: float | None = None
    disk_until_s: float | None = None  # later than ended_s if it was kept stopped


@dataclass
class Run:
    """One attempt of a job."""

    job: TraceJob
    start_s: float
    nodes: list[str] = field(default_factory=list)  # ids of rentals, by rank
    end_s: float | None = None
    finished: bool = False


@dataclass
class _Server:
    listed: Machine
    site: str
    rental: Rental
    spells: int = 1
    node_id: str = ""
    running: dict[AttemptKey, None] = field(default_factory=dict)


class World:
    def __init__(self, scenario: Scenario, conditions: Conditions, jobs: Mapping[str, TraceJob]) -> None:
        self.now = 0.0
        self.news: list[events.Event] = []
        self.rentals: list[Rental] = []
        self.runs: dict[tuple[str, int], Run] = {}
        self.ranks_running = 0
        self.last_activity_s = 0.0  # when a job last started or ended
        self._scenario, self._conditions, self._jobs = scenario, conditions, jobs
        self._random = random.Random(conditions.seed)
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._servers: dict[str, _Server] = {}  # by instance id
        self._by_node: dict[str, _Server] = {}
        # A listing is answered only once it has news, which spares the replay all polling.
        self._asking: set[str] = set()
        self._changed: set[str] = set()
        self._unlisted = 0  # machines that have ended since the last listing
        policy = scenario.policy
        least_cap = min(
            (pool.max_nodes for pool in policy.pools.values() if not pool.capabilities.has_fixed_size),
            default=0,
        )
        self._roomy_fleet = least_cap // 2 if policy.budget == Budget() else 0
        self._handlers: dict[type, Callable[[Any], None]] = {
            effects.FetchOffers: self._fetch_offers,
            effects.PlanPurchases: lambda effect: self.news.append(answer_plan(effect)),
            effects.Launch: self._launch,
            effects.ListMachines: lambda effect: self._asking.add(effect.site),
            effects.Power: self._power,
            effects.Connect: self._connect,
            effects.StartAttempt: self._start_attempt,
            effects.StopAttempt: lambda effect: self._end(effect.node_id, effect.key, Outcome.STOPPED),
        }

    def next_at(self) -> float | None:
        return self._agenda[0][0] if self._agenda else None

    def advance(self, now: float) -> None:
        self.now = now
        while self._agenda and self._agenda[0][0] <= now:
            heapq.heappop(self._agenda)[2]()
        self._answer_listings()

    def perform(self, asked: list[effects.Effect]) -> None:
        for effect in asked:
            if handler := self._handlers.get(type(effect)):
                handler(effect)
        self._answer_listings()

    def _at(self, time_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (time_s, next(self._numbers), action))

    def _fetch_offers(self, effect: effects.FetchOffers) -> None:
        self.news.append(events.OffersFetched(effect.pool, self._scenario.bare_offers(effect.pool)))

    def _launch(self, effect: effects.Launch) -> None:
        order, machines = effect.order, []
        for _ in range(order.count):
            name = f"node-{len(self.rentals) + 1}"
            machine = Machine(
                name, MachineState.RUNNING, order.launch_id, name, name, order.offer.instance_type
            )
            server = self._servers[name] = _Server(
                machine, effect.site, self._rent(name, order.pool, order.offer)
            )
            machines.append(machine)
            if order.offer.market == SPOT and self._conditions.spot_lifetime_s:
                life_s = self._random.expovariate(1 / self._conditions.spot_lifetime_s)
                self._at(self.now + life_s, partial(self._give_notice, server))
        self.news.append(events.Launched(order.launch_id, machines))

    def _rent(self, name: str, pool: str, offer: Offer) -> Rental:
        self.rentals.append(Rental(name, pool, offer, self.now))
        return self.rentals[-1]

    def _connect(self, effect: effects.Connect) -> None:
        server = self._by_node[effect.node.id] = self._servers[effect.node.instance_id]
        server.node_id, rental = effect.node.id, server.rental

        def answer() -> None:
            if rental.ended_s is None:
                self.news.append(events.AgentReady(server.node_id, 0, list(server.running)))

        boots = self._scenario.policy.pools[effect.node.pool].capabilities.owns_machines
        self._at(
            max(self.now, rental.launched_s + (self._conditions.boot_s if boots else 0)),
            answer,
        )

    def _power(self, effect: effects.Power) -> None:
        servers = [self._servers[name] for name in effect.instance_ids if name in self._servers]
        if effect.action == effects.START:
            for server in servers:
                server.spells += 1
                server.rental.disk_until_s = self.now
                name = f"{server.listed.instance_id}.{server.spells}"
                server.rental = self._rent(name, server.rental.pool, server.rental.offer)
            self._relist(servers, MachineState.RUNNING)
        else:
            self._switch_off(servers, for_good=effect.action == effects.TERMINATE)
        self.news.append(events.PowerAnswered(effect.site, effect.action, effect.instance_ids))

    def _switch_off(self, servers: list[_Server], *, for_good: bool) -> None:
        for server in servers:
            for key in list(server.running):
                self._end(server.node_id, key, Outcome.INTERRUPTED)
            if server.rental.ended_s is None:
                server.rental.ended_s = self.now
            if for_good:
                server.rental.disk_until_s = self.now
            state = MachineState.SHUTTING_DOWN if for_good else MachineState.STOPPING
            server.listed = replace(server.listed, state=state, changed_at=self.now)
        self._at(self.now + SHUTDOWN_S, partial(self._finish_switching_off, servers))

    def _finish_switching_off(self, servers: list[_Server]) -> None:
        self._relist([s for s in servers if s.listed.state is MachineState.STOPPING], MachineState.STOPPED)
        ending = [server for server in servers if server.listed.state is MachineState.SHUTTING_DOWN]
        self._relist(ending, MachineState.TERMINATED)

    def _relist(self, servers: list[_Server], state: MachineState) -> None:
        for server in servers:
            server.listed = replace(server.listed, state=state)
            self._unlisted += state is MachineState.TERMINATED
            if state is not MachineState.TERMINATED or self._ends_matter():
                self._changed.add(server.site)

    def _ends_matter(self) -> bool:
        """A listing costs time for every node. Far from any cap, ended machines can wait to share one."""
        fleet = len(self._servers)
        return self._unlisted * _UNLISTED_PART >= fleet or fleet > self._roomy_fleet

    def _answer_listings(self) -> None:
        for site in sorted(self._asking & self._changed) if self._changed else ():
            self._asking.remove(site)
            self._changed.remove(site)
            self._unlisted = 0
            machines = [server.listed for server in self._servers.values() if server.site == site]
            self.news.append(events.Listed(site, self.now, machines))
            for machine in machines:
                if machine.state is MachineState.TERMINATED:
                    self._by_node.pop(self._servers.pop(machine.instance_id).node_id, None)

    def _give_notice(self, server: _Server) -> None:
        def reclaim() -> None:
            if server.rental.ended_s is None:
                server.listed = replace(server.listed, reclaimed=True)
                self._switch_off([server], for_good=True)

        if server.rental.ended_s is None:
            self.news.append(events.SpotNoticed(server.node_id))
            self._at(self.now + SPOT_NOTICE_S, reclaim)

    def _start_attempt(self, effect: effects.StartAttempt) -> None:
        key, node_id = effect.slot.key, effect.slot.node_id
        server, job = self._by_node[node_id], self._jobs[key.job_id]
        self.runs.setdefault(key[:2], Run(job, self.now)).nodes.append(server.rental.id)
        server.running[key] = None
        self.ranks_running += 1
        self.last_activity_s = self.now
        self._at(self.now + job.duration_s, partial(self._end, node_id, key, Outcome.EXITED))

    def _end(self, node_id: str, key: AttemptKey, outcome: Outcome) -> None:
        server = self._by_node.get(node_id)
        if server is None or key not in server.running:
            return
        del server.running[key]
        self.ranks_running -= 1
        run, exited = self.runs[key[:2]], outcome is Outcome.EXITED
        run.finished = exited and (run.finished or run.end_s is None)
        run.end_s = self.last_activity_s = self.now
        self.news.append(events.AttemptEnded(node_id, key, Ending(outcome, 0 if exited else None, self.now)))
