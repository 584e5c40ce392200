"""Runs a range of seeds of the fault simulation. A failing seed replays exactly."""

import argparse
import multiprocessing
import os
import sys
import traceback
from collections import Counter

from tests.simulation.controller.simulated_controller import SimulatedController
from tests.simulation.seeded.run import SeededRun

SEEDS_PER_BATCH = 10


def _run_batch(seeds):
    failures, totals = {}, Counter()
    for seed in seeds:
        try:
            run = SeededRun(seed)
            run.run()
            totals += run.totals()
        except Exception:
            failures[seed] = traceback.format_exc(limit=-2)
    SimulatedController.close_newest()
    return failures, totals


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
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
