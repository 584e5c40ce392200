"""A real training run that moves between machines."""

import shutil
import subprocess
import sys

from tests.docs.pages import ROOT
from tests.fleet.helpers import assert_all_returned, ended
from tests.support import eventually

# As if every job had run for long: a real move waits for minutes.
EAGER_CONTROLLER = """
from tidemill.cli import main
from tidemill.core.moves import underused
from tidemill.planner import repacking
underused.REVIEW_AFTER_S, underused.LEAST_RUN_IN_PAUSES, repacking.AGE_SHARE = 1.0, 0.05, 1e3
main()
"""
JOBS = """
jobs:
  - {name: train, command: [python3, resumable.py], resumable: true, checkpoint: state.json}
  - {command: "true", cpus: 7}
"""
# Its first attempt is slow, so that it is still running when it is moved.
RESUMABLE = """
import json, os, random, signal, sys, time
from pathlib import Path
from train import descend, make_moons

stops, path, rng = [], Path("state.json"), random.Random(0)
signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
model = {"hidden": [[rng.gauss(0, 1) for _ in range(3)] for _ in range(8)], "output": [0.0] * 8, "bias": 0.0}
first, model = json.loads(path.read_text()) if path.exists() else (0, model)
print("from step", first, flush=True)
samples = make_moons(500, seed=1)
for step in range(first, 20_000):
    if stops:
        path.write_text(json.dumps([step, model]))
        sys.exit()
    descend(model, *samples[step % 500], 0.05)
    time.sleep(0.1 * (os.environ.get("TIDEMILL_ATTEMPT") == "1"))
Path("model.json").write_text(json.dumps(model))
"""


def test_a_training_run_moves_to_a_smaller_machine_and_learns_the_same(booting_cloud, rent, tmp_path):
    cloud = booting_cloud
    home = rent(cloud, instance_types=["c6a.large", "c6a.2xlarge"])
    cloud.sell_only("c6a.large", "c6a.2xlarge")
    shutil.copy(ROOT / "examples/train/train.py", home.work)
    home.write("resumable.py", RESUMABLE)
    unmoved = shutil.copytree(home.work, tmp_path / "unmoved")
    subprocess.run([sys.executable, "resumable.py"], cwd=unmoved, check=True)
    controller = subprocess.Popen(
        [sys.executable, "-c", EAGER_CONTROLLER, "serve", "--background"], env=home.environ()
    )
    try:
        eventually(lambda: "is ready" in home.log(), "the controller")
        home.cli("submit", "-f", home.write("jobs.yaml", JOBS))
        job = home.client.job("train")

        view = ended(home, job)

        assert (view.state, [each.outcome for each in view.history]) == ("succeeded", ["stopped", "exited"])
        assert [each.type for each in cloud.launched()] == ["c6a.2xlarge", "c6a.large"]
        assert job.logs() != "from step 0\n"
        job.fetch()
        assert (home.work / "model.json").read_text() == (unmoved / "model.json").read_text()
        (move,) = view.moves
        assert move.from_hourly_usd > 3 * move.to_hourly_usd > 0 and move.checkpoint_bytes
        shown = home.cli("show", job.id).stdout
        assert "after attempt 1, from node-1 to node-2" in shown
        assert_all_returned(home, cloud)
    finally:
        controller.terminate()
        controller.wait()
