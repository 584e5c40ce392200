"""`status` while an array of 250,000 is submitted, cancelled and retried, beside its quiet time.

One job occupies the home's only cpu, so that the members stay queued. The figure is the slowest `status`
of each phase, over the median of the quiet ones.
"""

import argparse
import statistics
import subprocess
import time
from functools import partial

from support import Report, bench, seconds

AFTERMATH_S = 8  # the members are still being put in line when the submit returns
QUIET_ROUNDS = 15


def slowest_status_s(place, *command):
    """Returns it with the command's own time."""
    started = time.perf_counter()
    process = place.start(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    status, times = partial(place.cli, "status"), []
    while process.poll() is None:
        times.append(seconds(status))
    command_s = time.perf_counter() - started
    if process.returncode:
        raise RuntimeError(f"tidemill {command} exited {process.returncode}")
    while time.perf_counter() < started + command_s + AFTERMATH_S:
        times.append(seconds(status))
    return max(times), command_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=250_000)
    members, report = parser.parse_args().members, Report()
    for kind in ("--array", "--each"):
        with bench(cpus=1) as place:
            place.cli("submit", "--", "sleep", "86400")
            quiet_s = statistics.median(seconds(partial(place.cli, "status")) for _ in range(QUIET_ROUNDS))
            report.figure("status, quiet", quiet_s, "s")
            (place.work / "rows.csv").write_text("lr,seed\n" + "".join(f"0.1,{n}\n" for n in range(members)))
            size = members if kind == "--array" else "rows.csv"
            phases = [
                (f"submit {kind}", ["submit", "--no-workdir", kind, size, "--", "true"], members),
                ("cancel", ["cancel", "2"], 0),
                ("retry", ["retry", "2"], members),
            ]
            for name, command, expected in phases if kind == "--array" else phases[:1]:
                slowest_s, command_s = slowest_status_s(place, *command)
                if (queued := place.client.status().jobs["queued"]) != expected:
                    raise RuntimeError(f"{queued} jobs are queued after {name}")
                report.figure(f"{name}, {members:,} members", command_s, "s")
                report.figure("the slowest status meanwhile", slowest_s / quiet_s, "x", at_most=3)
    report.finish()


if __name__ == "__main__":
    main()
