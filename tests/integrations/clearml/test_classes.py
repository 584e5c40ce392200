"""Scripts that build ClearML's autoscaler classes, with Tidemill's machines and with their own."""

import contextlib
import dataclasses
import logging
import os
import subprocess
import sys
import threading

import attr
import pytest

from tests.integrations.clearml.rig import AGENT_ENV, PATIENCE_S, autoscaler_file
from tests.integrations.clearml.stand_in import SECRET_KEY
from tests.support import eventually
from tidemill.integrations.clearml import AutoScaler, AwsAutoScaler, AWSDriver, CloudDriver, ScalerConfig
from tidemill.integrations.clearml.automation import machine_loop, worker_jobs
from tidemill.model.errors import InputError

ONE = {"q": [("small", 1)]}


@pytest.fixture(autouse=True)
def script_environment(clearml, monkeypatch, caplog, tmp_path):
    for name, value in {**clearml.env, "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine_loop, "LEAST_IDLE_S", 0.3)
    monkeypatch.setattr(machine_loop, "FIRST_RETRY_S", 0.1)
    caplog.set_level(logging.INFO, "tidemill.clearml")


@pytest.fixture
def until(caplog):
    return lambda check, what: eventually(check, lambda: f"{what}\n{caplog.text}", timeout_s=PATIENCE_S)


@contextlib.contextmanager
def running(scaler):
    thread = threading.Thread(target=scaler.start, daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        scaler.stop()
        thread.join(PATIENCE_S)
    assert not thread.is_alive()


def with_driver(file, driver=AWSDriver, scaler=AutoScaler, **options):
    return scaler(ScalerConfig.from_config(file), driver.from_config(file), **options)


def with_settings(file, scaler=AwsAutoScaler, **options):
    return scaler(file["hyper_params"], file["configurations"], **options)


def polls(clearml, until, count=4):
    target = clearml.count("workers.get_all") + count
    until(lambda: clearml.count("workers.get_all") >= target, "more polls")


@attr.s
class OtherCloud(CloudDriver):
    """Its machines are only names. The test speaks for their agents."""

    started = attr.ib(factory=list)
    ended = attr.ib(factory=list)
    refusals = attr.ib(default=0)

    def spin_up_worker(self, resource, worker_prefix, queue_name, task_id):
        self.started.append((resource["machine"], worker_prefix, queue_name, task_id))
        return f"vm{len(self.started)}"

    def spin_down_worker(self, instance_id):
        if self.refusals:
            self.refusals -= 1
            raise OSError("the cloud is away")
        self.ended.append(instance_id)

    def kind(self):
        return "other"

    def instance_id_command(self):
        return "hostname"

    def instance_type_key(self):
        return "machine"

    def console_log(self, instance_id):
        return f"no space left on {instance_id}"


def other_cloud_file(cap, **hyper_params):
    return autoscaler_file({"q": [("small", cap)]}, {"small": {"machine": "n1"}}, **hyper_params)


def test_both_generations_rent_through_tidemill_until_down(cloud, clearml, home, until, caplog):
    cloud.sell_only("c6a.large", "m6a.large")
    old = autoscaler_file({"old": [("a", 2)]}, iam_name="", max_idel_time_min=1, cloud_credentials_key="half")
    resource = {"instance_type": "m6a.large", "is_spot": True, "tags": "team=vision", "colour": "red"}
    new = autoscaler_file({"new": [("b", 1)]}, {"b": resource}, cloud_credentials_region="eu-west-1")
    clearml.enqueue("old", count=3)
    clearml.enqueue("new", count=3)
    with running(with_settings(old)) as first, running(with_driver(new)) as second:
        until(lambda: len(cloud.launched()) == 3, "three machines")
        assert sorted((each.type, each.market, each.zone[:-1]) for each in cloud.launched()) == [
            *[("c6a.large", "on-demand", "us-east-1")] * 2,
            ("m6a.large", "spot", "eu-west-1"),
        ]
        names = {job.name for job in home.client.jobs()}
        assert names == {"clearml:dynamic_aws:old:a", "clearml:dynamic_worker:new:b"}
        home.cli("down", "--yes")
        until(lambda: not (first.is_alive() or second.is_alive()), "start() to return")
    assert cloud.leftovers() == []
    assert "max_idel_time_min" in caplog.text and "b.colour" in caplog.text
    assert "no effect: hyper_params.cloud_credentials_key" in caplog.text


def test_a_subclass_changes_a_launch_and_is_told_of_each_end(cloud, clearml, home, until, monkeypatch):
    class FallingBack(AWSDriver):
        def spin_up_worker(self, resource_conf, worker_prefix, queue_name, task_id):
            try:
                return super().spin_up_worker(resource_conf, worker_prefix, queue_name, task_id)
            except Exception as error:
                calls.append(str(error))
                on_demand = {**resource_conf, "is_spot": False}
                calls.append(super().spin_up_worker(on_demand, worker_prefix, queue_name, task_id))
                return calls[-1]

        def spin_down_worker(self, instance_id):
            calls.append(("down", instance_id))
            cloud.client().terminate_instances(InstanceIds=[instance_id])

    calls = []
    monkeypatch.setattr(worker_jobs, "STALLED_AFTER_S", 0)
    cloud.sell_only("c6a.large")
    cloud.sell_out("c6a.large", market="spot")
    resources = {"small": {"instance_type": "c6a.large", "is_spot": True}}
    file = autoscaler_file({"q": [("small", 1)]}, resources, max_idle_time_min=0)
    clearml.enqueue("q")
    with running(with_driver(file, FallingBack)):
        until(lambda: len(calls) == 2, "the second launch")
        (instance,) = cloud.launched()
        assert "sold out" in calls[0]
        assert (calls[1], instance.market) == (instance.id, "on-demand")
        clearml.queue("q")["entries"].clear()
        clearml.add_worker(f"dynamic_worker:small:c6a.large:{instance.id}")
        until(lambda: not home.client.jobs(state=["queued", "running"]), "the job to end")
        until(lambda: not clearml.workers and not cloud.instances(), "the machine to go")
    assert calls[2:] == [("down", instance.id)]
    assert cloud.launched() == [instance]


def test_a_reclaimed_machine_is_spun_down_and_replaced_through_the_subclass(
    cloud, clearml, home, until, caplog
):
    class Counting(AWSDriver):
        def spin_up_worker(self, resource, **others):  # ClearML 2 passes them by name
            up.append(super().spin_up_worker(resource_conf=resource, **others))

        def spin_down_worker(self, instance_id):
            down.append(instance_id)
            super().spin_down_worker(instance_id)

    up, down = [], []
    cloud.sell_only("c6a.large")
    resources = {"small": {"instance_type": "c6a.large", "is_spot": True, "colour": "red"}}
    clearml.enqueue("q")
    with running(with_driver(autoscaler_file(ONE, resources), Counting)):
        until(lambda: up, "the first machine")
        clearml.add_worker(f"dynamic_worker:small:c6a.large:{up[0]}", task="a")
        polls(clearml, until)
        cloud.reclaim(up[0])
        home.kill_controller()  # the next one lists the machines at once
        until(lambda: len(up) == 2, "the second machine")
        until(lambda: [each.id for each in cloud.instances()] == up[1:], "no other machine")
    assert (down, clearml.workers) == (up[:1], {})
    assert caplog.text.count("small.colour") == 1


def test_a_real_agent_leaves_its_queue_before_spin_down_is_called(rig, clearml, home, until):
    class Noting(AwsAutoScaler):
        def spin_down_worker(self, instance_id):
            seen.append((instance_id, list(clearml.workers), [job.state for job in home.client.jobs()]))
            super().spin_down_worker(instance_id)

    seen = []
    env = {**AGENT_ENV, "PYTHONPATH": os.environ["PYTHONPATH"], "HOME": str(rig.user_home)}
    file = autoscaler_file({"q": [("small", 2)]}, max_idle_time_min=0, default_docker_image="")
    (task,) = clearml.enqueue("q")
    with running(with_settings(file, Noting, pool="here", job_options={"env": env})):
        until(lambda: seen and not home.client.jobs(state="running"), "the worker's end")
        polls(clearml, until)
    assert task["status"] == "completed"
    assert seen == [(task["last_worker"].removeprefix("dynamic_aws:small:c6a.large:"), [], ["running"])]


def test_another_clouds_machines_are_capped_remembered_and_all_spun_down(
    clearml, home, until, caplog, monkeypatch
):
    file = other_cloud_file(3, max_idle_time_min=0)
    clearml.enqueue("q", count=5)
    first = with_driver(file, OtherCloud)
    with running(first):
        until(lambda: len(first.driver.started) == 3, "three machines")
        polls(clearml, until)
    assert first.driver.started == [("n1", "dynamic_worker:small:n1", "q", None)] * 3
    assert "may still be running: vm1 (small), vm2 (small), vm3 (small)" in caplog.text

    second = with_driver(file, OtherCloud)
    driver, prefix = second.driver, "dynamic_worker:small:n1"
    with running(second) as thread:
        clearml.add_worker(f"{prefix}:vm1")
        clearml.add_worker(f"{prefix}:vm2", task="a")
        clearml.add_worker(f"{prefix}:vm3", task="b")
        clearml.add_worker("another_prefix:small:n1:vm9")
        polls(clearml, until)
        assert (driver.started, driver.ended) == ([], [])  # tasks wait, so the idle one stays

        driver.refusals = 1
        clearml.queue("q")["entries"].clear()
        until(lambda: driver.ended == ["vm1"], "the idle one, at the second try")
        assert "the cloud is away" in caplog.text

        monkeypatch.setattr(machine_loop, "MAX_SILENCE_S", 0.5)
        del clearml.workers[f"{prefix}:vm2"]
        until(lambda: driver.ended == ["vm1", "vm2"], "the one whose agent crashed")
        assert "no space left on vm2" in caplog.text

        clearml.add_worker(f"{prefix}:from-before")
        until(lambda: "from-before" in driver.ended, "the adopted one")
        home.cli("down", "--yes")
        until(lambda: not thread.is_alive(), "start() to return")
    assert driver.ended == ["vm1", "vm2", "from-before", "vm3"]
    assert list(clearml.workers) == ["another_prefix:small:n1:vm9"]
    assert not list(home.path.glob("clearml-machines-*"))


def test_a_machine_that_never_registers_is_spun_down_and_extras_keep_to_the_cap(clearml, home, until, caplog):
    class KeepingWarm(AutoScaler):
        def extra_allocations(self):
            return ["small", ("dynamic_worker:small:n1:vm0", "task-7"), "small"]

        def report_app_stats(self, *_):
            pass

    file = other_cloud_file(2, max_spin_up_time_min=0.01, polling_interval_time_min=5)
    scaler = with_driver(file, OtherCloud, KeepingWarm)
    with running(scaler):
        until(lambda: len(scaler.driver.ended) == 2, "both to be given up")
    assert [task for *_, task in scaler.driver.started] == [None, "task-7"]
    assert "did not register within max_spin_up_time_min" in caplog.text
    assert "KeepingWarm.report_app_stats is never called" in caplog.text


def test_a_first_generation_subclass_launches_by_itself_and_no_machine_is_lost_unseen(
    cloud, clearml, home, until, caplog
):
    class OwnLaunch(AwsAutoScaler):
        def spin_up_worker(self, resource, worker_id_prefix, queue_name):
            calls.append((resource, worker_id_prefix, queue_name))
            if len(calls) == 1:
                raise RuntimeError("no capacity")
            cloud.client().run_instances(ImageId=image, InstanceType="c6a.large", MinCount=1, MaxCount=1)

    calls, image = [], cloud.add_image("own").id_in("us-east-1")
    file = autoscaler_file({"q": [("small", 2)]}, max_idle_time_min=0)
    scaler = with_settings(file, OwnLaunch)
    clearml.enqueue("q", count=2)
    with running(scaler):
        until(lambda: len(cloud.launched()) == 2, "two machines")
        good, stuck = cloud.launched()
        clearml.queue("q")["entries"].clear()
        clearml.add_worker(f"dynamic_aws:small:c6a.large:{good.id}")
        until(lambda: cloud.instances() == [stuck], "the inherited spin_down_worker")
    assert calls == [("small", "dynamic_aws", "q")] * 3
    assert "no capacity" in caplog.text

    file["hyper_params"]["max_spin_up_time_min"] = 0.01
    with running(with_settings(file, OwnLaunch)):
        until(lambda: "cannot be spun down without an id" in caplog.text, "the report of the other")
    result = home.cli("down", "--yes", code=1)
    assert "a machine of unknown id (small)" in result.stderr
    (record,) = home.path.glob("clearml-machines-*")
    record.write_text("[")
    assert f"{record} is damaged" in home.cli("down", "--yes", code=1).stderr


class OwnUserData(AWSDriver):
    def gen_user_data(self, *arguments):
        return "#!/bin/sh"


class OwnStartUp(AwsAutoScaler):
    startup_bash_script = ("#!/bin/sh",)


class NeverEnding(AutoScaler):
    def spin_up_worker(self, resource, worker_id_prefix, queue_name):
        raise AssertionError


@pytest.mark.parametrize(
    ("build", "file", "message"),
    [
        (with_driver, autoscaler_file({"q": [("smal", 1)]}, {"small": {}}), "no resource 'smal'.*'small'"),
        (with_driver, autoscaler_file(ONE, {"small": {"ami_id": "ami-1"}}), "'instance_type' is missing"),
        (with_driver, autoscaler_file(ONE, max_idle_time_min="soon"), "max_idle_time_min"),
        (with_driver, autoscaler_file({**ONE, "r": [("small", 1)]}), "resources of its own"),
        (with_driver, {"hyper_params": {}}, "'configurations'"),
        (with_settings, autoscaler_file(ONE, conf="agent {"), "not valid HOCON"),
        (with_settings, {"hyper_params": {}, "configurations": {}}, "no queue has a resource"),
        (with_settings, {"hyper_params": {}, "configurations": "file.yaml"}, "a dict or a Configuration"),
        (lambda file: with_driver(file, OwnUserData), autoscaler_file(ONE), "gen_user_data.*extra_vm_bash"),
        (lambda file: with_settings(file, OwnStartUp), autoscaler_file(ONE), "startup_bash_script.*extra_vm"),
        (lambda file: with_settings(file, NeverEnding), autoscaler_file(ONE), "needs both"),
    ],
)
def test_a_mistake_is_raised_before_anything_starts(build, file, message):
    with pytest.raises(InputError, match=message):
        build(file).start()


def test_settings_are_built_as_clearmls_are_and_show_no_secret():
    @attr.s
    class Settings(AwsAutoScaler.Settings):
        team = attr.ib(default="vision")

    settings = Settings(git_pass="s3cr3t", max_idle_time_min=3)
    assert settings.as_dict().items() >= {("workers_prefix", "dynamic_aws"), ("team", "vision")}
    configuration = AwsAutoScaler.Configuration({"small": {}}, ONE, extra_trains_conf="a = 1")
    scaler = AwsAutoScaler(settings=settings, configuration=configuration)
    assert (scaler.max_idle_time_min, scaler.extra_clearml_conf, scaler.secret_key) == (
        3,
        "a = 1",
        SECRET_KEY,
    )
    assert "s3cr3t" not in repr([settings, AWSDriver.from_config(autoscaler_file(ONE, git_pass="s3cr3t"))])


def test_the_classes_need_no_attrs_and_every_kind_of_class_extends_them():
    script = "import sys; sys.modules['attr'] = None; from tidemill.integrations.clearml import AwsAutoScaler"
    assert (
        subprocess.run([sys.executable, "-c", f"{script}; AwsAutoScaler.Settings().as_dict()"]).returncode
        == 0
    )
    for decorate in (attr.define, attr.s(auto_attribs=True), dataclasses.dataclass):

        @decorate
        class Driver(AWSDriver):
            team: str = "vision"

        driver = Driver.from_config(autoscaler_file(ONE, git_pass="s3cr3t", tags="a=b"))
        assert (driver.team, driver.git_pass, driver.tags) == ("vision", "s3cr3t", [("a", "b")])
        assert "s3cr3t" not in repr(driver)
    assert attr.asdict(ScalerConfig(3))["max_idle_time_min"] == 3


def test_the_start_up_scripts_for_a_subclass_are_valid_shell():
    """They power a machine off, so they are only parsed here."""
    file = autoscaler_file(ONE, git_pass="it's \"$x", default_docker_image="a --env B='c d'")
    names = "api_server web_server files_server worker_id access_key secret_key queue git_user git_pass"
    fields = dict.fromkeys([*names.split(), "clearml_conf", "bash_script", "docker"], "x")
    for script in (
        AWSDriver.from_config(file).gen_user_data("p:small:t", "it's", "task-7", cpu_only=True),
        "\n".join(AwsAutoScaler.startup_bash_script).format(**fields),
    ):
        assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
