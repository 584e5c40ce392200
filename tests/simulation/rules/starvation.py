"""A large job in an endless stream of small ones. In a workload that ends, no job could be seen to starve."""

from tests.simulation.harness import job
from tests.simulation.rules.rule import Rule
from tidemill.model.jobs import JobState

SMALL_S = (200, 400)
SMALL_WAITING = 2
CHECK_EVERY_S = 30
FIRST_START_S, FILL_S = 3600, 120
# It waits for the earlier jobs that run, for those that wait, and for at most two rounds of later ones. Then
# a machine may have to end, and another to boot.
LONGEST_WAIT_S = 4 * max(SMALL_S) + 600
SMALL_TYPE = "c.medium"
LARGE_SHAPES = [{"cpus": 4}, {"exclusive": True}, {"cpus": 4, "nodes": 2}, {"cpus": 12}, {"gpus": 1}]
LOCAL_SHAPES = [{"cpus": 8}, {"cpus": 6, "gpus": 2}]


def check_large_job_starts(sim, workload):
    """Needs an empty queue, no faults and no daily budget."""
    random = sim.clock.random
    pool = random.choice(list(sim.policy.pools.values()))
    small = {"cpus": 3} if pool.capabilities.has_fixed_size else {"cpus": 2, "instance_type": SMALL_TYPE}

    def stream(for_s, until):
        for _ in range(for_s // CHECK_EVERY_S):
            while sum(not each.slots for each in sim.state.jobs.values()) < SMALL_WAITING + len(large):
                workload.submit(job(random.randint(*SMALL_S), pool=pool.name, **small), "ada")
                sim.run(2)
            if sim.run(CHECK_EVERY_S, until):
                return True
        return False

    large = []
    stream(FIRST_START_S, lambda: sim.state.jobs.running)
    stream(FILL_S, None)
    shape = random.choice(LOCAL_SHAPES if pool.capabilities.has_fixed_size else LARGE_SHAPES)
    large += workload.submit(job(1, pool=pool.name, **shape), random.choice(["ada", "bob"]))
    waiting = sim.state.jobs[large[0]]
    has_started = stream(LONGEST_WAIT_S, lambda: waiting.state is not JobState.QUEUED)
    sim.require(has_started, Rule.NO_STARVATION, lambda: f"{shape} is {sim.reason(waiting.id)}")
