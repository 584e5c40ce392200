"""Launchers written for diux-dev/cluster's own modules."""

import gzip
import os
import signal
from datetime import datetime, timezone

import pytest
from moto.server import ThreadedMotoServer

from tests.support import eventually
from tests.support.homes import is_alive
from tidemill.cluster import CommandError, UsageError
from tidemill.cluster.compat import aws_backend, backend, create_resources, tmux_backend, util

EC2_ONLY = {"pools": {"cloud": {"provider": "ec2", "region": "eu-west-1"}}}


@pytest.fixture
def launch(monkeypatch):
    """`launch(module, name, ...)` makes runs, which are let go after the test."""
    monkeypatch.setattr(backend, "LOGDIR_PREFIX", backend.LOGDIR_PREFIX)
    made = []

    def make(module, *arguments, **options):
        made.append(module.make_run(*arguments, **options))
        return made[-1]

    yield make
    for run in made:
        run.detach()


def test_a_launcher_for_aws_gets_the_originals_names_and_types(shared_home, launch, capsys):
    assert (aws_backend.__name__, tmux_backend.__name__) == ("aws_backend", "tmux_backend")
    create_resources.create_resources()
    run = launch(aws_backend, "My_run-1.5+a=b:c/d@e", ami="", linux_type="ubuntu", setup_script="x")
    workers = run.make_job("worker", 2, instance_type="p3.2xlarge", use_spot=0, ebs="")
    board = run.make_job("tb", public_port=8888, cpus=0.1)
    for job in run.jobs:
        job.wait_until_ready()
    notes = capsys.readouterr().err
    assert "'setup_script' has no effect" in notes and "not on a p3.2xlarge" in notes

    assert workers.run_and_capture_output("echo $TIDEMILL_RANK | tee only") == "0\n"
    assert run.run_and_capture_output("cat only") == "0\n"
    assert [task.file_exists("only") for task in workers.tasks] == [True, False]
    run.run("")
    run.run("export A=1  # a comment")
    assert workers.tasks[1]._run_raw("echo out$A; echo err >&2; exit 3") == ("out\n", "err\n")
    run._run_raw("touch raw")
    assert all(task.file_exists("raw") for task in (*workers.tasks, *board.tasks))
    board.tasks[0].run_and_stream_output("echo streamed; false")
    assert "streamed" in capsys.readouterr().out

    assert (workers.name, board.public_port) == (f"worker.{run.name}", 8888)
    assert util.get_parsed_job_name(workers.tasks[1].instance) == (1, workers.name)
    assert workers.instance.private_ip_address == workers.ip
    with pytest.raises(AttributeError, match="not an EC2 instance"):
        workers.instance.launch_time  # noqa: B018
    run.set_global_logdir_prefix("/efs/runs.cifar")
    run.setup_logdir()
    assert backend.LOGDIR_PREFIX == "/efs/runs.cifar"
    assert board.logdir == f"{shared_home.path}/local/runs.cifar/{run.name}"
    assert os.path.isdir(board.logdir)


def test_a_launcher_that_is_run_again_ends_its_earlier_commands_and_no_other_runs(shared_home, launch):
    def start(name):
        (task,) = launch(aws_backend, name).make_job("w").tasks
        task.run("mkdir -p src; cd src; rm -f pid")
        task.run_async("sh -c 'echo $$ >pid; exec sleep 600'")
        return int(eventually(lambda: task.file_exists("src/pid") and task.file_read("src/pid"), "its pid"))

    first, other = start("again"), start("once.again")
    second = start("again")
    assert (is_alive(first), is_alive(second)) == (False, True)
    launch(aws_backend, "again").terminate()
    assert (is_alive(second), is_alive(other)) == (False, True)
    launch(aws_backend, "once.again").terminate()


def test_tmux_backend_rents_nothing_and_aws_backend_rents_the_type_that_is_named(cloud, home, launch, capsys):
    cloud.sell_only("c6a.large", "t3.large")
    home.configure(EC2_ONLY)
    script = f"export FROM_INSTALL=yes\n\n# a comment\n%upload {home.write('a.txt', 'a')}"
    local = launch(tmux_backend, "Same", script, ami_name="Deep Learning*")
    local.setup_logdir()
    job = local.make_job("w", 2, instance_type="t3.large")
    assert (job.name, [task.initialized for task in job.tasks]) == ("w", [True, True])
    job.tasks[1].upload(source_fn=home.write("b.txt", "b"), target_fn=".")
    assert job.tasks[1].run_and_capture_output("cat a.txt b.txt; echo $FROM_INSTALL") == "abyes\n"
    assert os.path.isdir(local.logdir)
    assert "does not use instance_type" in capsys.readouterr().err
    assert len(local.make_job("w", 1).tasks) == 1
    with pytest.raises(CommandError, match="no-such-command"):
        local.make_job("broken", install_script="no-such-command\ntrue")
    assert cloud.launched() == []

    with launch(aws_backend, "Same", availability_zone=f"{util.get_region()}b") as run:
        job = run.make_job("w", instance_type="t3.large", use_placement_group=False)
        run.make_job("ps", instance_type="c6a.large", use_placement_group=True)
        first, second = cloud.instances()
        assert (first.type, first.zone, job.instance.id) == ("t3.large", "eu-west-1b", first.id)
        assert second.request["Placement"]["GroupName"] == run.placement_group_name
        assert job.instance.image_id == first.request["ImageId"]
        assert os.path.isfile(job.tasks[0].keypair_fn)
    assert cloud.instances() == []

    home.configure({"pools": {"cloud": EC2_ONLY["pools"]["cloud"] | {"instance_types": ["c6a.*"]}}})
    home.kill_controller()
    with pytest.raises(UsageError, match="instance_types"):
        launch(aws_backend, "listed").make_job("w", instance_type="t3.large")


def test_a_launcher_finds_the_accounts_things_and_mounts_the_pools_own_file_system(cloud, home, launch):
    cloud.sell_only("c6a.large")
    ec2, efs = cloud.client(), cloud.client("efs")
    own = efs.create_file_system(CreationToken="t", Tags=util.make_name("nexus"))["FileSystemId"]
    pools = {**EC2_ONLY["pools"], "east": {"provider": "ec2", "region": "us-east-1", "efs": own}}
    home.configure({"pools": pools})
    image = cloud.add_image("pytorch.v2").id_in("us-east-1")
    ec2.create_key_pair(KeyName="nexus-me")
    with launch(aws_backend, "data", skip_efs_mount=False, availability_zone="us-east-1b") as run:
        run.make_job("w", instance_type="c6a.large", placement_group="near")
        (instance,) = cloud.instances()
        assert own in gzip.decompress(instance.user_data).decode()
        home.configure({"pools": {"east": pools["east"]}})  # util asks in the first pool's region
        assert util.get_efs_dict() == {"nexus": own}
        assert list(util.get_mount_targets_dict(own)) == ["us-east-1b"]
        assert "nexus-me" in util.get_keypair_dict() and list(util.get_placement_group_dict()) == ["near"]
    (vpc,) = util.create_ec2_resource().vpcs.all()
    assert "us-east-1b" in util.get_subnet_dict(vpc)
    assert util.lookup_ami_id("pytorch.*").id == image
    with pytest.raises(UsageError, match="Expected one image named 'caffe', and found 0"):
        util.lookup_ami_id("caffe")


def test_volumes_are_found_by_name_and_attached_once(home, monkeypatch, request):
    """The test cloud has no volumes apart from its instances, so this is moto alone."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    request.addfinalizer(server.stop)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    home.configure(EC2_ONLY)
    ec2, zone = util.create_ec2_resource(), {"AvailabilityZone": "eu-west-1a"}
    for key in ("Name", "team"):
        tags = [{"ResourceType": "volume", "Tags": [{"Key": key, "Value": "imagenet"}]}]
        ec2.create_volume(Size=1, TagSpecifications=tags, **zone)
    assert list(util.get_volume_dict()) == ["imagenet"]
    volume = util.lookup_volume("imagenet")
    util.wait_until_available(volume)
    (instance,) = ec2.create_instances(ImageId="ami-12345678", MinCount=1, MaxCount=1, Placement=zone)
    util.attach_volume(volume, instance)
    util.attach_volume(volume, instance)
    (attachment,) = volume.attachments
    assert (attachment["InstanceId"], attachment["Device"]) == (instance.id, "/dev/xvdq")


def test_on_a_machine_efs_and_the_logdir_are_made_with_sudo_and_tmux_sessions_last(
    booting_cloud, home, launch
):
    booting_cloud.sell_only("c6a.large")
    home.configure({"pools": {"cloud": {"provider": "ec2", "region": "us-east-1"}}})
    with launch(aws_backend, "Box_1", install_script="mkdir /efs/notebooks") as run:
        job = run.make_job("w", instance_type="c6a.large")
        job.wait_until_ready()
        job.run("sudo mkdir -p /efs/runs/Box_1")  # as the original leaves it
        run.setup_logdir()
        assert run.logdir == "/efs/runs/Box_1.01"
        assert job.run_and_capture_output(f"stat -c %U /efs/runs {run.logdir}") == "root\nubuntu\n"

        job._run_raw("tmux kill-session -t side")
        job._run_raw("tmux new-session -s side -n 0 -d")
        job._run_raw(f'tmux send-keys -t side:0 "touch {run.logdir}/typed" Enter')
        eventually(lambda: job.tasks[0].file_exists(f"{run.logdir}/typed"), "the other session's file")

        (instance,) = util.lookup_aws_instances(job.name, instance_type="c6a.large")
        assert (util.get_name(instance), util.get_state(instance)) == ("0.w.Box_1", "running")
        assert util.get_instance("Box_1").id == instance.id == job.instance.id
    assert booting_cloud.instances() == []


def test_the_helpers_that_need_no_cloud(home, monkeypatch, capsys):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    monkeypatch.setenv("ZONE", "us-west-2c")
    assert (util.get_region(), util.get_zone()) == ("us-west-2", "us-west-2c")
    home.configure(EC2_ONLY)
    with pytest.raises(AssertionError, match="not in the region eu-west-1"):
        util.get_zone()

    assert util.format_task_name(3, "ps", "run") == util.format_task_name(3, "ps.run") == "3.ps.run"
    assert [util.parse_job_name(name) for name in ("3.ps.run", "ps.run")] == [(3, "ps.run"), (None, None)]
    tags = [util.make_name("a"), [{"Key": "team", "Value": "b"}], None]
    assert list(map(util.get_name, tags)) == ["a", "", "noname"]
    assert util.get1([{"a": 1, "b": 2}, {"a": 3, "b": 4}], a=-1, b=4) == 3
    assert list(util.chunks([1, 2, 3], 2)) == [[1, 2], [3]]
    assert util.toseconds(datetime(1970, 1, 2, tzinfo=timezone.utc)) == 86400
    assert abs(datetime.fromisoformat(util.current_timestamp()).timestamp() - util.now_micros() / 1e6) < 5
    with util.timeit("step"):
        util.NoOp().anything(1)
    assert capsys.readouterr().out.startswith("step took ")
    earlier = signal.getsignal(signal.SIGQUIT)
    util.install_pdb_handler()
    assert signal.signal(signal.SIGQUIT, earlier) != earlier

    with pytest.raises(AssertionError, match="ami is given twice"):
        util.merge_kwargs({"ami": 1}, {"ami": 2})
    with pytest.raises(AttributeError, match="use_spot=True"):
        util.create_spot_instances({})
    for name in ("", "a b", "a,b", "a" * 31):
        with pytest.raises(UsageError, match="run's name"):
            aws_backend.make_run(name)
