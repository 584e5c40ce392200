"""The core's step time with 1,000 nodes and 10,000 running jobs, as a ratio to that with a tenth of both.

Run from the repository's root: python -m benchmarks.core_step
"""

import gc
import statistics

from tests.simulation.harness import Simulation, job, policy_of

JOBS_PER_NODE = 10
TARGET_RATIO = 10
MEAN_JOB_S = 3600
STEPS = 6000


def step_times_s(nodes):
    """In steady state at max_nodes: jobs of several shapes end, arrive and wait, and the fleet is listed."""
    sim = Simulation(policy_of(max_nodes=nodes), ["c.large"], checks_whole_fleet=False)
    random, running = sim.clock.random, nodes * JOBS_PER_NODE

    def another():
        return job(random.expovariate(1 / MEAN_JOB_S) + 600, cpus=1.6, gib=random.choice([1, 2, 2.9]))

    def arrive():
        sim.submit(another())
        sim.clock.after(random.expovariate(running / (MEAN_JOB_S + 600)), arrive)

    sim.submit(*(another() for _ in range(running + running // 10)))
    sim.run(600)
    assert (len(sim.state.nodes), sim.state.jobs.running) == (nodes, running)
    gc.collect()
    sim.controller.step_times_s.clear()
    arrive()
    # At least one closing of the ledger and a few listings fall among the steps.
    sim.run(400)
    sim.run(100 * MEAN_JOB_S, lambda: len(sim.controller.step_times_s) >= STEPS)
    return sim.controller.step_times_s


def main():
    p99_s = {}
    for nodes in (100, 1000):
        times_s = step_times_s(nodes)
        p99_s[nodes] = statistics.quantiles(times_s, n=100)[98]
        figures = (statistics.median(times_s), p99_s[nodes], max(times_s))
        print(
            "{:>5} nodes: median {:.2f} ms, p99 {:.2f} ms, longest {:.1f} ms".format(
                nodes, *(1e3 * s for s in figures)
            )
        )
    print(f"p99 ratio: {p99_s[1000] / p99_s[100]:.2f} (target: at most {TARGET_RATIO})")


if __name__ == "__main__":
    main()
