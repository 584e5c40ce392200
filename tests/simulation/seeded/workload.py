"""Two users who submit, cancel and hold at random, and the account of what became of their jobs."""

import contextlib

from tests.simulation.harness import job
from tests.simulation.rules.money import FOR_MONEY
from tests.simulation.rules.rule import Rule
from tidemill.core import events
from tidemill.model.errors import StoreError
from tidemill.model.jobs import JobState
from tidemill.model.reasons import Why

USERS = ("ada", "ada", "bob")
SHAPES = [
    *({}, {"cpus": 2}, {"cpus": 4, "gib": 12}, {"cpus": 12}),
    *({"gpus": 0.25}, {"gpus": 0.5}, {"gpus": 1}),
]
OUTSIDE_CAUSES = (
    *(Why.CANCELLED, Why.DEPENDENCY_FAILED, Why.DEPENDENCY_CANCELLED, Why.TOO_MANY_BOOT_FAILURES, Why.DOWN),
    *(Why.TOO_MANY_INTERRUPTIONS, Why.TIMED_OUT, Why.QUEUE_TIMEOUT, *FOR_MONEY),
)
ENDS_OF_INTERACTIVE_JOBS = (Why.USER_GONE, Why.EXPIRED, Why.LOST, Why.INTERRUPTED)
TRY_AGAIN_S = 60


class Workload:
    def __init__(self, sim):
        self._sim, self._random = sim, sim.clock.random
        self.accepted = []  # what the store must hold; a restore sets it back
        self._given_ids, self._holds = set(), set()
        self.is_over = False

    def act(self, make_specs=None):
        """Does something at random, or submits what `make_specs` draws."""
        if self.is_over:
            return
        if self._sim.controller.takes_work:
            with contextlib.suppress(StoreError):
                if make_specs:
                    self.submit_together(list(make_specs(self._random)), "ada")
                else:
                    self._act()
        else:
            self._sim.clock.after(TRY_AGAIN_S, self.act, make_specs)

    def submit(self, spec, user):
        return self.submit_together([spec], user)

    def submit_together(self, specs, user):
        ids = self._sim.submit(*specs, user=user) or []
        self._sim.require(self._given_ids.isdisjoint(ids), Rule.IDS_ARE_NEW, ids)
        self._given_ids.update(ids)
        self.accepted += ids
        return ids

    def end(self):
        self.is_over = True
        for name in sorted(self._holds):
            self._sim.tell(events.HoldReleased(name))

    def check_outcomes(self):
        sim = self._sim
        stored = sim.controller.store.read_jobs("1")
        differing = {each.submission.id for each in stored} ^ set(self.accepted)
        sim.require(not differing, Rule.NO_JOB_LOST, sorted(differing))
        for each in stored:
            should_succeed = each.spec.command and each.spec.command[2] == "0"
            is_explained = each.state is JobState.SUCCEEDED or each.reason.has(*OUTSIDE_CAUSES)
            if each.spec.interactive:  # it needs its user, and is not run again
                is_explained = is_explained or each.reason.has(*ENDS_OF_INTERACTIVE_JOBS)
            sim.require(
                is_explained or not should_succeed, Rule.FAILS_FOR_A_REASON, f"{each.id}: {each.reason}"
            )

    def _act(self):
        random, sim = self._random, self._sim
        if self.accepted and random.random() < 0.15:
            sim.tell(events.CancelAsked([random.choice(self.accepted)], Why.CANCELLED(user="ada")))
        elif self._holds and random.random() < 0.2:
            kind = random.choice([events.HoldRevived, events.HoldReleased])
            sim.tell(kind(random.choice(sorted(self._holds))))
        else:
            self.submit(self._spec(), random.choice(USERS))

    def _spec(self):
        random = self._random
        kind = random.choice(
            [
                *[{}] * 3,
                *[{"array": random.randint(2, 24), "max_parallel": random.choice([0, 0, 3])}] * 2,
                {"nodes": 2},
                {"exclusive": True},
                {"nodes": 2, "max_nodes": 3, "engine": "ray"},
                {"hold": random.choice("xy"), "idle_expiry_s": random.choice([100, 900])},
            ]
        )
        if kind.get("hold") in self._sim.state.jobs.holds:
            kind = {}
        if "hold" in kind:
            self._holds.add(kind["hold"])
            return job(nodes=2, pool="pool", **kind)
        if self.accepted and random.random() < 0.3:
            kind = {**kind, random.choice(["after", "after_any"]): (random.choice(self.accepted),)}
        return job(
            random.choice([1, 30, 300, 2000]),
            code=int(random.random() < 0.15),
            retries=random.choice([0, 0, 2]),
            priority=random.choice([0, 0, 5]),
            timeout_s=random.choice([None] * 7 + [200]),
            queue_timeout_s=random.choice([None] * 7 + [600]),
            **random.choice(SHAPES),
            **kind,
        )
