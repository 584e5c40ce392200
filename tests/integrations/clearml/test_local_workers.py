"""The real clearml-agent on a local pool, against the stand-in server."""

import json
import signal
from pathlib import Path

import psutil

from tests.integrations.clearml.rig import autoscaler_file
from tests.integrations.clearml.stand_in import ACCESS_KEY, SECRET_KEY

GIT_PASS = "p\"a'ss $(touch x) ${HOME} \\ #"
CONF_SECRET, SCRIPT_SECRET = "conf-s3cr3t", "script-s3cr3t"
# Reports what it was given, then waits for the test's word.
TASK = """
import json, os, pathlib, time
from clearml_agent.external.pyhocon import ConfigFactory
conf = ConfigFactory.parse_file(os.environ["CLEARML_CONFIG_FILE"])
seen = {{key: conf.get(key, None) for key in ("agent.git_user", "agent.git_pass", "agent.own")}}
folder = pathlib.Path({folder!r})
(folder / "seen.part").write_text(json.dumps({{**os.environ, **seen}}))
(folder / "seen.part").rename(folder / "seen.json")
while not (folder / "open").exists():
    time.sleep(0.05)
print("the task is done")
"""


def agent_of(home):
    (agent,) = (
        process for process in home.processes() if "clearml_worker.idle_exit" in " ".join(process.cmdline())
    )
    return agent


def test_a_task_runs_and_its_worker_leaves_with_no_autoscaler_or_controller(rig, clearml, home):
    file = autoscaler_file(
        {"it's a queue (1)": [["small", 2]]},
        conf=f'agent.own = "{CONF_SECRET}"',
        script=f"false\nexport FROM_SCRIPT={SCRIPT_SECRET}\necho $CLEARML_API_SECRET_KEY",
        git_user="ada",
        git_pass=GIT_PASS,
        max_idle_time_min=0.005,
    )
    scaler = rig.start_locally(file)
    rig.until(lambda: "it's a queue (1)" in clearml.queues, "the missing queue")
    (task,) = clearml.enqueue("it's a queue (1)", TASK.format(folder=str(home.work)))
    rig.until((home.work / "seen.json").exists, "the task to run")
    rig.until(lambda: rig.events("busy"), "the worker to be seen busy")

    seen, (node,), (job,) = (
        json.loads((home.work / "seen.json").read_text()),
        home.client.nodes(),
        home.client.jobs(),
    )
    assert list(clearml.workers) == [f"dynamic_worker:small:c6a.large:{node.instance_id}-{job.id}"]
    assert (seen["agent.git_user"], seen["agent.git_pass"]) == ("ada", GIT_PASS)
    assert (seen["agent.own"], seen["FROM_SCRIPT"]) == (CONF_SECRET, SCRIPT_SECRET)
    assert seen["NVIDIA_VISIBLE_DEVICES"] == "none"
    assert not [name for name in seen if name.startswith("TIDEMILL_CLEARML")]
    public = [home.cli("show", "--json", job.id).stdout, *(" ".join(p.cmdline()) for p in home.processes())]
    assert "CLEARML_API_SECRET_KEY" not in psutil.Process(home.client.status().pid).environ()

    agent = agent_of(home)
    scaler.kill()
    home.kill_controller()
    (home.work / "open").touch()
    rig.until(lambda: not clearml.workers and not agent.is_running(), "the worker to leave")

    assert task["status"] == "completed"
    assert "the task is done" in "".join(task["log"])
    assert home.until(job.id, "succeeded").attempts == 1
    public += [home.client.job(job.id).logs(), home.log(), json.dumps(rig.events())]
    assert f"took the task {task['id']}" in public[-3]
    for secret in (ACCESS_KEY, SECRET_KEY, "touch x", CONF_SECRET, SCRIPT_SECRET):
        assert not [text for text in public if secret in text]
    assert not list(rig.temp.glob("tidemill-clearml-*"))
    assert not (rig.user_home / "clearml.conf").exists()


def test_an_idle_worker_outlasts_an_outage_and_takes_a_task_that_comes_at_its_last_poll(rig, clearml, home):
    def on_poll(request):
        polls.append(request)
        if len(polls) == 1:
            clearml.queue("q")["entries"].clear()  # someone else took it
        elif len(polls) == 2:
            clearml.outage = "garbage"
            raise ConnectionError

    polls = []
    clearml.before["queues.get_next_task"] = on_poll
    clearml.enqueue("q")
    scaler = rig.start_locally(autoscaler_file({"q": [["small", 1]]}, max_idle_time_min=0))
    rig.until(lambda: rig.events("outage"), "the outage to be reported")
    rig.polls(2)
    assert [job.state for job in home.client.jobs()] == ["running"]

    (task,) = clearml.enqueue("q")
    clearml.outage = None
    rig.until(lambda: rig.events("left"), "the worker to leave")

    assert task["status"] == "completed"
    assert [job.state for job in home.client.jobs()] == ["succeeded"]
    assert len(rig.events("recovered")) == 1
    scaler.send_signal(signal.SIGTERM)
    assert scaler.wait(30) == 0


def test_a_restart_finds_its_worker_and_a_crashed_agent_is_unregistered(rig, clearml, home):
    file = autoscaler_file({"q": [["small", 3]]}, default_docker_image="example/image:1 --ipc=host")
    docker = home.write(
        "bin/docker", f'#!/bin/sh\necho "$@" >>{home.work}/docker-calls\n[ $1 != run ] || sleep 60'
    )
    docker.chmod(0o755)
    path = {"PATH": f"{docker.parent}:{home.environ()['PATH']}"}
    stranger = {"id": "dynamic_worker:small:c6a.large:i-0123", "task": {"id": "other"}}
    clearml.workers[stranger["id"]] = stranger
    clearml.enqueue("q")
    first = rig.start_locally(file, env=path)
    rig.until(lambda: rig.events("started"), "a worker")
    second = home.cli(*rig.arguments(file), "--pool=here", env=clearml.env, code=2)
    assert "already serves the queue 'q'" in second.stderr
    first.kill()
    first.wait()

    rig.start_locally(file, env=path)
    calls = Path(home.work, "docker-calls")
    rig.until(lambda: calls.exists() and "execute" in calls.read_text(), "the task's container")
    assert "example/image:1" in calls.read_text()
    assert "--gpus" not in calls.read_text()
    assert len(home.client.jobs()) == 1

    rig.polls(2)
    agent_of(home).kill()
    rig.until(lambda: list(clearml.workers) == [stranger["id"]], "the dead worker to be unregistered")
    assert [job.state for job in home.client.jobs()] == ["failed"]
    assert "killed by signal 9" in rig.events("failed")[0]["message"]
    assert "tidemill logs" in rig.events("failed")[0]["message"]
    assert [node.jobs for node in home.client.nodes()] in ([], [[]])


def test_a_worker_says_why_it_crashed_and_leaves_a_queue_that_is_paused_or_deleted(rig, clearml, home):
    def on_registration(request):
        name = next(name for name, queue in clearml.queues.items() if queue["id"] in request["queues"])
        if name == "paused":
            clearml.queue(name)["tags"] = ["force_workers:off"]
        elif name == "crashing":
            clearml.queue(name)["tags"] = None  # the agent cannot read that

    def on_poll(request):
        if "deleted" in clearml.queues and request["queue"] == clearml.queue("deleted")["id"]:
            clearml.queue("deleted").update(id="another", entries=[])

    clearml.before.update({"workers.register": on_registration, "queues.get_next_task": on_poll})
    queues = {name: [[name, 1]] for name in ("paused", "deleted", "crashing")}
    tasks = [task for name in queues for task in clearml.enqueue(name)]
    rig.start_locally(autoscaler_file(queues, conf="agent.crash_on_exception = true", max_idle_time_min=0.01))
    rig.until(lambda: len(rig.events("left")) == 2 and rig.events("failed"), "all three to end")

    assert {event["queue"] for event in rig.events("left")} == {"paused", "deleted"}
    assert [task["status"] for task in tasks] == ["queued"] * 3
    crash = rig.events("failed")[0]
    assert "'NoneType' is not iterable" in crash["message"]
    assert "in should_be_currently_active" in home.client.job(crash["job"]).logs()
