"""Empty jobs on two hosts, beside GNU parallel over a shared SSH connection; and what an idle agent costs.

Run as root from the repository's root: python -m benchmarks.own_machines
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.support import Report, bench, cpu_s, medians, rss_mib
from tests.support.environment import make_safe
from tests.testhosts.light import SIZE, Lab, missing_needs

HOSTS = ("one", "two")
GPUS = [("NVIDIA A10G", 23028)] * 2  # so that the idle agents have GPUs to watch
SETTLE_S = 3


@contextlib.contextmanager
def shared_connections(lab, folder):
    """Yields the ssh command that uses them."""
    ssh = ["ssh", "-F", str(lab.ssh.config), "-oBatchMode=yes", f"-oControlPath={folder}/%n.socket"]
    with contextlib.ExitStack() as stack:
        for name in HOSTS:
            subprocess.run([*ssh, "-fNM", name], check=True)
            stack.callback(subprocess.run, [*ssh, "-qO", "exit", name], check=True)
        yield " ".join(ssh)


def report_throughput(report, place, lab, folder, jobs, rounds):
    lines = "".join(f"{number}\n" for number in range(jobs)).encode()
    logins = ",".join(f"{SIZE['cpus']}/{name}" for name in HOSTS)

    def tidemill():
        # `wait` fails unless every member succeeded.
        place.cli("wait", place.cli("submit", "--array", jobs, "--", "true"))

    with shared_connections(lab, folder) as ssh:
        logins_before = [host.logins() for host in lab.hosts.values()]
        command = ["parallel", "--will-cite", "--plain", "--ssh", ssh, "--sshlogin", logins, "true"]
        tidemill_s, parallel_s = medians(
            [tidemill, lambda: subprocess.run(command, input=lines, check=True)], rounds
        )
        if logins_before != [host.logins() for host in lab.hosts.values()]:
            sys.exit("Something logged in anew, so the connections were not shared.")
    report.figure(f"tidemill submit --array {jobs}, then wait", tidemill_s, "s")
    report.figure(f"parallel --sshlogin {logins}", parallel_s, "s")
    report.figure("ratio to GNU parallel", tidemill_s / parallel_s, "x", at_most=1)


def report_idle(report, lab, for_s):
    """Of all that the login runs on a host, with the programs that it has started and that have ended."""
    time.sleep(SETTLE_S)
    processes = [host.processes() for host in lab.hosts.values()]

    def totals_s():
        return [sum(cpu_s(process, children=True) for process in each) for each in processes]

    before_s = totals_s()
    time.sleep(for_s)
    used_s = max(after - before for after, before in zip(totals_s(), before_s, strict=True))
    report.figure("an idle host's share of a core", 100 * used_s / for_s, "%", at_most=1)
    report.figure("its processes", max(map(len, processes)), "")
    report.figure(
        "their resident memory, added up", max(sum(map(rss_mib, x)) for x in processes), "MiB", at_most=40
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--idle-seconds", type=float, default=60)
    args = parser.parse_args()
    if missing := missing_needs() or (not shutil.which("parallel") and "it needs GNU parallel"):
        sys.exit(f"This benchmark cannot run: {missing}.")
    make_safe(os.environ)
    report = Report()
    with (
        tempfile.TemporaryDirectory(prefix="tidemill-lab-") as folder,
        contextlib.closing(Lab(Path(folder))) as lab,
    ):
        for name in HOSTS:
            lab.add_host(name, gpus=GPUS)
        with bench() as place:
            (place.home / "config.yaml").write_text(json.dumps(lab.config(lost_after="30m")))
            (place.work / "train.py").write_text("print('so that each job has a working copy to be given')\n")
            place.cli("run", "--nodes", len(HOSTS), "--", "true")
            report_throughput(report, place, lab, folder, args.jobs, args.rounds)
            report_idle(report, lab, args.idle_seconds)
    report.finish()


if __name__ == "__main__":
    main()
