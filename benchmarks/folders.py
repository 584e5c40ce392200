"""A folder of small files on its way to a local job, beside `cp -a`, and the disk writes of a sweep.

A folder's time is from the start of `tidemill run` until the job's command starts. The part beyond an empty
folder's, and the whole command's time, are printed too. The controller is already running.
"""

import argparse
import os
import random
import statistics
import subprocess
import time

from support import Report, agent_of, bench, seconds

FILES_PER_FOLDER = 50
SMALL_FILE_BYTES = (100, 8000)
# Files count as settled after 2 s, and a person's next command does not come sooner.
PAUSE_S = 2.1
MEMBERS = 20
SWEEP_FOLDER_MB = 100


def make_small_files(folder, count):
    """All differ, from each other and from those of any other call."""
    for number in range(count):
        path = folder / f"package{number // FILES_PER_FOLDER}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(random.randint(*SMALL_FILE_BYTES)))


def edit_one_file(folder):
    """Returns a command that succeeds only where the edit has arrived, and prints when it started."""
    text = os.urandom(8).hex()
    (folder / "edited.txt").write_text(text)
    return ["sh", "-c", f"date +%s.%N; grep -q {text} edited.txt"]


def settle():
    os.sync()
    time.sleep(PAUSE_S)


def timed_run(place, folder, *options):
    """The seconds until the job's command starts, and until `run` has ended."""
    command = edit_one_file(folder)
    settle()
    began = time.time()
    started = float(place.cli("run", "--workdir", folder, *options, "--", *command))
    return started - began, time.time() - began


def timed_copy(folder, target):
    settle()
    return seconds(lambda: subprocess.run(["cp", "-a", folder, target], check=True))


def small_files(report, count, rounds):
    copies_s, runs = [], {"empty": [], "at first": [], "after one edit": []}
    with bench() as place:
        place.cli("run", "--", "true")
        for number in range(rounds):
            folder = place.work.with_name(f"project{number}")
            make_small_files(folder, count)
            runs["empty"].append(timed_run(place, place.work))
            copies_s.append(timed_copy(folder, place.work.with_name(f"copy{number}")))
            runs["at first"].append(timed_run(place, folder))
            runs["after one edit"].append(timed_run(place, folder))
    copy_s = statistics.median(copies_s)
    times = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()}
    report.figure(f"cp -a of {count:,} small files", copy_s, "s")
    report.figure("an empty folder, until the job starts", times["empty"][0], "s")
    for name, target in (("at first", 5), ("after one edit", 2)):
        started_s, ended_s = times[name]
        report.figure(f"the files {name}, until the job starts", started_s, "s")
        report.figure("  ratio to cp -a", started_s / copy_s, "x", at_most=target)
        report.figure("  beyond an empty folder, to cp -a", (started_s - times["empty"][0]) / copy_s, "x")
        report.figure("  until `run` has ended, to cp -a", ended_s / copy_s, "x")


def sweep(report):
    """Each member changes one file of the folder in place, and adds another."""
    with bench(cpus=2) as place:
        place.cli("run", "--", "true")
        for number in range(SWEEP_FOLDER_MB):
            (place.work / f"part{number}").write_bytes(os.urandom(10**6))
        (place.work / "settings").write_text("clean")
        command = 'test "$(cat settings)" = clean && echo $TIDEMILL_INDEX | tee -a settings > result'
        writers = place.controller(), agent_of(place)
        before_bytes = sum(process.io_counters().write_bytes for process in writers)
        taken_s = seconds(
            lambda: place.cli("run", "--array", MEMBERS, "--cpus", 1, "--memory", "64M", command)
        )
        written_bytes = sum(process.io_counters().write_bytes for process in writers) - before_bytes
    report.figure(f"{MEMBERS} members on 2 slots, with {SWEEP_FOLDER_MB} MB", taken_s, "s")
    copies = written_bytes / (SWEEP_FOLDER_MB * 10**6)
    report.figure("  copies written by the controller and the agent", copies, "x", at_most=4.99)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    report = Report()
    small_files(report, args.files, args.rounds)
    sweep(report)
    report.finish()


if __name__ == "__main__":
    main()
