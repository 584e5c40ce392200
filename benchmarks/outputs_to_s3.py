"""A job's 2 GB output goes to MinIO: the time beside `aws s3 cp` and s5cmd, and memory beside a tenth."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from support import MIB, Report, agent_of, bench, rss_mib, seconds

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import environment
from tests.support.minio import REGION, Bucket, Minio, find_tool

SAMPLE_EVERY_S = 0.05


def write_noise(path, size_bytes):
    """On the disk, so that no contender pays for writing it."""
    with open(path, "wb") as file:
        for start in range(0, size_bytes, 16 * MIB):
            file.write(os.urandom(min(16 * MIB, size_bytes - start)))
        os.fsync(file.fileno())


@contextlib.contextmanager
def peaks_of(processes):
    peaks_mib, over = dict.fromkeys(processes, 0.0), threading.Event()

    def sample():
        while not over.wait(SAMPLE_EVERY_S):
            for name, process in processes.items():
                peaks_mib[name] = max(peaks_mib[name], rss_mib(process))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks_mib
    finally:
        over.set()
        sampler.join()


def run_job(place, bucket, source):
    """The whole of `tidemill run`. The job only moves the file into its copy, and it is then moved back."""
    url = bucket.url("tidemill")
    taken_s = seconds(lambda: place.cli("run", "--output-to", url, "--", "mv", source, "output.bin"))
    blob = max(place.home.glob("local/*/blobs/*"), key=lambda path: path.stat().st_size)
    blob.rename(source)
    return taken_s


def empty(bucket, size_bytes):
    """Also checks what arrived, and lets the disk settle."""
    (key,) = bucket.keys()
    if bucket.client.head_object(Bucket=bucket.bucket, Key=key)["ContentLength"] != size_bytes:
        raise RuntimeError(f"{key} is not whole")
    bucket.delete(key)
    os.sync()
    time.sleep(0.5)


def measure(place, bucket, size_bytes, rounds, report):
    source, small = place.work.parent / "output.bin", place.work.parent / "small.bin"
    write_noise(source, size_bytes)
    write_noise(small, size_bytes // 10)
    place.cli("run", "--", "true")
    watched = {"controller": place.controller(), "agent": agent_of(place)}
    with peaks_of(watched) as small_mib:
        run_job(place, bucket, small)
    empty(bucket, size_bytes // 10)

    def copy_with(tool, *words):
        command = [
            find_tool(tool),
            "--endpoint-url",
            bucket.server.endpoint,
            *words,
            source,
            bucket.url(tool),
        ]
        return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    contenders = {
        "tidemill run --output-to": lambda: run_job(place, bucket, source),
        "aws s3 cp": lambda: copy_with("aws", "s3", "cp", "--only-show-errors"),
        "s5cmd cp": lambda: copy_with("s5cmd", "cp"),
    }
    times_s = {name: [] for name in contenders}
    with peaks_of(watched) as large_mib:
        for _ in range(rounds):
            for name, contender in contenders.items():
                times_s[name].append(contender())
                empty(bucket, size_bytes)
    own_s, *peers_s = (statistics.median(each) for each in times_s.values())
    for name, each in times_s.items():
        report.figure(name, statistics.median(each), "s")
    report.figure("  ratio of Tidemill to the faster peer", own_s / min(peers_s), "x", at_most=1.2)
    for name, peak_mib in large_mib.items():
        report.figure(f"the {name}'s peak memory", peak_mib, "MiB")
        report.figure(
            "  ratio to that for a tenth of the output", peak_mib / small_mib[name], "x", at_most=1.25
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", type=int, default=2 * 10**9)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not all(map(find_tool, ("minio", "aws", "s5cmd"))):
        sys.exit("This needs MinIO and the peers. Run `scripts/install-s3-tools --peers`.")
    environment.make_safe(os.environ)
    report = Report()
    with (
        tempfile.TemporaryDirectory(prefix="tidemill-bench-") as root,
        contextlib.closing(Minio(root)) as server,
    ):
        os.environ.update(server.env, AWS_REGION=REGION)
        with bench() as place:
            measure(place, Bucket(server), args.bytes, args.rounds, report)
    report.finish()


if __name__ == "__main__":
    main()
