"""The driver whose machines Tidemill rents."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tidemill.config.pools import MAX_POOL_NODES
from tidemill.integrations.clearml.automation import startup_script
from tidemill.integrations.clearml.automation.cloud_driver import CloudDriver, parse_tags, sections_of
from tidemill.integrations.clearml.automation.overrides import built_in, overridden
from tidemill.integrations.clearml.automation.settings import access_of, file_of, timings_of
from tidemill.integrations.clearml.automation.worker_jobs import WorkerJobs
from tidemill.integrations.clearml.credentials import check_extra_conf
from tidemill.integrations.clearml.worker_groups import PoolOptions
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import InputError

if TYPE_CHECKING:
    from typing_extensions import Self

NO_STARTUP_SCRIPT = (
    "Tidemill starts its own machines, and would not run {}. Put your lines in extra_vm_bash_script and "
    "extra_clearml_conf, or launch the machine yourself in spin_up_worker."
)


@dataclass
class AWSDriver(CloudDriver):
    aws_access_key_id: str | None = field(default="", repr=False)
    aws_secret_access_key: str | None = field(default="", repr=False)
    aws_session_token: str | None = field(default="", repr=False)
    aws_region: str | None = ""
    use_credentials_chain: bool = False
    use_iam_instance_profile: bool = False  # ClearML ignores it too
    iam_arn: str | None = ""
    iam_name: str | None = ""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        self.tags = parse_tags(self.tags) if isinstance(self.tags, str) else self.tags

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        driver = super().from_config(config)
        driver._take(sections_of(config)[0])
        return driver

    def _take(self, hyper: Mapping[str, Any]) -> None:
        self.aws_access_key_id = hyper.get("cloud_credentials_key")
        self.aws_secret_access_key = hyper.get("cloud_credentials_secret")
        self.aws_session_token = hyper.get("cloud_credentials_token")
        self.aws_region = hyper.get("cloud_credentials_region")
        self.use_credentials_chain = hyper.get("use_credentials_chain", False)
        self.use_iam_instance_profile = hyper.get("use_iam_instance_profile", False)
        self.iam_arn, self.iam_name = hyper.get("iam_arn"), hyper.get("iam_name")

    @built_in
    def spin_up_worker(
        self, resource_conf: dict[str, Any], worker_prefix: str, queue_name: str, task_id: str | None = None
    ) -> str:
        """Submits the worker's job, and returns the id of its instance once that runs."""
        if task_id:
            raise InputError(f"Tidemill starts no worker for one task. Enqueue the task {task_id} instead.")
        queues = getattr(getattr(self, "scaler", None), "queues", {})
        words = worker_prefix.split(":")
        name = next((each for each, _ in queues.get(queue_name, ()) if each in words), words[-2:][0])
        # The caller keeps to the cap.
        file = self._file({queue_name: [[name, MAX_POOL_NODES]]}, {name: resource_conf})
        self._worker_jobs.warn_once(self.logger, file, self.api_server)
        return self._worker_jobs.start(file, worker_prefix, access_of(self))

    @built_in
    def spin_down_worker(self, instance_id: str) -> None:
        """Ends the worker's job, or terminates an EC2 instance that Tidemill did not rent."""
        if not self._worker_jobs.end(instance_id):
            ec2 = self._ec2()
            try:
                ec2.terminate_instances(InstanceIds=[instance_id])
            except ec2.exceptions.ClientError as error:
                if error.response["Error"]["Code"] != "InvalidInstanceID.NotFound":
                    raise

    @built_in
    def creds(self) -> dict[str, str | None]:
        """The arguments for a boto3 client."""
        keys = {
            "aws_access_key_id": self.aws_access_key_id or None,
            "aws_secret_access_key": self.aws_secret_access_key or None,
            "aws_session_token": self.aws_session_token or None,
        }
        return {"region_name": self.aws_region or None, **({} if self.use_credentials_chain else keys)}

    def kind(self) -> str:
        return "AWS"

    def instance_id_command(self) -> str:
        return startup_script.EC2_INSTANCE_ID_COMMAND

    def instance_type_key(self) -> str:
        return "instance_type"

    def console_log(self, instance_id: str) -> str:
        ec2 = self._ec2()
        with suppress(ec2.exceptions.ClientError):
            return str(ec2.get_console_output(InstanceId=instance_id).get("Output", ""))
        return ""

    def _ec2(self) -> Any:
        import botocore.session

        arguments: dict[str, Any] = self.creds()
        return botocore.session.Session().create_client("ec2", **arguments)

    @cached_property
    def _worker_jobs(self) -> WorkerJobs:
        return getattr(getattr(self, "scaler", None), "_worker_jobs", None) or WorkerJobs(PoolOptions())

    def _file(self, queues: object, resources: object) -> ClearmlFile:
        """Its settings and its scaler's as they are now, since scripts change them after they are built."""
        if overridden(self, "gen_user_data"):
            raise InputError(NO_STARTUP_SCRIPT.format(f"{type(self).__name__}.gen_user_data"))
        creds = self.creds()
        hyper = {
            **timings_of(getattr(self, "scaler", None)),
            "cloud_credentials_key": creds.get("aws_access_key_id"),
            "cloud_credentials_secret": creds.get("aws_secret_access_key"),
            "cloud_credentials_token": creds.get("aws_session_token"),
            "cloud_credentials_region": creds.get("region_name"),
            "default_docker_image": self.docker_image,
            **{key: getattr(self, key) for key in ("git_user", "git_pass", "iam_arn", "iam_name", "tags")},
        }
        script = "\n".join(filter(None, [self.extra_vm_bash_script, self.driver_bash_extra(None)]))
        conf = self.clearml_conf() if overridden(self, "clearml_conf") else self.extra_clearml_conf
        file = file_of(hyper, queues, resources, extra_clearml_conf=conf, extra_vm_bash_script=script)
        check_extra_conf(file.extra_conf)
        return file
