"""Jobs on two hosts with no root, one of them behind the other."""

import hashlib
import os


def test_a_job_runs_as_the_login_and_its_files_travel_both_ways(shared_home):
    content = os.urandom(12 << 20)  # several windows of a connection
    shared_home.write("in.bin", content)
    script = "id -un; sha256sum <in.bin; cat in.bin in.bin >out.bin; sudo -n true 2>/dev/null || exit 3"
    result = shared_home.cli("run", "--", "sh", "-c", script, code=3)
    assert result.stdout.split() == ["ada", hashlib.sha256(content).hexdigest(), "-"]
    shared_home.cli("fetch", shared_home.client.jobs()[0].id, "--to", "back")
    assert (shared_home.work / "back/out.bin").read_bytes() == content * 2


def test_a_job_gets_only_the_gpus_that_the_entry_lists(shared_home):
    script = "echo $(hostname) $CUDA_VISIBLE_DEVICES"
    assert shared_home.cli("run", "--gpus", "A100:2", "--", "sh", "-c", script).stdout == "big 2,3\n"
    assert "at most 2 GPUs" in shared_home.cli("run", "--gpus", "3", "true", code=None).stderr
    assert "only A100" in shared_home.cli("run", "--gpus", "T4", "true", code=None).stderr
