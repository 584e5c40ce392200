"""The arguments of EC2Cluster, SLURMCluster and LocalCluster."""

import inspect
import warnings

import pytest

from tidemill.model.errors import InputError

distributed = pytest.importorskip("distributed")
from tidemill.config.jobs.parsing import parse_options  # noqa: E402
from tidemill.integrations.dask import TidemillCluster  # noqa: E402
from tidemill.integrations.dask.arguments import read_arguments  # noqa: E402

# Of dask-cloudprovider 2025.9 and dask-jobqueue 0.9.
EC2 = """region availability_zone bootstrap auto_shutdown ami instance_type scheduler_instance_type
worker_instance_type vpc subnet_id security_groups filesystem_size key_name iam_instance_profile docker_image
debug instance_tags volume_tags use_private_ip enable_detailed_monitoring spot worker_class worker_options
scheduler_options docker_args extra_bootstrap env_vars security protocol"""
SLURM = """job_cls shared_temp_directory silence_logs dashboard_address host scheduler_cls interface
config_name queue project account walltime job_cpu job_mem cores memory nanny death_timeout local_directory
extra worker_command worker_extra_args job_extra job_extra_directives env_extra job_script_prologue
header_skip job_directives_skip log_directory shebang python job_name"""
LOCAL = [*inspect.signature(distributed.LocalCluster).parameters, "memory_limit", "resources", "env"]


@pytest.mark.parametrize("name", sorted({*EC2.split(), *SLURM.split(), *LOCAL} - {"worker_kwargs"}))
def test_each_argument_is_used_named_in_a_warning_or_refused(name):
    if name in inspect.signature(TidemillCluster).parameters:
        return
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            arguments = read_arguments({name: "8000000"}, None)
            parse_options(["true"], arguments.options, defaults=False)
        except InputError as error:
            assert "unknown option" not in str(error)
        else:
            assert arguments != read_arguments({}, None) or name in str(warned[0].message)


@pytest.mark.parametrize(
    ("given", "processes", "options"),
    [
        ({"cores": 16, "memory": "24 GB"}, 4, {"cpus": 16, "memory": "24 GB"}),
        ({"cores": 16, "processes": 1}, 1, {"cpus": 16}),
        ({"cores": 16, "threads_per_worker": 2}, 8, {"cpus": 16}),
        ({"threads_per_worker": 2, "processes": True, "memory_limit": "auto"}, 1, {"cpus": 2}),
        ({"threads_per_worker": 2, "processes": 3, "memory_limit": "1GB"}, 3, {"cpus": 6, "memory": 3e9}),
        ({"worker_options": {"nthreads": 2}, "spot": True}, 1, {"cpus": 2, "market": "spot"}),
        ({"security": True, "worker_class": distributed.Nanny, "job_extra_directives": []}, 1, {}),
        ({"env_vars": {"A": "1"}, "env": {"B": "2"}, "region": None}, 1, {"env": {"A": "1", "B": "2"}}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_they_mean_what_they_meant(given, processes, options):
    arguments = read_arguments({k: v for k, v in given.items() if k != "processes"}, given.get("processes"))
    assert (arguments.processes, arguments.options, arguments.pool) == (processes, options, {})


@pytest.mark.parametrize(
    ("walltime", "seconds"),
    [(30, 1800), ("30:15", 1815), ("02:00:00", 7200), ("1-12", 129600), ("0-1:30", 5400)],
)
def test_a_walltime_is_read_as_slurm_reads_it(walltime, seconds):
    with pytest.warns(UserWarning, match="whole cluster") as warned:
        assert read_arguments({"walltime": walltime}, None).options == {"timeout": seconds}
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    ("given", "cure"),
    [
        ({"processes": False}, "n_workers=1 and threads_per_worker"),
        ({"cores": 4, "cpus": 2}, "only one"),
        ({"cores": 5, "threads_per_worker": 2}, "only one"),
        ({"memory_limit": 0}, "4GiB"),
        ({"memory_limit": None}, "4GiB"),
        ({"worker_options": {"memory_limit": None}}, "4GiB"),
        ({"spot": "false"}, "True or False"),
        ({"resources": "GPU=1"}, "Give a dict"),
        ({"job_extra_directives": ["--gres=gpu:1"], "job_script_prologue": ["ml cuda"]}, "(?s)gpus=.*setup="),
        ({"scheduler_options": {"mystery": 1}}, "`mystery` in scheduler_options"),
        ({"env_vars": {"EXTRA_PIP_PACKAGES": "s3fs"}}, "environment='auto'"),
        ({"resources": {"a": object()}}, "dict of numbers"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_with_the_cure(given, cure):
    with pytest.raises(InputError, match=cure):
        TidemillCluster(**given)
