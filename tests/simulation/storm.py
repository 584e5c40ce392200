"""One seed: a random config and workload under random faults, then calm, then a reckoning.

`python -m tests.simulation.storm FIRST LAST` runs a range of seeds; a failing seed replays exactly.
"""

import argparse
import dataclasses
import multiprocessing
import os
import sys
import traceback
from collections import Counter

from tests.simulation import checks, starvation
from tests.simulation.configs import random_policy
from tests.simulation.faults import KINDS, Faults
from tests.simulation.money import Audit
from tests.simulation.rules import Rule
from tests.simulation.shell import Shell
from tests.simulation.workload import Workload
from tests.simulation.world import World
from tidemill.model.changes import DAY_S

STORM_S = 3600.0
LOOKS = 8
STARVATION_SHARE = 0.15
SEEDS_PER_BATCH = 10


class Storm:
    def __init__(self, seed, kinds=()):
        """`kinds` are the faults that may strike. By default the seed chooses them too."""
        self._kinds = kinds
        self.world = World(random_policy(seed), seed=seed, lease_s=[120, 900][seed % 2])
        self.audit = self.world.audit = Audit(self.world)
        self.workload = Workload(self.world)
        self.faults = Faults(self.world, self.workload)

    def run(self):
        world = self.world
        self._schedule()
        for _ in range(LOOKS):
            world.run(STORM_S / LOOKS)
            if world.shell.is_sound:
                checks.check_memory(world)
                self.audit.check_bill()
        self._calm_down()
        world.finish()
        if world.agenda.chance(STARVATION_SHARE):
            starvation.check_large_job_starts(world, self.workload)
            world.finish()
        self.workload.check_outcomes()
        self.audit.check_bill()
        self.audit.check_users()
        return world

    def totals(self):
        world, shell = self.world, self.world.shell
        return Counter(
            steps=len(shell.step_times_s),
            crashes=shell.crashes,
            failed_commits=shell.failed_commits,
            restores=world.restores,
            downs=world.downs,
            faults=self.faults.counts.total(),
            jobs=world.states().total(),
            machines=sum(len(cloud.instances) for cloud in world.clouds.values()),
            **self.audit.sums,
        )

    def _schedule(self):
        agenda, random = self.world.agenda, self.world.agenda.random
        self.faults.begin()
        for _ in range(random.randint(2, 14)):
            agenda.after(random.choice([0, random.uniform(0, STORM_S)]), self.workload.act)
        kinds = self._kinds or random.sample(KINDS, random.randint(1, len(KINDS)))
        for _ in range(random.randint(2, 16)):
            agenda.after(random.uniform(0, STORM_S), self.faults.strike, random.choice(kinds))

    def _calm_down(self):
        """Then lifts what would keep machines up, or jobs waiting, for good."""
        world = self.world
        self.faults.end()
        is_up = world.run(DAY_S, lambda: world.shell.is_sound and not self.faults.pending)
        world.require(is_up, Rule.COMES_TO_REST, "no controller runs")
        self.workload.end()
        policy, budget = world.policy, world.policy.budget
        pools = {name: dataclasses.replace(pool, min_nodes=0) for name, pool in policy.pools.items()}
        world.configure(dataclasses.replace(policy, pools=pools))
        world.run(world.agenda.random.choice([0, STORM_S, DAY_S]), lambda: not world.state.jobs)
        fleet, per_user = (dataclasses.replace(x, daily_usd=None) for x in (budget.fleet, budget.per_user))
        budget = dataclasses.replace(budget, fleet=fleet, per_user=per_user)
        world.configure(dataclasses.replace(world.policy, budget=budget))


def _run_batch(seeds):
    failures, totals = {}, Counter()
    for seed in seeds:
        try:
            storm = Storm(seed)
            storm.run()
            totals += storm.totals()
        except Exception:
            failures[seed] = traceback.format_exc(limit=-2)
    Shell.close_newest()
    return failures, totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    seeds = range(options.first, (options.first if options.last is None else options.last) + 1)
    if not seeds:
        parser.error("the last seed is below the first")
    batches = [seeds[at : at + SEEDS_PER_BATCH] for at in range(0, len(seeds), SEEDS_PER_BATCH)]
    failed, totals = [], Counter()
    with multiprocessing.Pool(min(options.processes, len(batches))) as pool:
        for failures, counts in pool.imap(_run_batch, batches):
            totals += counts
            failed += failures
            for seed, text in failures.items():
                print(f"seed {seed}: {text}", flush=True)
    counted = ", ".join(
        f"{round(count, 2):,} {name.replace('_', ' ')}" for name, count in sorted(totals.items())
    )
    print(f"{len(seeds) - len(failed)} seeds passed, {len(failed)} failed {failed}: {counted}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
