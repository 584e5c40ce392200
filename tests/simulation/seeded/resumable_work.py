"""Long resumable jobs beside short ones, which leave their nodes half empty, and urgent jobs among them."""

from tests.simulation.harness import job

BATCHES = (1, 3)
URGENT_JOBS = (1, 4)


def schedule(sim, workload, within_s):
    random = sim.clock.random
    for _ in range(random.randint(*BATCHES)):
        sim.clock.after(random.uniform(0, within_s / 3), workload.act, _batch)
    for _ in range(random.randint(*URGENT_JOBS)):
        sim.clock.after(random.uniform(0, within_s), workload.act, _urgent)


def _batch(random):
    for _ in range(random.randint(1, 3)):
        yield job(
            random.choice([900, 2500, 5000]),
            resumable=True,
            preemptible=random.random() < 0.6,
            saves=random.random() < 0.85,
            **random.choice([{}, {}, {"cpus": 2}, {"gpus": 0.5}, {"nodes": 2}]),
        )
    yield job(random.choice([30, 300]), cpus=random.choice([3, 12]))


def _urgent(random):
    shape = random.choice(
        [{"cpus": 4}, {"cpus": 8}, {"gpus": 1}, {"exclusive": True}, {"nodes": 2, "cpus": 2}]
    )
    yield job(random.choice([30, 300]), priority=9, array=random.choice([0, 0, 6]), **shape)
