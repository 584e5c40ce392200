"""A folder on its way to a test machine that boots, beside rsync, and memory for ten times the data.

It times `rsync -a` over OpenSSH, and `tidemill run` until its job's command starts. The machine is up
and connected to the controller. Needs root, as booting one does. Run it from the repository's root.
"""

import argparse
import os
import re
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from cluster import CONFIG, openssh_options
from folders import edit_one_file, make_small_files, settle, timed_run
from support import Report, bench, seconds

from tests.support.environment import make_safe
from tests.testcloud.booting import BootingCloud, missing_needs

AGENT_STATUS = "cat /proc/$(cat /var/lib/tidemill/agent.lock)/status"


def after_one_edit(place, ssh, host, report, args):
    folder = place.work.with_name("project")
    make_small_files(folder, args.files)
    rsync = ["rsync", "-a", "--delete", "-e", shlex.join(ssh), f"{folder}/", f"{host}:project/"]

    def timed_rsync():
        edit_one_file(folder)
        settle()
        return seconds(lambda: subprocess.run(rsync, check=True))

    report.figure(f"{args.files:,} small files at first, with rsync", timed_rsync(), "s")
    report.figure("  with tidemill run", timed_run(place, folder)[1], "s")
    times = [
        (timed_rsync(), *timed_run(place, folder), timed_run(place, place.work)[0])
        for _ in range(args.rounds)
    ]
    rsync_s, started_s, ended_s, empty_s = map(statistics.median, zip(*times, strict=True))
    report.figure("after one edit, with rsync", rsync_s, "s")
    report.figure("  with tidemill run, until the job starts", started_s, "s")
    report.figure("  ratio", started_s / rsync_s, "x", at_most=1)
    report.figure("  beyond an empty folder, to rsync", (started_s - empty_s) / rsync_s, "x")
    report.figure("  until `run` has ended, to rsync", ended_s / rsync_s, "x")


def peak_mib(status):
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def peaks_mib(place, ssh, host, size_mb):
    """After a job that is sent one file of this size, and returns another."""
    folder = place.work.with_name(f"data{size_mb}")
    folder.mkdir()
    with open(folder / "in", "wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(size_mb))
    taken_s = seconds(lambda: place.cli("run", "--workdir", folder, "mv in out; echo >> out"))
    subprocess.run(["cmp", "-n", str(size_mb * 10**6), folder / "in", folder / "out"], check=True)
    return taken_s, {
        "controller": peak_mib(Path(f"/proc/{place.controller().pid}/status").read_text()),
        "agent": peak_mib(subprocess.check_output([*ssh, host, AGENT_STATUS], text=True)),
    }


def memory(place, ssh, host, report, args):
    _, small_mib = peaks_mib(place, ssh, host, args.megabytes // 10)
    taken_s, large_mib = peaks_mib(place, ssh, host, args.megabytes)
    report.figure(f"{args.megabytes:,} MB to the machine, and as much back", taken_s, "s")
    for name, mib in large_mib.items():
        report.figure(f"the {name}'s peak memory", mib, "MiB")
        report.figure("  ratio to that for a tenth of the data", mib / small_mib[name], "x", at_most=1.25)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--megabytes", type=int, default=1000)
    args = parser.parse_args()
    if missing := missing_needs():
        sys.exit(missing)
    make_safe(os.environ)
    report = Report()
    with BootingCloud() as cloud, cloud.laptop():
        os.environ.update(cloud.env)
        cloud.sell_only("c6a.large")
        cloud.disk_mib = 3 * args.megabytes + 1000
        with bench() as place:
            (place.home / "config.yaml").write_text(CONFIG)
            place.cli("run", "--", "true")
            [node] = place.client.nodes()
            ssh = ["ssh", *openssh_options(place, node.address, node.instance_id)]
            for measure in (memory, after_one_edit):
                measure(place, ssh, f"ubuntu@{node.address}", report, args)
    report.finish()


if __name__ == "__main__":
    main()
