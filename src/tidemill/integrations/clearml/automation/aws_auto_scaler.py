"""The autoscaler of ClearML before 1.1, and of Trains, which is its own driver."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tidemill.integrations.clearml.automation import startup_script
from tidemill.integrations.clearml.automation.auto_scaler import AutoScaler
from tidemill.integrations.clearml.automation.aws_driver import NO_STARTUP_SCRIPT, AWSDriver
from tidemill.integrations.clearml.automation.overrides import built_in
from tidemill.integrations.importers.clearml_file import ClearmlFile
from tidemill.model.errors import InputError


class AwsAutoScaler(AutoScaler):
    @dataclass
    class Settings(AutoScaler.Settings):
        workers_prefix: str = "dynamic_aws"
        cloud_provider: str = "AWS"

    # For a subclass that launches its machines by itself.
    startup_bash_script: ClassVar[list[str]] = startup_script.template_lines()
    _has_spin_methods = True

    @built_in
    def spin_up_worker(self, resource: str, worker_id_prefix: str, queue_name: str) -> str:
        """Submits the worker's job, and returns the id of its instance once that runs."""
        self._refuse_another_startup_script()
        conf = self.resource_configurations[resource]
        prefix = f"{worker_id_prefix}:{resource}:{conf.get('instance_type')}"
        return self._aws_driver().spin_up_worker(conf, prefix, queue_name)

    @built_in
    def spin_down_worker(self, instance_id: str) -> None:
        """Ends the worker's job, or terminates an EC2 instance that Tidemill did not rent."""
        self._aws_driver().spin_down_worker(instance_id)

    def _aws_file(self) -> ClearmlFile:
        self._refuse_another_startup_script()
        return self._aws_driver()._file(self.queues, self.resource_configurations)

    def _refuse_another_startup_script(self) -> None:
        if list(self.startup_bash_script) != startup_script.template_lines():
            raise InputError(NO_STARTUP_SCRIPT.format("your startup_bash_script"))

    def _aws_driver(self) -> AWSDriver:
        driver = AWSDriver(
            *(self.git_user, self.git_pass, self.extra_clearml_conf),
            *(self.api_server, self.web_server, self.files_server),
            *(self.access_key, self.secret_key, self.auth_token),
            extra_vm_bash_script=self.extra_vm_bash_script,
            docker_image=self.default_docker_image,
            tags=self._later_settings.get("tags") or "",
        )
        cloud = {key: value for key, value in vars(self).items() if key.startswith("cloud_credentials_")}
        driver._take({**self._later_settings, **cloud})
        driver.set_scaler(self)
        return driver
