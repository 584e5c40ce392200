"""A task's commands and uploads, beside OpenSSH's to the same test machine. Needs root, as booting one does.

Run it from the repository's root: python benchmarks/cluster.py
"""

import os
import subprocess
import sys
from pathlib import Path

from support import Report, bench, medians, seconds

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.environment import make_safe
from tests.testcloud.booting import BootingCloud, missing_needs
from tidemill.cluster import make_run

COMMANDS = 200
UPLOAD_MB = 200
UPLOAD_ROUNDS = 3
CONFIG = "pools:\n  cloud: {provider: ec2, region: us-east-1, instance_types: [c6a.large], max_nodes: 1}\n"


def openssh_options(place, address, instance_id):
    """The home's own key, and the host key that it has pinned."""
    known_hosts = place.work / "known_hosts"
    known_hosts.write_text(f"{address} {(place.home / 'host-keys' / instance_id).read_text()}")
    key = next(
        path for path in place.home.glob("ec2/**/*") if path.is_file() and b"PRIVATE" in path.read_bytes()
    )
    settings = [
        f"UserKnownHostsFile={known_hosts}",
        "BatchMode=yes",
        "IdentitiesOnly=yes",
        "IdentityAgent=none",
    ]
    return ["-F", "none", "-i", str(key), *(f"-o{setting}" for setting in settings)]


def measure(place, task, report):
    options = openssh_options(place, task.public_ip, task.instance.id)
    host = f"{task.username}@{task.public_ip}"
    ours_s = ssh_s = 0.0
    for _ in range(COMMANDS):
        ours_s += seconds(lambda: task.run("true"))
        ssh_s += seconds(lambda: subprocess.run(["ssh", "-n", *options, host, "true"], check=True))
    report.figure(f"{COMMANDS} task.run('true')", ours_s, "s")
    report.figure(f"{COMMANDS} ssh host true", ssh_s, "s")
    report.figure("commands, to ssh", ours_s / ssh_s, "x", at_most=0.5)

    data = place.work / "data"
    data.write_bytes(os.urandom(UPLOAD_MB * 10**6))
    scp = ["scp", "-q", *options, data, f"{host}:theirs"]
    uploads = [lambda: task.upload(data, "ours"), lambda: subprocess.run(scp, check=True)]
    ours_s, scp_s = medians(uploads, UPLOAD_ROUNDS)
    task.run("cmp ours theirs")
    report.figure(f"task.upload of {UPLOAD_MB} MB", ours_s, "s")
    report.figure(f"scp of {UPLOAD_MB} MB", scp_s, "s")
    report.figure("upload, to scp", ours_s / scp_s, "x", at_most=3)


def main():
    if missing := missing_needs():
        sys.exit(missing)
    make_safe(os.environ)
    report = Report()
    with BootingCloud() as cloud, cloud.laptop():
        os.environ.update(cloud.env)
        cloud.sell_only("c6a.large")
        with bench() as place:
            (place.home / "config.yaml").write_text(CONFIG)
            with make_run("bench", client=place.client) as run:
                measure(place, run.make_job("w").tasks[0], report)
    report.finish()


if __name__ == "__main__":
    main()
