"""An array of `true` jobs on 2 slots, each durable, beside GNU parallel and xargs."""

import argparse
import shutil
import subprocess
import sys

from support import Report, agent_of, bench, cpu_s, medians

SLOTS = 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not shutil.which("parallel"):
        sys.exit("This benchmark needs GNU parallel.")
    lines = "".join(f"{number}\n" for number in range(args.jobs)).encode()
    report = Report()

    with bench(cpus=SLOTS) as place:
        (place.work / "train.py").write_text("print('so that each job has a working copy to be given')\n")
        place.cli("run", "--", "true")
        daemons = {"controller": place.controller(), "agent": agent_of(place)}
        cpu_before_s = {name: cpu_s(process) for name, process in daemons.items()}

        def tidemill():
            # `wait` fails unless every member succeeded.
            place.cli("wait", place.cli("submit", "--array", args.jobs, "--", "true"))

        tidemill_s, parallel_s, xargs_s = medians(
            [
                tidemill,
                lambda: subprocess.run(
                    ["parallel", "--will-cite", f"-j{SLOTS}", "true"], input=lines, check=True
                ),
                lambda: subprocess.run(["xargs", f"-P{SLOTS}", "-n1", "true"], input=lines, check=True),
            ],
            args.rounds,
        )
        report.figure(f"tidemill submit --array {args.jobs}, then wait", tidemill_s, "s")
        report.figure(f"parallel -j{SLOTS}", parallel_s, "s")
        report.figure(f"xargs -P{SLOTS}", xargs_s, "s")
        for name, process in daemons.items():
            each_ms = (cpu_s(process) - cpu_before_s[name]) * 1000 / (args.jobs * args.rounds)
            report.figure(f"the {name}'s CPU time for a job", each_ms, "ms")
        report.figure("ratio to xargs", tidemill_s / xargs_s, "x")
        report.figure("ratio to GNU parallel", tidemill_s / parallel_s, "x", at_most=1)
    report.finish()


if __name__ == "__main__":
    main()
