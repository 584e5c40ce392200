"""Maps trivial calls on 2 slots, beside submitit's local executor and ProcessPoolExecutor."""

import argparse
import concurrent.futures
import multiprocessing
import os
import sys
import time

SLOTS = 2
CHUNK = 100
_POLL_S = 0.005


def negate(number):
    return -number


def check(values, calls):
    if list(values) != [-number for number in range(calls)]:
        raise RuntimeError("The values are wrong.")


def with_processes(calls):
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(SLOTS, mp_context=spawn) as pool:
        check(pool.map(negate, range(calls), chunksize=CHUNK), calls)


def with_submitit(submitit, folder, calls):
    """Its local executor has no slots, and would start all the calls at once. So this holds it to two."""
    executor, jobs, running = submitit.LocalExecutor(folder), [], []
    for number in range(calls):
        while len(running := [job for job in running if not job.paths.result_pickle.exists()]) == SLOTS:
            time.sleep(_POLL_S)
        jobs.append(executor.submit(negate, number))
        running.append(jobs[-1])
    while not all(job.paths.result_pickle.exists() for job in running):
        time.sleep(_POLL_S)
    check((job.result() for job in jobs), calls)


def main():
    # Not at the top, where every spawned worker would import them too.
    from support import Report, bench, medians, seconds

    from tidemill import Executor

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=9, help="of the map in chunks")
    parser.add_argument("--without-submitit", action="store_true")
    args = parser.parse_args()
    if not args.without_submitit:
        try:
            import submitit
        except ImportError:
            sys.exit("This benchmark needs submitit. Install it, or give --without-submitit.")
    report = Report()

    with bench(cpus=SLOTS) as place:
        os.chdir(place.work)
        (place.work / "train.py").write_text("print('so that each job has a working copy to be given')\n")
        place.cli("run", "--", "true")

        def with_tidemill(chunksize):
            with Executor(client=place.client) as pool:
                check(pool.map(negate, range(args.calls), chunksize=chunksize), args.calls)

        actions = [lambda: with_tidemill(CHUNK), lambda: with_processes(args.calls)]
        chunked_s, processes_s = medians(actions, args.rounds)
        report.figure(f"tidemill.Executor, {args.calls} calls in chunks of {CHUNK}", chunked_s, "s")
        report.figure("ProcessPoolExecutor with spawned workers, the same", processes_s, "s")
        report.figure("ratio to ProcessPoolExecutor", chunked_s / processes_s, "x", at_most=5)
        if not args.without_submitit:
            single_s = seconds(lambda: with_tidemill(1))
            report.figure("tidemill.Executor, a job for each call", single_s, "s")
            submitit_s = seconds(lambda: with_submitit(submitit, place.home.parent / "submitit", args.calls))
            report.figure("submitit's local executor", submitit_s, "s")
            report.figure("ratio to submitit", single_s / submitit_s, "x", at_most=1)
    report.finish()


if __name__ == "__main__":
    main()
