"""What a resumable job with a deadline costs on spot: in a real market, and in generated ones."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.spot import generated
from benchmarks.spot.audit import Job, read_market
from benchmarks.spot.generated import HOUR_S
from benchmarks.spot.product import simulate

BOOT_S = 720.0
# SkyNomad's job, and by case: the zones, the hours of the submits, and the target in dollars a job.
JOB = Job(0, duration_s=143_780, deadline_s=215_670, checkpoint_gib=50)
CASES = {
    "published case": (
        ["us-east-1c", "us-east-2b", "us-west-2a"],
        (179.725, 299.542, 419.358, 479.267, 838.717),
        41.7,
    ),
    "nine zones": (None, range(0, 976, 65), 39.5),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.spot", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a folder with spot/v100-2023.csv")
    parser.add_argument("--generated", type=int, default=0, metavar="N", help="run this many made-up markets")
    args = parser.parse_args()
    path = args.data and args.data / "spot" / "v100-2023.csv"
    if not (path.is_file() if path else args.generated):
        parser.error("give --generated, or the data that docs/cloud/spot.md names")
    with tempfile.TemporaryDirectory(prefix="tidemill-spot-") as folder:
        late = measure_real(Path(folder), read_market(path)) if path else 0
        if args.generated:
            ratio, generated_late = measure_generated(Path(folder), range(args.generated))
            print(
                f"{args.generated} generated markets: {ratio:.3f} of the lowest price, {generated_late} late"
            )
            late += generated_late
    sys.exit(bool(late))


def measure_real(folder, market):
    """Returns how many jobs were late."""
    late = 0
    for name, (zones, hours, target_usd) in CASES.items():
        jobs = [JOB._replace(submit_s=round(hour * HOUR_S)) for hour in hours]
        for how, traces in {"one replay": [jobs], "each job alone": [[job] for job in jobs]}.items():
            bills = [simulate(folder, trace, market, BOOT_S, zones=zones)[0] for trace in traces]
            transfer_usd = sum(bill.transfer_usd for bill in bills) / len(jobs)
            usd = sum(bill.cost_usd for bill in bills) / len(jobs) + transfer_usd
            late += (missed := sum(len(bill.late) for bill in bills))
            print(
                f"{name + ', ' + how:32} ${usd:.2f} a job, ${transfer_usd:.2f} of it for transfers; "
                f"target ${target_usd}; {missed} of {len(jobs)} late",
                flush=True,
            )
    return late


def measure_generated(folder, seeds):
    """Returns the mean ratio to an unbroken run at the market's lowest price, and how many jobs were late."""
    ratios, late = [], 0
    for case in map(generated.case, seeds):
        job = Job(case.submit_s, case.duration_s, case.deadline_s, case.checkpoint_gib)
        bill, _ = simulate(folder, [job], case.rows, case.boot_s, case.restart_s)
        lowest_usd = min(usd for _, _, usd in case.rows if usd) * job.duration_s / HOUR_S
        ratios.append((bill.cost_usd + bill.transfer_usd) / lowest_usd)
        late += len(bill.late)
    return statistics.mean(ratios), late


if __name__ == "__main__":
    main()
