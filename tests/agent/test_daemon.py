import os
import shutil
import signal

import pytest

from tests.support import eventually
from tests.support.nodes import NodeRig, is_running
from tidemill.agent.attempts import journal
from tidemill.agent.attempts.journal import AttemptRecord, Journal, read_journal
from tidemill.common.attempt_key import AttemptKey
from tidemill.links import archive
from tidemill.protocol.messages import PROTOCOL_VERSION, Release


@pytest.fixture
def node(tmp_path):
    with NodeRig(tmp_path) as rig:
        yield rig


@pytest.mark.parametrize("system", ["this_system", "PortableSystem"])
def test_a_killed_daemon_keeps_results_and_loses_only_what_ran(node, system):
    alteration = f"daemon.this_system = process_table.{system}"
    node.start_altered_agent(alteration)
    node.connect()
    done = node.run("echo small; echo data > out")
    running = node.start("echo 1 > $TIDEMILL_CHECKPOINT/c; echo $$; exec sleep 60", checkpoint_every_s=0.1)
    pid = int(node.first_line(running))
    node.hear("checkpointed")
    node.disconnect()
    daemon_pid = node.agent_pid
    os.kill(daemon_pid, signal.SIGKILL)
    eventually(lambda: not is_running(daemon_pid))
    shutil.rmtree(node.logs_dir)
    node.blobs.prune(set(), 0)
    node.start_altered_agent(alteration)
    assert set(node.connect().known) == {done.key, running}
    lost = node.ending(running)
    assert not is_running(pid)
    assert (lost.outcome, node.log(running), node.files(lost.checkpoint)) == (
        "lost",
        b"%d\n" % pid,
        {"c": b"1\n"},
    )
    again = node.ending(done.key)
    assert (again.exit_code, node.log(done.key), node.files(again.outputs)) == (
        0,
        b"small\n",
        {"out": b"data\n"},
    )


def test_a_shutdown_is_never_the_jobs_own_ending(node):
    node.connect()
    key = node.start("trap 'exit 0' TERM; echo up; sleep 60 & wait")
    node.first_line(key)
    os.kill(node.agent_pid, signal.SIGTERM)
    assert node.ending(key).outcome == "lost"
    eventually(lambda: len(node.heard["ready"]) == 2, "the link to start another daemon")


def test_an_upload_that_a_power_cut_damaged_is_sent_again(node):
    node.connect()
    snapshot = node.tree({"a": b"content"})
    node.run(["true"], snapshot=snapshot)
    node.disconnect()
    os.kill(node.agent_pid, signal.SIGKILL)
    for blob in (node.directory / "blobs").iterdir():
        blob.write_bytes(b"")
    node.connect()
    assert node.printed("cat a", snapshot=snapshot) == "content"


def test_it_ends_with_its_jobs_when_its_directory_is_deleted(node):
    node.connect()
    pids = [int(node.first_line(node.start("echo $$; exec sleep 60"))), node.agent_pid]
    shutil.rmtree(node.directory)
    eventually(lambda: not any(map(is_running, pids)))
    node.hear("lost")
    assert not node.directory.exists()


def test_a_local_daemon_exits_when_unused_and_keeps_its_results(node):
    node.start_altered_agent("daemon.LOCAL_EXIT_AFTER_S = 0.5; daemon.HOUSEKEEPING_S = 0.05")
    node.connect()
    key, pid = node.start("echo up; sleep 0.8"), node.agent_pid
    node.first_line(key)
    node.disconnect()
    eventually(lambda: not is_running(pid))
    node.connect()
    assert node.ending(key).exit_code == 0


def test_a_directory_may_be_too_long_for_a_socket(tmp_path):
    with NodeRig(tmp_path / ("long " * 30)) as node:
        node.connect()
        assert node.printed("seq 10000").endswith("10000\n")


def test_an_idle_agent_with_other_code_is_replaced(node):
    node.start_altered_agent(code="older")
    old_pid = node.agent_pid
    node.connect()
    assert node.agent_pid != old_pid
    assert node.printed("echo new") == "new\n"


def test_an_agent_of_another_protocol_is_collected_and_only_then_replaced(node, tmp_path):
    node.start_altered_agent("connections.PROTOCOL_VERSION = 0")
    node.connect()
    key = node.start(f"echo up; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo data > out")
    node.first_line(key)
    node.disconnect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(archive, "_MAIN", archive._MAIN + "# newer\n")
        archive.agent_archive.cache_clear()
        try:
            hello = node.connect()
            assert (hello.protocol_version, hello.known) == (0, [key])
            (tmp_path / "go").touch()
            assert node.files(node.ending(key).outputs) == {"out": b"data\n"}
            node.send(Release(key))
            node.hear("ready", lambda hello: hello.protocol_version == PROTOCOL_VERSION)
        finally:
            archive.agent_archive.cache_clear()


def test_unused_blobs_are_pruned_and_uncollected_ones_stay(node):
    node.start_altered_agent(
        "daemon.PRUNE_EVERY_S = daemon.HOUSEKEEPING_S = 0.05\n"
        "node_storage.KEEP_UNUSED_BLOBS_S = node_storage.KEEP_UNUSED_BLOBS_WHEN_TIGHT_S = 0.3"
    )
    node.connect()
    kept, released = node.run("echo 1 > a"), node.run("echo 2 > a")
    node.send(Release(released.key))
    blobs = node.directory / "blobs"
    eventually(lambda: len(list(blobs.iterdir())) == 2)
    assert (blobs / kept.outputs).exists()


def test_a_power_cut_cannot_erase_a_start_whose_output_was_heard(node):
    journal_path, after_cut = str(node.directory / "journal"), node.directory / "after-cut"
    node.start_altered_agent(
        "import shutil; from tidemill.agent.attempts import attempt_table, journal\n"
        "attempt_table.TICK_S = daemon.HOUSEKEEPING_S = 60\n"
        f"journal.sync_data = lambda _: shutil.copy({journal_path!r}, {str(after_cut)!r})"
    )
    node.connect()
    running = node.start("echo begun; exec sleep 60")
    assert node.first_line(running).strip() == "begun"
    assert list(read_journal(str(after_cut))) == [running]


def test_a_record_that_could_not_be_written_is_written_before_its_command_runs(tmp_path):
    written, key = Journal(str(tmp_path / "later" / "journal")), AttemptKey("1", 1, 0)
    with pytest.raises(FileNotFoundError):
        written.put(key, AttemptRecord(mark=7))
    with pytest.raises(FileNotFoundError):
        written.flush()
    (tmp_path / "later").mkdir()
    written.flush()
    assert read_journal(str(tmp_path / "later" / "journal")) == {key: AttemptRecord(mark=7)}


def test_the_journal_survives_compaction_and_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "JOURNAL_BYTES", 512)
    path = tmp_path / "journal"
    written = Journal(str(path))
    for number in range(100):
        written.put(AttemptKey(str(number), 1, 0), AttemptRecord(outcome="exited", exit_code=0))
        if number % 10:
            written.forget(AttemptKey(str(number), 1, 0))
    written.sync()
    assert read_journal(str(path)) == written.records
    assert len(written.records) == 10
    path.write_bytes(path.read_bytes().rstrip(b"\0") + b'12345678 ["torn",1,0,{"outc\n\0\0')
    assert read_journal(str(path)) == written.records
