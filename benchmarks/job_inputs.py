"""`tidemill run --input` from MinIO beside `aws s3 cp` and s5cmd, and memory for ten times the data."""

import argparse
import contextlib
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.support import MIB, Report, agent_of, bench, seconds
from tests.support.minio import REGION, Minio, find_tool

BUCKET = "benchmark"
LARGE_BYTES = 2_000_000_000
SMALL_OBJECTS, SMALL_BYTES = 10_000, 4096
TARGET = 1.2
MOST_MEMORY_GROWTH = 1.2
# Boto3 stores a CRC-32 with each part. s5cmd stores nothing, which leaves only the far slower MD5.
CASES = {
    "crc": ("2 GB with CRC-32s", "crc"),
    "md5": ("2 GB with only an MD5", "md5"),
    "small": ("10,000 small objects", "small/"),
}


def aws(*arguments):
    subprocess.run([find_tool("aws"), "s3", *map(str, arguments), "--only-show-errors"], check=True)


def s5cmd(*arguments):
    subprocess.run([find_tool("s5cmd"), "--log", "error", *map(str, arguments)], check=True)


def fill_bucket(server, folder):
    server.client.create_bucket(Bucket=BUCKET)
    for suffix, share in (("", 1), ("-tenth", 10)):
        with open(folder / "large", "wb") as file:
            for _ in range(100 // share):
                file.write(os.urandom(LARGE_BYTES // 100))
        aws("cp", folder / "large", f"s3://{BUCKET}/crc{suffix}", "--checksum-algorithm", "CRC32")
        s5cmd("cp", folder / "large", f"s3://{BUCKET}/md5{suffix}")
        for number in range(SMALL_OBJECTS // share):
            (folder / f"small/{number // 100}").mkdir(parents=True, exist_ok=True)
            (folder / f"small/{number // 100}/{number}").write_bytes(os.urandom(SMALL_BYTES))
        s5cmd("cp", f"{folder}/small/", f"s3://{BUCKET}/small{suffix}/")
        shutil.rmtree(folder / "small")
    (folder / "large").unlink()
    server.client.put_object(Bucket=BUCKET, Key="warm-up", Body=b"x")


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MIB


def warm_free_memory():
    """A virtual machine is far slower to fill memory that it has not used lately."""
    os.sync()
    bytearray(LARGE_BYTES + 500 * MIB)


def by_tidemill(key):
    """The seconds of the whole command on a node that lacks the input, and two peaks of memory."""
    with bench() as place:
        place.cli("run", "--input", f"data=s3://{BUCKET}/warm-up", "--", "true")
        warm_free_memory()
        took_s = seconds(lambda: place.cli("run", "--input", f"data=s3://{BUCKET}/{key}", "--", "true"))
        return took_s, peak_mib(agent_of(place)), peak_mib(place.controller())


def by_peer(peer, key):
    source, is_prefix = f"s3://{BUCKET}/{key}", key.endswith("/")
    with tempfile.TemporaryDirectory() as folder:
        warm_free_memory()
        if peer is aws:
            return seconds(lambda: aws("cp", source, f"{folder}/", *["--recursive"] * is_prefix))
        return seconds(lambda: s5cmd("cp", source + "*" * is_prefix, f"{folder}/"))


def measure(report, case, rounds, with_aws):
    title, key = CASES[case]
    aws_s = by_peer(aws, key) if with_aws else math.inf  # the slower by far, so once is enough
    turns = [(*by_tidemill(key), by_peer(s5cmd, key)) for _ in range(rounds)]
    own_s, *peaks_mib, s5cmd_s = map(statistics.median, zip(*turns, strict=True))
    for who, took_s in (("aws s3 cp", aws_s), ("s5cmd", s5cmd_s), ("tidemill run", own_s)):
        if took_s < math.inf:
            report.figure(f"{title}: {who}", took_s, "s")
    report.figure(f"{title}: to the faster peer", own_s / min(aws_s, s5cmd_s), "x", TARGET)
    tenth = by_tidemill(f"{key.removesuffix('/')}-tenth")
    for who, peak, tenths_peak in zip(("agent", "controller"), peaks_mib, tenth[1:], strict=True):
        report.figure(f"  peak memory of the {who}", peak, "MiB")
        report.figure("  to that for a tenth of the data", peak / tenths_peak, "x", MOST_MEMORY_GROWTH)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--without-aws", action="store_true", help="leave out the slower peer")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the bucket between runs")
    options, report = parser.parse_args(), Report()
    if not all(map(find_tool, ("minio", "s5cmd", *(() if options.without_aws else ("aws",))))):
        sys.exit("This needs MinIO and the peers. Run `scripts/install-s3-tools --peers`.")
    with contextlib.ExitStack() as stack:
        folder = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = Minio(folder)
        stack.callback(server.stop)
        os.environ.update(server.env, S3_ENDPOINT_URL=server.endpoint, AWS_EC2_METADATA_DISABLED="true")
        os.environ.update(
            AWS_REGION=REGION, AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull
        )
        if not server.client.list_buckets()["Buckets"]:
            fill_bucket(server, folder)
        for case in options.cases:
            measure(report, case, options.rounds, not options.without_aws)
    report.finish()


if __name__ == "__main__":
    main()
