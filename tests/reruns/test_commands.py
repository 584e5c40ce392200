"""`update`, `retry`, `--from` and `run -f`, with real processes and files."""

import signal

import pytest

from tests.support import eventually
from tests.support.servers import TEAM_CONFIG, TeamServer
from tidemill.client.reruns.pipelines import part_from
from tidemill.common.call_names import CALL_VARIABLE
from tidemill.config import limits
from tidemill.config.home import Home
from tidemill.config.jobs.jobs_file import read_jobs_file
from tidemill.files.blobs import BlobStore, digest_of
from tidemill.model.errors import ConflictError, InputError, NotFoundError

PIPELINE = """
jobs:
  - {name: report, command: 'sh report.sh', after: train}
  - {name: prepare, command: 'cat input > data; echo prepare > last; echo prepared'}
  - name: train
    command: cat data > model; echo train > last; echo trained; exit $(cat code)
    after: prepare
  - {name: aside, command: 'true'}
"""


@pytest.fixture
def pipeline(shared_home):
    for name, text in {"jobs.yaml": PIPELINE, "input": "one", "code": "0", "report.sh": "cat model"}.items():
        shared_home.write(name, text)
    return shared_home


def finish(jobs):
    return {job.name: job.wait(30) for job in jobs}


def test_a_running_job_keeps_to_a_new_timeout_without_its_controller(shared_home):
    client, go = shared_home.client, shared_home.work / "go"
    spared = client.submit(f"sleep 4; touch {go}", timeout=3)
    shared_home.until(spared, "running")
    assert spared.update(timeout="1m") == [spared.id]
    cut = client.submit("sleep 600", timeout="1h")
    shared_home.until(cut, "running")
    assert shared_home.cli("update", cut, "--timeout", "3s").stdout == f"Updated: {cut}\n"
    shared_home.kill_controller()
    eventually(go.exists, "the job to outlive its first timeout")
    assert (spared.wait(30).state, cut.wait(30).exit_code) == ("succeeded", 124)
    assert "timeout of 3s" in cut.reason
    assert "from attempt 1: timeout 3s, was 1h" in shared_home.cli("show", cut).stdout


def test_current_code_reaches_the_job_and_those_that_it_cancelled(pipeline):
    pipeline.write("code", "3")
    jobs = finish(pipeline.client.submit_file("jobs.yaml"))
    pipeline.write("code", "0")
    pipeline.write("report.sh", "echo new; cat model")
    assert pipeline.client.retry("train") == [jobs["report"].id, jobs["train"].id]
    assert jobs["train"].wait(30).exit_code == 3
    jobs["report"].wait(30)
    pipeline.cli("retry", "train", "--current-code", "--memory", "2GiB")
    assert jobs["report"].wait(30).logs() == "new\none"
    first, second, third = jobs["train"].info().history
    assert first.snapshot == second.snapshot != third.snapshot
    assert (second.memory_bytes, third.memory_bytes, jobs["report"].info().memory_bytes) == (
        1 << 30,
        2 << 30,
        1 << 30,
    )
    jobs["train"].fetch("source", source=True)
    assert (pipeline.work / "source/code").read_text() == "0"


def test_current_code_keeps_the_jobs_secrets_and_inputs_and_sends_no_dotenv_file(shared_home):
    shared_home.write("conf/keys.env", "KEY=first\n")
    shared_home.write("../big/table", "pinned")
    shared_home.write("main.sh", "exit 1")
    options = {"env_file": "conf/keys.env", "input": "data=../big"}
    job = shared_home.client.submit("sh main.sh", **options).wait(30)
    shared_home.write("conf/keys.env", "KEY=second\n")
    shared_home.write("../big/table", "edited")
    shared_home.write("main.sh", 'test "$KEY" = first && test ! -e conf/keys.env && cat data/table')
    job.retry(current_code=True)
    assert (job.wait(30).state, job.logs()) == ("succeeded", "pinned")


def test_no_part_of_a_pipeline_sends_a_dotenv_file_that_another_entry_named(shared_home, monkeypatch):
    shared_home.write("keys", "KEY=secret\n")
    shared_home.write("conf/keys", "only named alike\n")
    shared_home.write(
        "jobs.yaml",
        "jobs:\n- {name: upload, command: 'true', env_file: keys}\n"
        "- {name: list, command: 'ls keys conf/keys'}\n",
    )
    client = shared_home.client
    job = finish(client.submit_file("jobs.yaml"))["list"]
    job.retry(current_code=True)
    assert job.wait(30).info().attempts == 2
    later = finish(client.submit_file("jobs.yaml", start="list"))["list"]
    snapshots = {each.snapshot for one in (job, later) for each in one.info().history}
    assert (len(snapshots), later.logs("stdout")) == (1, "conf/keys\n")

    monkeypatch.setattr(limits, "MAX_SECRET_FILES", 1)
    job = finish(client.submit_file("jobs.yaml"))["list"]
    with pytest.raises(InputError, match="too many dotenv files"):
        job.retry(current_code=True)


@pytest.mark.parametrize(("keeps", "log"), [(True, "old\n"), (False, "none\n")])
def test_new_code_takes_a_checkpoint_only_if_told_to(shared_home, keeps, log):
    shared_home.write("main.sh", "echo old > $TIDEMILL_CHECKPOINT/state; exit 1")
    job = shared_home.client.submit("sh main.sh").wait(30)
    shared_home.write("main.sh", "cat $TIDEMILL_CHECKPOINT/state 2>/dev/null || echo none")
    with pytest.raises(ConflictError, match=r"--keep-checkpoint.*--drop-checkpoint"):
        job.retry(current_code=True)
    job.retry(current_code=True, keep_checkpoint=keeps)
    assert job.wait(30).logs() == log


def test_a_dropped_checkpoint_does_not_return_through_the_folder(shared_home):
    job = shared_home.client.submit("cat state || echo old > state; exit 1", checkpoint="state").wait(30)
    job.fetch(shared_home.work)
    with pytest.raises(ConflictError, match="state came back from job"):
        job.retry(current_code=True, keep_checkpoint=False)
    (shared_home.work / "state").unlink()
    job.retry(current_code=True, keep_checkpoint=False)
    assert job.wait(30).logs("stdout") == ""


def test_current_code_needs_the_folder_and_a_failure(shared_home):
    (folder := shared_home.work / "project").mkdir()
    client = shared_home.client
    gone, bare, fine = (
        client.submit(command, **options).wait(30)
        for command, options in (
            ("false", {"workdir": folder}),
            ("false", {"no_workdir": True}),
            ("true", {}),
        )
    )
    folder.rmdir()
    for job, error, words in ((gone, InputError, "no such folder"), (bare, InputError, "no workdir")):
        with pytest.raises(error, match=words):
            job.retry(current_code=True)
    with pytest.raises(ConflictError, match="no failure"):
        client.retry(gone, fine, memory="2GiB")
    assert (gone.state, gone.info().changes) == ("failed", [])


def test_run_takes_a_file_and_goes_on_from_an_entry(pipeline):
    pipeline.write("code", "3")
    failed = pipeline.cli("run", "-f", "jobs.yaml", code=3)
    assert failed.stdout == "prepared\ntrained\n" and "cancelled" in failed.stderr
    assert [(pipeline.work / name).read_text() for name in ("data", "last")] == ["one", "train\n"]
    prepare = pipeline.client.job("prepare")
    pipeline.write("code", "0")
    pipeline.write("input", "two")
    (pipeline.work / "data").unlink()
    again = pipeline.cli("run", "-f", "jobs.yaml", "--from", "train")
    assert again.stdout == "trained\none"
    assert f"For prepare, this uses the outputs of job {prepare}," in again.stderr
    assert [job.name for job in pipeline.client.jobs(limit=3)] == ["aside", "report", "train"]


def test_ctrl_c_cancels_every_job_of_a_file(shared_home):
    shared_home.write("jobs.yaml", "jobs: [{command: 'echo up; sleep 600'}, {command: 'sleep 600'}]")
    process = shared_home.start("run", "-f", "jobs.yaml")
    assert process.stdout.readline() == "up\n"
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert [job.state for job in shared_home.client.jobs(limit=2)] == ["cancelled"] * 2


def test_from_never_guesses_which_run_is_meant(pipeline):
    client = pipeline.client

    def refused(error, words, start, **more):
        before = len(client.jobs())
        with pytest.raises(error, match=words):
            client.submit_file("jobs.yaml", start=start, **more)
        assert len(client.jobs()) == before

    client.submit("echo elsewhere > model", name="train", no_workdir=True).wait(30)
    refused(NotFoundError, "no earlier run of train", "report")
    refused(InputError, "no entry named 'trian'.*train", "trian")
    good = finish(client.submit_file("jobs.yaml"))
    refused(InputError, "not a run of an entry that is needed", "report", use=[good["aside"]])
    pipeline.write("code", "1")
    finish(client.submit_file("jobs.yaml", start="train"))
    refused(ConflictError, "failed at .*--use", "report")
    pipeline.write("code", "0")
    finish(client.submit_file("jobs.yaml", start="train"))
    client.submit(good["prepare"].info().command[0], name="prepare").wait(30)
    refused(ConflictError, "did not come after", "report")
    pipeline.write("jobs.yaml", PIPELINE.replace("cat input", "tac input"))
    refused(ConflictError, "another command", "train")
    reply = pipeline.json("submit", "-f", "jobs.yaml", "--from", "report", "--use", good["train"])
    assert reply["used"] == {"train": good["train"].id}
    assert client.job(reply["id"]).wait(30).logs() == "one"


SWEEP = """
jobs:
  - {name: sweep, command: 'test {n}$TIDEMILL_ATTEMPT != 21', each: n.csv, env: {A: a}, input: d=../data}
  - {name: choose, command: 'true', after_any: [sweep]}
  - {name: report, command: 'true', after: choose}
"""


def test_from_takes_no_run_that_would_now_give_other_outputs(shared_home):
    client, files = shared_home.client, {"jobs.yaml": SWEEP, "n.csv": "n\n1\n2\n", "../data": "one"}
    for name, text in files.items():
        shared_home.write(name, text)
    jobs = finish(client.submit_file("jobs.yaml"))
    with_step = SWEEP + "  - {name: new, command: 'true'}"
    for name, text, words in (
        ("n.csv", "n\n1\n3\n", "other members"),
        ("../data", "two", "other files in ../data"),
        ("jobs.yaml", SWEEP.replace("A: a", "A: b"), "another `env`"),
        ("jobs.yaml", SWEEP.replace("name: choose,", "name: choose, output: x,"), "another `output`"),
        ("jobs.yaml", SWEEP.replace(", after_any: [sweep]", ""), "other jobs before it"),
        ("jobs.yaml", with_step.replace("[sweep]", "[new]"), "needs new, of which you have no run"),
    ):
        shared_home.write(name, text)
        with pytest.raises((ConflictError, NotFoundError), match=words):
            client.submit_file("jobs.yaml", start="report")
        shared_home.write(name, files[name])
    shared_home.write("jobs.yaml", SWEEP.replace("each:", "cpus: 2, timeout: 1h, workdir: ., each:"))
    (shared_home.work / "../data").unlink()
    finish(client.submit_file("jobs.yaml", start="report"))
    client.retry(jobs["sweep"])
    for _ in ("while it runs", "when it has ended"):
        with pytest.raises(ConflictError, match=f"the last attempt of job {jobs['sweep']}"):
            client.submit_file("jobs.yaml", start="report")
        jobs["sweep"].wait(30)


def test_a_rerun_names_the_edits_that_earlier_outputs_lack_or_replace(pipeline):
    pipeline.write("code", "3")
    pipeline.write("last", "mine")
    prepare = finish(pipeline.client.submit_file("jobs.yaml"))["prepare"]
    for name in ("prepare", "train"):
        pipeline.client.job(name).fetch(pipeline.work)
    pipeline.write("report.sh", "cat model")

    def notes():
        return list(part_from(pipeline.client.connection, read_jobs_file("jobs.yaml"), ["train"]).notes())[1:]

    assert notes() == []
    pipeline.write("input", "two")
    pipeline.write("data", "mended by hand")
    unseen, replaced = notes()
    assert f"Job {prepare} did not see your edits to input. " in unseen
    assert replaced.endswith("not used: data.")
    assert replaced in pipeline.cli("retry", "train", "--current-code").stderr
    pipeline.client.job("report").wait(30)


def test_a_pickled_function_cannot_take_the_current_code(shared_home):
    call = shared_home.client.submit("false", env={CALL_VARIABLE: "token"}).wait(30)
    with pytest.raises(InputError, match="pickled"):
        call.retry(current_code=True)


def test_a_snapshot_that_only_a_retry_gave_lives_and_goes_with_its_job(shared_home):
    shared_home.write("main.sh", "exit 1")
    job, other = (shared_home.client.submit("sh main.sh").wait(30) for _ in range(2))
    shared_home.write("main.sh", script := "exit 7 # only a retry has this")
    job.retry(current_code=True)
    other.retry(current_code=True)
    blob = BlobStore(Home(shared_home.path).blobs_dir).path(digest_of([script.encode()]))
    assert [each.wait(30).exit_code for each in (job, other)] == [7, 7]
    shared_home.cli("rm", "--yes", other)
    assert blob.exists()
    shared_home.cli("rm", "--yes", job)
    assert not blob.exists()


def test_edited_limits_reach_a_node_that_is_up_and_a_job_that_runs(make_home):
    home = make_home(TEAM_CONFIG + "limits: {output_size: 1KiB}\n")
    go = home.work.parent / "go"
    options = {"no_workdir": True, "environment": "none"}
    job = home.client.submit(
        f"until test -e {go}; do sleep 0.05; done; head -c 5000 /dev/zero > big", **options
    )
    home.until(job, "running")
    home.configure(TEAM_CONFIG + "limits: {output_size: 1MiB, log_size: 1KiB}\n")
    talker = home.client.submit("yes | head -c 5000", **options).wait(30)
    go.touch()
    assert job.wait(30).state == "succeeded"
    assert len(talker.logs("stdout")) < 2000


def test_a_token_cannot_put_code_where_it_could_not_submit_it(make_home):
    pools = "{here: {provider: local}, open: {provider: local, allow_remote: true}}"
    home = make_home(f"pools: {pools}\nqueues: {{default: [open], private: [here]}}\n")
    server = TeamServer(home)
    remote = home.submit("false", env=server.env("ada"))
    local = home.client.submit("false", workdir=home.work, queue="private").wait(30)
    home.until(remote, "failed")
    owner = server.token_file.create(local.info().user, "user")
    for http, body, status, words in (
        (server.http("ada"), {"jobs": [remote], "options": {"queue": "private"}}, 400, "allow_remote"),
        (server.http("ada"), {"jobs": [remote], "current_code": True}, 409, "take a snapshot"),
        (server.http("bo"), {"jobs": [remote], "options": {"cpus": 2}}, 403, "ada's"),
        (server.http("root-admin"), {"jobs": [remote], "current_code": True}, 403, "Only they"),
        (server.http(token=owner), {"jobs": [local.id], "current_code": True}, 403, "Only they"),
    ):
        response = http.post("/retries", json=body)
        assert (response.status_code, words in response.text) == (status, True), response.text
    assert home.json("retry", remote, "--current-code", env=server.env("ada"))["ids"] == [remote]
    server.close()
