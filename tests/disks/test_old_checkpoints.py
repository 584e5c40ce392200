"""Only the newest checkpoints are kept, and nothing that is still in use goes with the others."""

import os

from tests.support import eventually
from tests.support.disks import MIB
from tests.support.homes import LOCAL_CONFIG

# Saves a new model each time that the test makes a file, beside one file that never changes.
SAVER = """
cp same "$TIDEMILL_CHECKPOINT/"
for step in 1 2 3 4 5; do
    {{ echo $step; head -c {size} /dev/urandom; }} > "$TIDEMILL_SCRATCH/model"
    mv "$TIDEMILL_SCRATCH/model" "$TIDEMILL_CHECKPOINT/model"
    [ $step = 1 ] || rm -f "$TIDEMILL_CHECKPOINT/same"
    until [ -e {folder}/$step ]; do sleep 0.05; done
done
"""


def steps_in(blobs):
    found = []
    for path in blobs.glob("[0-9a-f]*"):
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            continue
        found += [int(content[:1])] if len(content) > MIB else []
    return sorted(found)


def test_old_checkpoints_go_from_the_home_and_the_node(home, tmp_path):
    home.configure(LOCAL_CONFIG)
    same = home.write("same", os.urandom(1000)).read_bytes()
    job = home.client.submit(SAVER.format(size=MIB, folder=tmp_path), checkpoint_every="1s")
    for step in range(1, 6):
        eventually(lambda step=step: step in steps_in(home.path / "blobs"), f"checkpoint {step}")
        if step < 5:
            (tmp_path / str(step)).touch()
    (on_node,) = home.path.glob("local/*/blobs")
    eventually(lambda: steps_in(home.path / "blobs") == [4, 5], lambda: steps_in(home.path / "blobs"))
    eventually(lambda: steps_in(on_node) == [5], lambda: steps_in(on_node))

    (tmp_path / "5").touch()
    assert job.wait(30).state == "succeeded"
    eventually(lambda: steps_in(home.path / "blobs") == [5], lambda: steps_in(home.path / "blobs"))
    home.cli("fetch", job.id, "--checkpoint", "--to", tmp_path / "last")
    home.cli("fetch", job.id, "--source", "--to", tmp_path / "source")
    assert (tmp_path / "last/model").read_bytes()[:1] == b"5"
    assert (tmp_path / "source/same").read_bytes() == same
