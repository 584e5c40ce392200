"""One seed: a random config and workload under random faults, then calm, then a reckoning.

`python -m tests.simulation.storm FIRST LAST` runs a range of seeds; a failing seed replays exactly.
"""

import dataclasses
import random
import sys
import traceback
from collections import Counter
from functools import partial

from tests.simulation import checks
from tests.simulation.shell import SITE
from tests.simulation.world import World, job, offers_of, policy_of
from tidemill.core import events
from tidemill.model.jobs import JobState
from tidemill.model.machines import Fault, LaunchOrder
from tidemill.model.offers import MARKETS, SPOT
from tidemill.model.policy import Budget, Limits, PoolPolicy

STORM_S = 3600.0
LONGEST_LAG_S = 120.0
EXCUSES = (
    "cancelled it",
    "comes after",
    "failed to come up",
    "interrupted",
    "queue timeout",
    "budget",
    "timeout",
)


class Storm:
    def __init__(self, seed):
        self.world = World(_policy(seed), seed=seed, lease_s=[120, 900][seed % 2])
        self.agenda, self.cloud, self.shell = self.world.agenda, self.world.cloud, self.world.shell
        self.random = self.agenda.random
        self.accepted, self.holds, self.faults = [], set(), Counter()
        self.is_calm = False

    def run(self, calm_s=30 * 86400):
        random, world = self.random, self.world
        self.cloud.quota_is_named = random.random() < 0.7
        self.shell.crash_rate = random.choice([0, 0.002, 0.02])
        self.shell.downtime_s = lambda: random.choice([0.5, 5, 60, 1500])
        self.shell.lost_reply_rate = random.choice([0, 0.05, 0.3])
        flaw_rate = random.choice([0, 0.05, 0.3])
        self.cloud.flaw_for = lambda _: (
            random.choice(["dead", "setup", "stillborn"]) * self.agenda.chance(flaw_rate)
        )
        for _ in range(random.randint(2, 14)):
            self.agenda.after(random.choice([0, random.uniform(0, STORM_S)]), self._use)
        kinds = random.sample(FAULTS, random.randint(1, len(FAULTS)))
        for _ in range(random.randint(2, 16)):
            self.agenda.after(random.uniform(0, STORM_S), self._strike, random.choice(kinds))
        for _ in range(8):
            world.run(STORM_S / 8)
            if self.shell.is_up:
                checks.check_memory(world)
        self._calm_down()
        world.finish(within_s=calm_s)
        self._reckon()
        return world

    def _use(self):
        random, world = self.random, self.world
        if self.is_calm:
            return
        if not self.shell.is_up:
            self.agenda.after(60, self._use)
        elif self.accepted and random.random() < 0.15:
            world.tell(events.CancelAsked([random.choice(self.accepted)], "ada cancelled it"))
        elif self.holds and random.random() < 0.2:
            kind = random.choice([events.HoldRevived, events.HoldReleased])
            world.tell(kind(random.choice(sorted(self.holds))))
        else:
            self.accepted += world.submit(self._spec()) or []

    def _spec(self):
        random = self.random
        shape = random.choice(
            [{}, {"cpus": 2}, {"cpus": 4, "gib": 12}, {"cpus": 12}, {"gpus": 0.5}, {"gpus": 1}]
        )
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
        if kind.get("hold") in self.world.state.holds:
            kind = {}
        if "hold" in kind:
            self.holds.add(kind["hold"])
            return job(nodes=2, **kind)
        if self.accepted and random.random() < 0.3:
            kind = {**kind, random.choice(["after", "after_any"]): (random.choice(self.accepted),)}
        return job(
            random.choice([1, 30, 300, 2000]),
            code=int(random.random() < 0.15),
            retries=random.choice([0, 0, 2]),
            priority=random.choice([0, 0, 5]),
            timeout_s=random.choice([None] * 7 + [200]),
            queue_timeout_s=random.choice([None] * 7 + [600]),
            **shape,
            **kind,
        )

    def _strike(self, fault):
        self.faults[fault.__name__] += 1
        fault(self, self.random.choice([20, 200, 2500]))

    def _for_a_while(self, for_s, target, attribute, value, usual):
        setattr(target, attribute, value)
        self.shell.check_links()
        self.agenda.after(for_s, setattr, target, attribute, usual)

    def _some_machine(self, act, market=None):
        machines = [each for each in self.cloud.alive.values() if market in (None, each.offer.market)]
        if machines:
            act(self.random.choice(machines))

    def crash(self, for_s):
        self.shell.crash(for_s)

    def sleep(self, for_s):
        self.shell.sleep(for_s * 10)

    def clock_jump(self, by_s):
        self.shell.jump_clock(self.random.choice([-by_s, by_s * 40]))

    def outage(self, for_s):
        self._for_a_while(for_s, self.shell, "online", False, True)

    def refusals(self, for_s):
        self._for_a_while(
            for_s, self.cloud, "refusing", self.random.choice([Fault.THROTTLED, Fault.DENIED]), None
        )

    def late_visibility(self, for_s):
        self._for_a_while(for_s, self.cloud, "lag_s", self.random.choice([5, 25, LONGEST_LAG_S]), 0.0)

    def sold_out(self, for_s):
        which = self.random.choice([lambda o: True, lambda o: o.zone == "a", lambda o: o.market == SPOT])
        self._for_a_while(for_s, self.cloud, "sold_out", which, lambda offer: False)

    def quota(self, for_s):
        self._for_a_while(for_s, self.cloud, "quota_vcpus", self.random.choice([0, 5, 16]), None)

    def partition(self, for_s):
        def cut(machine):
            machine.was_troubled = machine.was_troubled or for_s > 100
            self._for_a_while(for_s, machine, "cut_off", True, False)

        self._some_machine(cut)

    def reclaim(self, _):
        self._some_machine(partial(self.cloud.reclaim, notice_s=self.random.choice([0, 120])), SPOT)

    def power_cut(self, _):
        self._some_machine(self.cloud.power_off)

    def orphan(self, _):
        if self.cloud.instances:
            self.world.planted.add("forgotten")
            self.cloud.plant(LaunchOrder("forgotten", "", "", "pool", offers_of()[0], 1, 1, "")).flaw = "dead"

    def new_settings(self, _):
        policy = self.world.policy
        name, stamp = self.random.choice(list(policy.pools)), str(self.agenda.now)
        pools = {**policy.pools, name: dataclasses.replace(policy.pools[name], config_hash=stamp)}
        self.world.configure(dataclasses.replace(policy, pools=pools))

    def _calm_down(self):
        self.is_calm = True
        self.shell.crash_rate = self.shell.lost_reply_rate = 0.0
        self.cloud.flaw_for = lambda _: ""
        assert self.world.run(86400, lambda: self.shell.is_up)
        policy = self.world.policy
        pools = {name: dataclasses.replace(pool, min_nodes=0) for name, pool in policy.pools.items()}
        if pools != policy.pools:
            self.world.configure(dataclasses.replace(policy, pools=pools))
        for name in sorted(self.holds):
            self.world.tell(events.HoldReleased(name))

    def _reckon(self):
        stored = self.shell.store.read_jobs("1")
        assert {each.submission.id for each in stored} == set(self.accepted), "a job was lost or invented"
        for each in stored:
            if each.spec.command and each.spec.command[2] == "0" and each.state is not JobState.SUCCEEDED:
                assert any(excuse in each.reason for excuse in EXCUSES), (each.id, each.reason)
            assert each.failures <= each.spec.retries


FAULTS = [
    *(Storm.crash, Storm.sleep, Storm.clock_jump, Storm.outage, Storm.refusals, Storm.late_visibility),
    *(Storm.sold_out, Storm.quota, Storm.partition, Storm.reclaim, Storm.power_cut, Storm.orphan),
    Storm.new_settings,
]


def _policy(seed):
    choose = random.Random(f"policy {seed}").choice
    pools = [
        PoolPolicy(
            name,
            SITE,
            market=choose(MARKETS),
            min_nodes=choose([0, 0, 0, 1]),
            max_nodes=choose([2, 4, 8]),
            idle_timeout_s=choose([0, 60, 300]),
            keep_stopped_s=choose([0, 600]),
            boot_timeout_s=300,
            lost_after_s=choose([300, 1800]),
        )
        for name in choose([["pool"], ["pool"], ["pool", "spare"]])
    ]
    limits = Limits(hourly_usd=choose([None, None, 1.5, 4.0]), daily_usd=choose([None, None, None, 2.0]))
    return policy_of(*pools, budget=Budget(limits, on_exceed=choose(["drain", "stop"])))


def main(first, last):
    failed, totals = [], Counter()
    for seed in range(first, last + 1):
        storm = Storm(seed)
        try:
            world = storm.run()
        except Exception:
            failed.append(seed)
            print(f"seed {seed}:", traceback.format_exc(limit=-2))
            continue
        totals.update(
            steps=len(world.shell.step_times_s), crashes=world.shell.crashes, faults=storm.faults.total()
        )
        totals.update(jobs=world.states().total(), machines=len(world.cloud.instances))
    print(f"{last - first + 1 - len(failed)} seeds passed, {len(failed)} failed {failed}: {dict(totals)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[-1])))
