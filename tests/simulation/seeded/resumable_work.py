"""Long resumable jobs beside short ones, which leave their nodes half empty, and urgent jobs among them."""

from tests.simulation.harness import job

BATCHES = (1, 3)
URGENT_JOBS = (1, 4)
# Of two long jobs, and of the short one with which they fill a large machine.
SHAPES = [
    *[({}, {"cpus": 14}), ({"cpus": 2}, {"cpus": 12})] * 2,
    ({"gpus": 0.5}, {"gpus": 1}),
    ({"nodes": 2}, {"cpus": 3}),
]


def schedule(sim, workload, within_s):
    random = sim.clock.random
    for _ in range(random.randint(*BATCHES)):
        sim.clock.after(random.uniform(0, within_s / 3), workload.act, _batch)
    for _ in range(random.randint(*URGENT_JOBS)):
        sim.clock.after(random.uniform(0, within_s), workload.act, _urgent)


def _batch(random):
    shape, short = random.choice(SHAPES)
    for _ in range(2):
        yield job(
            random.choice([900, 2500, 5000]),
            resumable=True,
            preemptible=random.random() < 0.6,
            saves=random.random() < 0.85,
            pool="pool",
            **shape,
        )
    yield job(random.choice([30, 300]), pool="pool", **short)


def _urgent(random):
    shape = random.choice(
        [{"cpus": 4}, {"cpus": 8}, {"gpus": 1}, {"exclusive": True}, {"nodes": 2, "cpus": 2}]
    )
    yield job(random.choice([30, 300]), priority=9, array=random.choice([0, 0, 6]), **shape)
