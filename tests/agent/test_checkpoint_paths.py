"""--checkpoint PATH, on the node."""

import pytest

from tests.support import eventually
from tidemill.agent.attempts.journal import read_journal
from tidemill.common.attempt_key import AttemptKey
from tidemill.files.checkpoints import split_checkpoint
from tidemill.files.manifest import read_manifest
from tidemill.protocol.messages import Stop

PATHS = {"checkpoint_paths": ["saves", "deep/last.pt"]}
LIST = "find . -type f | sort | xargs grep ''"


def saved(node, digest):
    paths = split_checkpoint(read_manifest(node.blobs, digest)).paths
    return {e.path: node.blobs.path(e.digest).read_bytes() for e in paths.entries if e.digest}


def test_the_next_attempt_finds_the_paths_as_they_were_left_and_nothing_else(node):
    job = {"snapshot": node.tree({"saves/old": b"0", "code": b"c"}), **PATHS}
    first = node.run(
        "rm saves/old; mkdir deep saves/empty;"
        "echo 1 | tee saves/new deep/last.pt $TIDEMILL_CHECKPOINT/own log;"
        "chmod 750 saves/new; touch -t 200102030405 saves/new; exit 1",
        **job,
    )
    look = f"{LIST}; ls $TIDEMILL_CHECKPOINT; find saves/* -perm 750 -mtime +1000 -o -type d | sort"
    assert node.printed(look, checkpoint=first.checkpoint, **job).split() == [
        *("./code:c", "./deep/last.pt:1", "./saves/new:1"),
        *("own", "saves/empty", "saves/new"),
    ]


def test_what_an_earlier_attempt_saved_is_an_output_whatever_the_globs_say(node):
    first = node.run("mkdir saves; printf 1 > saves/best; exit 1", **PATHS)
    last = node.run("printf 2 | tee a.csv a.tmp", checkpoint=first.checkpoint, outputs=["*.csv"], **PATHS)
    assert node.files(last.outputs) == {"saves/best": b"1", "a.csv": b"2"}


def test_paths_that_the_job_never_wrote_are_neither_saved_nor_outputs(node):
    ended = node.run("cat saves/old", snapshot=node.tree({"saves/old": b"0"}), **PATHS)
    assert (ended.exit_code, ended.checkpoint, ended.outputs) == (0, "", "")


def test_a_later_attempt_says_when_nothing_is_put_back(node):
    first = node.run("mkdir saves; echo 1 > saves/best; exit 1", **PATHS)
    resumed = node.run("true", key=AttemptKey("resumed", 2, 0), checkpoint=first.checkpoint, **PATHS)
    afresh = node.run("true", key=AttemptKey("afresh", 2, 0), **PATHS)
    assert node.log(first.key, "stderr") == node.log(resumed.key, "stderr") == b""
    assert b"no earlier attempt saved anything at saves, deep/last.pt" in node.log(afresh.key, "stderr")


def test_a_later_rank_does_not_return_the_paths_of_rank_0(node):
    first = node.run("mkdir saves; echo 1 > saves/best; exit 1", **PATHS)
    other = node.run("cat saves/best", key=AttemptKey("gang", 2, 1), checkpoint=first.checkpoint, **PATHS)
    assert (node.log(other.key), other.outputs) == (b"1\n", "")


def test_a_file_that_a_signal_cut_short_is_neither_saved_nor_an_output(node, tmp_path):
    key = node.start(
        f"mkdir saves; printf whole > saves/a; until [ -e {tmp_path}/go ]; do sleep 0.02; done;"
        "exec 3> saves/a 4> saves/b; printf half >&3; echo open; sleep 60",
        checkpoint_every_s=0.1,
        **PATHS,
    )
    node.hear("checkpointed", lambda m: m.key == key and saved(node, m.manifest) == {"saves/a": b"whole"})
    (tmp_path / "go").touch()
    node.first_line(key)
    node.send(Stop(key))
    ended = node.ending(key)
    assert saved(node, ended.checkpoint) == node.files(ended.outputs) == {"saves/a": b"whole"}
    assert "half written" in ended.detail


def test_a_link_within_the_copy_is_saved_with_what_it_leads_to(node):
    first = node.run("mkdir -p runs/7; ln -s $PWD/runs/7 saves; echo 1 > saves/a; exit 1", **PATHS)
    assert node.printed("cat saves/a; readlink saves", checkpoint=first.checkpoint, **PATHS) == "1\nruns/7\n"


def test_a_link_out_of_the_copy_is_named(node, tmp_path):
    ended = node.run(f"ln -s {tmp_path} saves; echo 1 > saves/a; exit 1", **PATHS)
    assert "'saves' links out of its folder" in ended.detail
    assert (tmp_path / "a").read_text() == "1\n"


@pytest.mark.parametrize("exit_code", [0, 1])
def test_in_place_the_files_are_copied_and_never_moved_or_rolled_back(node, tmp_path, exit_code):
    job = {"in_place": str(tmp_path), **PATHS}
    first = node.run(f"mkdir saves; printf 1 > saves/a; exit {exit_code}", **job)
    assert saved(node, first.checkpoint) == {"saves/a": b"1"}
    assert (tmp_path / "saves/a").read_text() == "1"
    (tmp_path / "saves/a").write_text("2")
    assert node.printed("cat saves/a", checkpoint=first.checkpoint, **job) == "2"


def test_a_success_that_nobody_heard_of_still_brings_its_checkpoint(node, tmp_path):
    key = node.start(
        f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done; printf best > $TIDEMILL_CHECKPOINT/model"
    )
    node.first_line(key)
    node.disconnect()
    (tmp_path / "go").touch()
    eventually(lambda: read_journal(str(node.directory / "journal"))[key].outcome, "its end")
    node.connect()
    assert node.files(node.ending(key).checkpoint) == {"model": b"best"}
